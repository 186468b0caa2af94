//! The publishes that wait for a [shared commit](super::shared_commit).

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, oneshot};

use crate::store::{Draft, Sent, Store};

/// What one backlog holds, in bytes. Further callers wait.
pub(super) const BACKLOG_BYTES: u32 = 8 << 20;

#[derive(Debug)]
pub(crate) struct Publishing {
    /// Held by the one publish that may use a connection of the pool instead.
    lone: Semaphore,
    /// The second is for messages with a deduplication key, since only those can meet a lock.
    pub(super) backlogs: [Backlog; 2],
}

#[derive(Debug)]
pub(super) struct Backlog {
    pub(super) room: Arc<Semaphore>,
    pub(super) state: Mutex<State>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) waiting: VecDeque<(Draft, Caller)>,
    pub(super) writers: usize,
}

#[derive(Debug)]
pub(super) struct Caller {
    pub(super) topic: Cow<'static, str>,
    pub(super) reply: oneshot::Sender<Reply>,
    pub(super) _room: Option<OwnedSemaphorePermit>,
}

#[derive(Debug)]
pub(super) enum Reply {
    Sent(Sent),
    /// It was not stored, and the caller is to send it by itself.
    Alone(Cow<'static, str>, Box<Draft>),
    Unknown(sqlx::Error),
}

impl Caller {
    pub(super) fn send_alone(self, draft: Draft) {
        let _ = self.reply.send(Reply::Alone(self.topic, Box::new(draft)));
    }
}

impl Publishing {
    pub(crate) fn new() -> Self {
        let backlog = || Backlog {
            room: Arc::new(Semaphore::new(BACKLOG_BYTES as usize)),
            state: Mutex::default(),
        };
        Self { lone: Semaphore::new(1), backlogs: [backlog(), backlog()] }
    }

    /// `None` if another publish is under way, or the pool has no connection at hand.
    pub(super) fn lone_turn(&self, store: &Store) -> Option<SemaphorePermit<'_>> {
        let quiet = self.backlogs.iter().all(|backlog| backlog.state.lock().writers == 0);
        (quiet && store.pool_has_idle()).then(|| self.lone.try_acquire().ok()).flatten()
    }
}
