//! Counting what each subscription does, for the statistics, the log and the `metrics` facade.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::GroupMetrics;
use super::death_log::DeathLog;
use crate::store::{GroupRef, Tally};

#[derive(Debug)]
pub(crate) struct Meter {
    group: GroupRef,
    deaths: DeathLog,
    callbacks: DeathLog,
    callbacks_given_up: AtomicU64,
    tally: Mutex<Tally>,
    metrics: GroupMetrics,
}

impl Meter {
    pub(crate) fn started(&self, lag: Duration) {
        let mut tally = self.tally.lock();
        tally.lag = tally.lag.max(lag);
        drop(tally);
        self.metrics.started(lag);
    }

    pub(crate) fn handled(&self, took: Duration) {
        self.metrics.handled(took);
    }

    pub(crate) fn done(&self) {
        self.tally.lock().done += 1;
        self.metrics.done();
    }

    pub(crate) fn failed(&self) {
        self.tally.lock().failed += 1;
        self.metrics.failed();
    }

    pub(crate) fn died(&self, id: u64, reason: &str) {
        self.failed();
        self.metrics.died();
        self.deaths.record(&self.group, id, reason);
    }

    /// Returns how many callbacks this subscription has given up.
    pub(crate) fn gave_up_callback(&self, id: u64, reason: &str) -> u64 {
        self.metrics.gave_up_callback();
        self.callbacks.record(&self.group, id, reason);
        self.callbacks_given_up.fetch_add(1, Relaxed) + 1
    }

    fn flush_logs(&self) {
        self.deaths.flush(&self.group);
        self.callbacks.flush(&self.group);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.flush_logs();
    }
}

/// An instance's meters. Each outlives its subscription until its counts are taken.
#[derive(Debug, Default)]
pub(crate) struct Meters(Mutex<Vec<Arc<Meter>>>);

impl Meters {
    pub(crate) fn add(&self, group: &GroupRef) -> Arc<Meter> {
        let meter = Arc::new(Meter {
            group: group.clone(),
            deaths: DeathLog::new("a message is dead"),
            callbacks: DeathLog::new("a dead-letter callback was given up"),
            callbacks_given_up: AtomicU64::new(0),
            tally: Mutex::default(),
            metrics: GroupMetrics::new(&group.topic, &group.name),
        });
        self.0.lock().push(meter.clone());
        meter
    }

    pub(crate) fn flush_logs(&self) {
        self.0.lock().clone().iter().for_each(|meter| meter.flush_logs());
    }

    /// The counts since the last call, for the groups that have any.
    pub(crate) fn take(&self) -> Vec<(GroupRef, Tally)> {
        let mut tallies = Vec::new();
        self.0.lock().retain(|meter| {
            let in_use = Arc::strong_count(meter) > 1;
            tallies.push((meter.group.clone(), std::mem::take(&mut *meter.tally.lock())));
            in_use
        });
        tallies.retain(|(_, tally)| *tally != Tally::default());
        tallies
    }
}
