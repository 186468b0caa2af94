//! Handlers that mostly work, and now and then fail, panic, hang or abort.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use reliable_mq::{Error, Failure, Fixed, Message};

use super::{App, deadlock, insist};
use crate::history::{Event, Recorder};
use crate::traffic::{Group, Kind, Uid};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Records the end of a run, however it ends.
struct Run<'a> {
    recorder: &'a Recorder,
    number: u64,
    ok: bool,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.recorder.record(Event::Finished { run: self.number, ok: self.ok });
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
    let mut run = Run { recorder: &app.recorder, number: app.number(), ok: false };
    let (id, retries) = (message.id, message.retry_count);
    app.recorder.record(Event::Began { run: run.number, group, uid, id, retries });

    if group.is_exactly_once() {
        let mut tx = message.begin().await?;
        let effect = sqlx::query("INSERT INTO effect (group_name, uid) VALUES (?, ?)");
        effect.bind(group.name()).bind(uid).execute(&mut *tx).await?;
        if app.one_in(300) {
            deadlock::swallow(app, &mut tx).await?;
        }
        misbehave(app).await?;
        tx.commit().await?;
    } else if group != Group::Tick {
        misbehave(app).await?;
    }
    run.ok = true;
    Ok(())
}

async fn misbehave(app: &App) -> Result<(), Failure> {
    if app.abort.load(Relaxed) {
        std::process::abort();
    }
    if app.draining.is_cancelled() {
        return Ok(());
    }
    let dice = app.rng.lock().u32(..10_000);
    match dice {
        0..100 => Err("failed on purpose".into()),
        100..110 => Err(Failure::permanent("gave up on purpose")),
        110..120 => Err(Failure::postpone(Duration::from_millis(50))),
        120..130 => std::panic::resume_unwind(Box::new("panicked on purpose")),
        130..132 => std::future::pending().await,
        // Long enough for a freeze or a kill to find handlers at work.
        132..300 => Ok(tokio::time::sleep(Duration::from_millis(u64::from(dice))).await),
        _ => Ok(()),
    }
}
