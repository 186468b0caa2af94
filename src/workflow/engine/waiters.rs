//! The callers in this instance that wait for a run's result.

use dashmap::DashMap;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::store::workflow::{Record, RunKey};

#[derive(Debug)]
pub(crate) struct Waiters {
    pub(crate) ends: DashMap<RunKey, watch::Sender<Option<Record>>>,
    /// All waiters look at multiples of their interval from here, so that they share one statement.
    pub(crate) epoch: Instant,
}

impl Default for Waiters {
    fn default() -> Self {
        Self { ends: DashMap::new(), epoch: Instant::now() }
    }
}

impl Waiters {
    pub(crate) fn tell(&self, run: &RunKey, end: &Option<Record>) {
        if let Some((_, waiters)) = self.ends.remove(run) {
            waiters.send_replace(end.clone());
        }
    }
}
