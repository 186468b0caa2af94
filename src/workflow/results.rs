//! Waiting for a run's result. A run that ends here tells its waiters, and the others are looked up.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::engine::{Answer, Engine, is_transient};
use crate::Error;
use crate::records::{RunStatus, StepStatus};
use crate::store::workflow::{Record, RunKey, Summary};

/// The first look comes within this time. The interval doubles, up to the queue's `scan_interval`.
const FIRST_LOOK: Duration = Duration::from_millis(16);

/// One caller that waits. It hears of an end in this instance from the moment that it is made.
pub(super) struct Waiter<'a> {
    engine: &'a Engine,
    run: Arc<RunKey>,
    end: Option<watch::Receiver<Option<Record>>>,
}

impl<'a> Waiter<'a> {
    pub(super) fn new(engine: &'a Engine, run: RunKey) -> Self {
        let end = engine.waiters.ends.entry(run.clone()).or_default().subscribe();
        Self { engine, run: Arc::new(run), end: Some(end) }
    }

    /// `is_new` says that the run has only just been started, so a look at once would be wasted.
    pub(super) async fn result(mut self, is_new: bool) -> Result<Vec<u8>, Error> {
        let (engine, run) = (self.engine, self.run.clone());
        let told = async {
            let end = self.end.as_mut()?.wait_for(Option::is_some).await.ok()?.clone()?;
            let reason = end.error.unwrap_or_default();
            Some(match end.status {
                StepStatus::Done => Ok(end.result),
                StepStatus::Failed => Err(Error::Run { status: RunStatus::Failed, reason }),
                _ => Err(Error::Run { status: RunStatus::Cancelled, reason }),
            })
        };
        let looked = async {
            // This instance is then likely to execute it, and to tell of its end.
            if is_new && engine.instance.outbox.subscribed.contains_key(&*run.topic()) {
                sleep(FIRST_LOOK * 2).await;
            }
            look(engine, &run).await
        };
        tokio::select! { Some(result) = told => result, result = looked => result }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.end = None;
        self.engine.waiters.ends.remove_if(&self.run, |_, waiters| waiters.receiver_count() == 0);
    }
}

async fn look(engine: &Engine, run: &Arc<RunKey>) -> Result<Vec<u8>, Error> {
    let mut interval = FIRST_LOOK;
    loop {
        interval = interval.min(engine.instance.config.scan_interval);
        let past = engine.waiters.epoch.elapsed().as_nanos() % interval.as_nanos();
        sleep(interval - Duration::from_nanos(past as u64)).await;
        interval *= 2;
        let found = match engine.lookups.ask(run).await {
            Err(error) if is_transient(&error) => continue,
            found => public(found)?,
        };
        let Some(Summary { info, result, .. }) = found else { continue };
        let (status, reason) = (info.status, info.error.unwrap_or_default());
        match (status, result) {
            (RunStatus::Done, Some(result)) => return Ok(result),
            (RunStatus::Done, None) => {
                let reason = "its message was handled, but not by its workflow".into();
                return Err(Error::Run { status, reason });
            }
            _ if status.is_finished() || status == RunStatus::Stuck => {
                return Err(Error::Run { status, reason });
            }
            _ => {}
        }
    }
}

fn public<T>(answer: Answer<T>) -> Result<T, Error> {
    answer.map_err(|error| match Arc::try_unwrap(error) {
        Ok(error) => error.into(),
        Err(shared) => Error::Database(std::io::Error::other(shared).into()),
    })
}
