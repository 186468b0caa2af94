//! Counting what each subscription does, for the statistics and the `metrics` facade.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::store::{GroupId, Tally};
use crate::telemetry::GroupMetrics;

#[derive(Debug)]
pub(super) struct Meter {
    group: GroupId,
    tally: Mutex<Tally>,
    metrics: GroupMetrics,
}

impl Meter {
    pub(super) fn started(&self, lag: Duration) {
        let mut tally = self.tally.lock();
        tally.lag = tally.lag.max(lag);
        drop(tally);
        self.metrics.started(lag);
    }

    pub(super) fn handled(&self, took: Duration) {
        self.metrics.handled(took);
    }

    pub(super) fn done(&self) {
        self.tally.lock().done += 1;
        self.metrics.done();
    }

    pub(super) fn failed(&self, dead: bool) {
        self.tally.lock().failed += 1;
        self.metrics.failed(dead);
    }
}

/// An instance's meters. Each outlives its subscription until its counts are taken.
#[derive(Debug, Default)]
pub(crate) struct Meters(Mutex<Vec<Arc<Meter>>>);

impl Meters {
    pub(super) fn add(&self, group: GroupId, topic: &str, name: &str) -> Arc<Meter> {
        let meter = Arc::new(Meter {
            group,
            tally: Mutex::default(),
            metrics: GroupMetrics::new(topic, name),
        });
        self.0.lock().push(meter.clone());
        meter
    }

    /// The counts since the last call, for the groups that have any.
    pub(crate) fn take(&self) -> Vec<(GroupId, Tally)> {
        let mut tallies = Vec::new();
        self.0.lock().retain(|meter| {
            let in_use = Arc::strong_count(meter) > 1;
            tallies.push((meter.group, std::mem::take(&mut *meter.tally.lock())));
            in_use
        });
        tallies.retain(|(_, tally)| *tally != Tally::default());
        tallies
    }
}
