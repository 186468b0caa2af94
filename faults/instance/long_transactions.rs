//! A slow job that keeps a REPEATABLE READ transaction open, and in it sends duplicates and cancels.
//!
//! Its messages have a topic of their own. The checker asks only that they drain and harm nobody.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reliable_mq::{Amended, Error, Outgoing, Topic};
use tokio::time::sleep;

use super::{App, insist, produce};
use crate::history::Event;
use crate::traffic::{Kind, Uid};

/// It sorts first, so the gap before a key that it has locked is never another topic's.
const TOPIC: Topic<Uid> = Topic::new("a-long-job");
const BEGIN: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; BEGIN";
/// Long enough for the checker to see a stall behind it.
const OPEN_FOR: Duration = Duration::from_secs(9);
const PAUSE: Duration = Duration::from_millis(50);
/// Most messages fall due while the transaction still has them locked.
const DELAY: Duration = Duration::from_secs(3);

pub(super) async fn subscribe(app: &App) -> Result<(), Error> {
    let options = || app.queue.subscribe(&TOPIC).retention(Kind::Plain.retention());
    insist(|| options().handle(|_| async { Ok(()) })).await
}

pub(super) async fn run(app: Arc<App>) {
    while app.draining.run_until_cancelled(transaction(&app)).await.is_some() {
        sleep(PAUSE).await;
    }
}

/// A fault may end it early, and the next one takes its place.
async fn transaction(app: &App) -> Result<(), Error> {
    let (mut open, began) = (app.pool.begin_with(BEGIN).await?, Instant::now());
    while began.elapsed() < OPEN_FOR {
        sleep(PAUSE).await;
        // Keys in no order, so that new ones fall between those that are locked.
        let key = format!("{:016x}{:-<200}", app.rng.lock().u64(..), app.number());
        if let Err(error) = send_new(app, &key).await {
            if let Some(error @ (1205 | 1213)) = produce::number(&error) {
                app.recorder.record(Event::NewKeyBlocked { error });
            }
            continue;
        }
        let cancelled = app.one_in(2);
        let touched = match cancelled {
            true => app.queue.cancel(&mut open, &TOPIC, &key).await? == Amended::InTime,
            false => {
                // So that the duplicate's row follows one of another topic's.
                sleep(PAUSE).await;
                app.queue.send_all(&mut open, &TOPIC, [message(&key)]).await?[0].duplicate
            }
        };
        if touched {
            app.recorder.record(Event::Touched { cancelled });
        }
    }
    let ended = if app.one_in(3) { open.rollback().await } else { open.commit().await };
    Ok(ended?)
}

async fn send_new(app: &App, key: &str) -> Result<(), Error> {
    let mut tx = app.queue.begin().await?;
    app.queue.send_all(&mut tx, &TOPIC, [message(key)]).await?;
    tx.commit().await
}

/// Its row and its key are wide, because a lookup locks a gap only at the first row of a page.
fn message(key: &str) -> Outgoing<Uid> {
    Outgoing::new(&0).dedup_key(key).header("padding", "x".repeat(4000)).delay(DELAY)
}
