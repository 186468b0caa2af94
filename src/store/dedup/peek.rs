//! Looking senders' keys up on a connection of ours, with one statement for all who ask at once.
//!
//! On the sender's own connection a plain read would fix its snapshot, and any other would take a lock.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::holders::{self, Asked, KeyState};
use crate::store::connections::Connections;
use crate::store::db::sharing::Purpose;

const DEADLINE: Duration = Duration::from_secs(5);

type Question = (Vec<Asked>, oneshot::Sender<Vec<KeyState>>);

#[derive(Debug)]
pub(crate) struct Peeks {
    /// Apart from the consumers', so that neither waits for the other.
    pub(in crate::store) connection: Connections,
    questions: Mutex<Vec<Question>>,
    turn: tokio::sync::Mutex<()>,
}

impl Peeks {
    pub(in crate::store) fn new(work: &Connections) -> Arc<Self> {
        let (questions, turn) = Default::default();
        Arc::new(Self { connection: work.sibling(Some(Purpose::Peeks), DEADLINE), questions, turn })
    }

    /// The committed state of each key. It is empty after a failure, and the sender's `INSERT` then finds out.
    pub(super) async fn committed(self: &Arc<Self>, keys: Vec<Asked>) -> Vec<KeyState> {
        let (answer, answered) = oneshot::channel();
        self.questions.lock().push((keys, answer));
        // In a task, because a sender's future can be dropped, or left unpolled.
        tokio::spawn(self.clone().answer());
        answered.await.unwrap_or_default()
    }

    async fn answer(self: Arc<Self>) {
        let _turn = self.turn.lock().await;
        let questions = std::mem::take(&mut *self.questions.lock());
        if questions.is_empty() {
            return;
        }
        let keys: Vec<Asked> = questions.iter().flat_map(|(keys, _)| keys.clone()).collect();
        let states = self.connection.run(|conn| Box::pin(holders::committed(conn, &keys))).await;
        let Ok(mut states) = states.map(Vec::into_iter) else { return };
        for (keys, answer) in questions {
            let _ = answer.send(states.by_ref().take(keys.len()).collect());
        }
    }
}
