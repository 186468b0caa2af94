//! A batch handler that commits runs of ordering keys, often only in part.

use std::sync::Arc;
use std::time::Duration;

use reliable_mq::{Error, Failure, Fixed, Message};

use super::handle::{misbehave, timeout};
use super::{App, deadlock, insist};
use crate::history::{Ending, Event};
use crate::traffic::{Group, Kind, Uid};

pub(super) async fn subscribe(app: &Arc<App>, kind: Kind, group: Group) -> Result<(), Error> {
    insist(|| {
        let options = app.queue.subscribe_matching(group.pattern().unwrap_or_default());
        let options = options.group(group.name()).many_per_key().concurrency(2);
        let options = options.retry(Fixed::new(Duration::from_millis(200))).timeout(timeout(app));
        let app = app.clone();
        let handler = move |batch| async move { handle(&app, group, batch).await };
        options.retention(kind.retention()).handle_batch(50, Duration::from_millis(50), handler)
    })
    .await
}

async fn handle(app: &App, group: Group, batch: Vec<Message<Uid>>) -> Result<(), Failure> {
    let behaves = app.draining.is_cancelled();
    let dice = if behaves { u32::MAX } else { app.rng.lock().u32(..10_000) };
    let whole = behaves || !app.one_in(10);
    let front = &batch[..if whole { batch.len() } else { app.rng.lock().usize(1..=batch.len()) }];

    let mut tx = Message::begin_all(front).await?;
    for message in front {
        let effect = sqlx::query("INSERT INTO effect (group_name, uid) VALUES (?, ?)");
        effect.bind(group.name()).bind(message.payload).execute(&mut *tx).await?;
    }
    if app.one_in(100) {
        deadlock::swallow(app, &mut tx).await;
    }
    misbehave(app, dice).await?;
    tx.commit().await?;
    // Only what is committed counts as a run, since the rest of a batch comes again by design.
    for &Message { id, payload: uid, .. } in front {
        let run = app.number();
        app.recorder.record(Event::Began { run, group, uid, id, retries: 0 });
        app.recorder.record(Event::Finished { run, ending: Ending::Ok });
    }
    if whole { Ok(()) } else { Err("failed on purpose, after a part".into()) }
}
