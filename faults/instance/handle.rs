//! Handlers that mostly work, and now and then fail, panic, hang or abort.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, UNIX_EPOCH};

use reliable_mq::{Error, Failure, Fixed, Message};

use super::{App, deadlock, insist};
use crate::history::{Ending, Event, Recorder};
use crate::traffic::{Group, Kind, Uid};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Records the end of a run, however it ends.
struct Run<'a> {
    recorder: &'a Recorder,
    number: u64,
    began: Instant,
    /// `None` until it returns or panics.
    ending: Option<Ending>,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        let timed_out = self.began.elapsed() > TIMEOUT * 2 / 3;
        let ending = self.ending.unwrap_or(if timed_out { Ending::Failed } else { Ending::Spared });
        self.recorder.record(Event::Finished { run: self.number, ending });
    }
}

pub(super) async fn subscribe(app: &Arc<App>) -> Result<(), Error> {
    for kind in Kind::ALL {
        let topic = kind.handled_from();
        insist(|| app.queue.declare(&topic, kind.groups().iter().map(|group| group.name())))
            .await?;
        for &group in kind.groups() {
            insist(|| {
                let options = app.queue.subscribe(&topic).group(group.name());
                let options = options.concurrency(if group.is_exactly_once() { 3 } else { 16 });
                let options =
                    options.retry(Fixed::new(Duration::from_millis(200))).timeout(TIMEOUT);
                let app = app.clone();
                options
                    .retention(kind.retention())
                    .handle(move |message| async move { handle(&app, group, message).await })
            })
            .await?;
        }
    }
    Ok(())
}

async fn handle(app: &App, group: Group, message: Message<Uid>) -> Result<(), Failure> {
    let uid = match group {
        Group::Tick => message.execute_at.duration_since(UNIX_EPOCH)?.as_micros() as Uid,
        _ => message.payload,
    };
    let mut run =
        Run { recorder: &app.recorder, number: app.number(), began: Instant::now(), ending: None };
    let (id, retries) = (message.id, message.retry_count);
    app.recorder.record(Event::Began { run: run.number, group, uid, id, retries });

    let behaves = group == Group::Tick || app.draining.is_cancelled();
    let dice = if behaves { u32::MAX } else { app.rng.lock().u32(..10_000) };
    match dice {
        0..10 => return Err(Failure::postpone(Duration::from_millis(50))),
        10..20 => {
            run.ending = Some(Ending::Failed);
            std::panic::resume_unwind(Box::new("panicked on purpose"));
        }
        _ => {}
    }
    let result = work(app, group, &message, dice).await;
    run.ending = Some(if result.is_ok() { Ending::Ok } else { Ending::Failed });
    result
}

async fn work(app: &App, group: Group, message: &Message<Uid>, dice: u32) -> Result<(), Failure> {
    if !group.is_exactly_once() {
        return misbehave(app, dice).await;
    }
    let mut tx = message.begin().await?;
    // Before the write, it must not autocommit. After it, the settle must not commit alone.
    if app.one_in(300) {
        deadlock::swallow(app, &mut tx).await;
    }
    let effect = sqlx::query("INSERT INTO effect (group_name, uid) VALUES (?, ?)");
    effect.bind(group.name()).bind(message.payload).execute(&mut *tx).await?;
    if app.one_in(300) {
        deadlock::swallow(app, &mut tx).await;
    }
    misbehave(app, dice).await?;
    Ok(tx.commit().await?)
}

async fn misbehave(app: &App, dice: u32) -> Result<(), Failure> {
    if app.abort.load(Relaxed) {
        std::process::abort();
    }
    match dice {
        20..30 => return Err(Failure::permanent("gave up on purpose")),
        30..130 => return Err("failed on purpose".into()),
        130..132 => std::future::pending().await,
        // Long enough for a freeze or a kill to find handlers at work.
        132..300 => tokio::time::sleep(Duration::from_millis(u64::from(dice))).await,
        _ => {}
    }
    Ok(())
}
