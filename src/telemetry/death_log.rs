//! Logging every dead letter, without a line for each when thousands die together.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::store::GroupRef;
use crate::throttle::Throttle;

/// Between two flushes, further reasons are only counted.
const MOST_REASONS: usize = 100;

#[derive(Debug)]
pub(super) struct DeathLog {
    what: &'static str,
    first: Throttle,
    /// For each reason, how many messages it has and the id of the first.
    unlogged: Mutex<BTreeMap<String, (u64, u64)>>,
}

impl DeathLog {
    pub(super) fn new(what: &'static str) -> Self {
        Self { what, first: Throttle::default(), unlogged: Mutex::default() }
    }

    /// The first after a quiet spell is logged at once, and the rest by [`flush`](Self::flush).
    pub(super) fn record(&self, group: &GroupRef, id: u64, reason: &str) {
        let mut unlogged = self.unlogged.lock();
        let fits = unlogged.len() < MOST_REASONS || unlogged.contains_key(reason);
        let reason = if fits { reason } else { "other reasons" };
        unlogged.entry(reason.to_owned()).or_insert((0, id)).0 += 1;
        drop(unlogged);
        if self.first.admit().is_some() {
            self.flush(group);
        }
    }

    pub(super) fn flush(&self, group: &GroupRef) {
        let (topic, group) = (&*group.topic, &*group.name);
        let unlogged = std::mem::take(&mut *self.unlogged.lock());
        for (reason, (messages, id)) in unlogged {
            tracing::error!(topic, group, id, messages, ?reason, "{}", self.what);
        }
    }
}
