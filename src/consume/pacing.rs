//! Telling a rate limit when the messages of each claim really started.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::store::Started;

/// One subscription's reports, which go to the database with its next claim.
#[derive(Debug, Default)]
pub(super) struct Pacing {
    reports: Mutex<Vec<(u64, u64, Instant)>>,
    /// How long its slowest recent claim took.
    latency: Mutex<Duration>,
}

/// The permits of one claim. Its messages share it until they start, and the last one reports.
#[derive(Debug)]
pub(super) struct Permit {
    pacing: Arc<Pacing>,
    token: u64,
    started: AtomicU64,
    /// A message that has not started by then is given back.
    pub(super) until: Instant,
}

impl Pacing {
    /// For a claim that has won messages. An empty one commits nothing, so its time would be too low.
    pub(super) fn time_claim(&self, took: Duration) {
        let mut latency = self.latency.lock();
        *latency = took.max(*latency * 3 / 4);
    }

    pub(super) fn latency(&self) -> Duration {
        *self.latency.lock()
    }

    pub(super) fn permit(self: &Arc<Self>, token: u64, until: Instant) -> Arc<Permit> {
        Arc::new(Permit { pacing: self.clone(), token, started: AtomicU64::new(0), until })
    }

    pub(super) fn reports(&self) -> Vec<Started> {
        let report = |&(token, messages, at): &(u64, u64, Instant)| Started {
            token,
            messages,
            ago: at.elapsed(),
        };
        self.reports.lock().iter().map(report).collect()
    }

    /// Forgets reports that the database has.
    pub(super) fn delivered(&self, reports: &[Started]) {
        self.reports.lock().retain(|(token, ..)| !reports.iter().any(|it| it.token == *token));
    }
}

impl Permit {
    pub(super) fn use_one(self: Arc<Self>) {
        self.started.fetch_add(1, Relaxed);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.pacing.reports.lock().push((self.token, *self.started.get_mut(), Instant::now()));
    }
}
