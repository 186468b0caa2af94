//! What all workflows of one queue share: their way to the database, and those who wait for a result.

mod clock;
mod gather;
mod waiters;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::instance::Instance;
use crate::send::HandlerTx;
use crate::store::workflow::{Load, Loaded, RunKey, Summary, Write, Written};
use crate::store::{self, TxClaim};
use crate::time::Micros;
use crate::{Error, Failure};
pub(super) use clock::Clock;
pub(super) use gather::Answer;
use gather::Gather;
use waiters::Waiters;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Engine {
    pub(super) instance: Arc<Instance>,
    loads: Arc<Gather<Load, Loaded>>,
    writes: Arc<Gather<Write, Written>>,
    pub(super) lookups: Arc<Gather<RunKey, Option<Summary>>>,
    pub(super) waiters: Waiters,
}

/// Whether the same call may work later.
pub(super) fn is_transient(error: &store::Error) -> bool {
    error.is_outage() || error.is_conflict() || matches!(error, store::Error::TimedOut(_))
}

impl Engine {
    pub(crate) fn new(instance: &Arc<Instance>) -> Arc<Self> {
        let store = &instance.store;
        Arc::new(Self {
            instance: instance.clone(),
            loads: Gather::new(store, |store, loads| Box::pin(store.load_runs(loads))),
            writes: Gather::new(store, |store, writes| Box::pin(store.write_runs(writes))),
            lookups: Gather::new(store, |store, runs| Box::pin(store.find_runs(runs))),
            waiters: Waiters::default(),
        })
    }

    /// The claim on a delivered message, with its token in its row, where writes can check it.
    pub(super) async fn claim(
        &self,
        handler_tx: &Option<Arc<HandlerTx>>,
    ) -> Result<TxClaim, Failure> {
        let claim = handler_tx.as_ref().and_then(|it| it.claim()).ok_or(Error::ClaimLost)?;
        claim.spares.ask();
        if claim.brief {
            self.instance.store.write_out(&[claim.fence]).await?;
        }
        Ok(TxClaim { brief: false, ..claim })
    }

    pub(super) async fn load(&self, load: Load) -> Result<(Loaded, Clock), Failure> {
        let asked = Instant::now();
        let loaded = self.loads.ask(&Arc::new(load)).await?;
        let clock = Clock::new(loaded.now, asked);
        Ok((loaded, clock))
    }

    /// Waits out any outage, so that a step that has run is not run again for want of its record.
    /// Returns the names of the run's signals.
    pub(super) async fn write(&self, write: Write) -> Result<(Clock, Vec<String>), Failure> {
        let (write, mut pause) = (Arc::new(write), FIRST_PAUSE);
        loop {
            let asked = Instant::now();
            match self.writes.ask(&write).await {
                Ok(Written::Yes { now, inbox, due }) => {
                    write.deliveries.iter().for_each(|it| self.expect(&it.run, now, now));
                    due.into_iter().for_each(|due| self.expect(&write.run, due, now));
                    return Ok((Clock::new(now, asked), inbox));
                }
                Ok(Written::Lost) => return Err(Error::ClaimLost.into()),
                Ok(Written::Keyless) => {
                    return Err(Failure::permanent(
                        "a run must keep its key: leave dedup_until out",
                    ));
                }
                Err(error) if !is_transient(&error) => return Err(error.into()),
                Ok(Written::Busy) | Err(_) => sleep(pause).await,
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Tells this instance's claim loop when a run is due. Others learn of it from their scan.
    fn expect(&self, run: &RunKey, due: Micros, now: Micros) {
        let lanes = self.instance.outbox.subscribed.get(&*run.topic()).map(|it| it.groups());
        for group in lanes.unwrap_or_default() {
            group.ready[crate::Priority::Normal].expect(due, now);
        }
    }
}
