//! The schedules that this instance has registered, which its two loops share.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::rule::Rule;
use crate::instance::Instance;
use crate::store::cron::{Rank, Ranks, Schedule};
use crate::time::Micros;

/// One call of `queue.schedule`.
#[derive(Debug)]
pub(super) struct Registration {
    pub(super) schedule: Schedule,
    pub(super) rule: Rule,
    pub(super) rank: Rank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// The stored definition is ours, so we may fire it.
    InForce,
    /// A live instance has registered another definition since.
    Outranked,
    /// It was removed on purpose at this time.
    Removed(Micros),
}

#[derive(Debug)]
pub(super) struct Registry {
    pub(super) instance: Arc<Instance>,
    registered: Mutex<BTreeMap<String, (Arc<Registration>, Standing)>>,
    /// Held to change `registered` and the tables together, so that no stale write undoes a newer one.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// A schedule has come into force.
    pub(super) changed: Notify,
    pub(super) shutdown: CancellationToken,
}

impl Registry {
    pub(super) fn new(instance: Arc<Instance>, shutdown: CancellationToken) -> Self {
        let (registered, turn, changed) = Default::default();
        Self { instance, registered, turn, changed, shutdown }
    }

    pub(super) fn registrations(&self) -> Vec<(Arc<Registration>, Standing)> {
        self.registered.lock().values().cloned().collect()
    }

    /// What our heartbeat says that we hold.
    pub(super) fn ranks(&self) -> Ranks {
        let registered = self.registered.lock();
        let held = registered.iter().filter(|(_, (_, it))| !matches!(it, Standing::Removed(_)));
        held.map(|(name, (registration, _))| (name.clone(), registration.rank)).collect()
    }

    pub(super) fn set(&self, registration: Arc<Registration>, standing: Standing) {
        let (name, monitor) = (registration.schedule.name.clone(), &self.instance.monitor);
        match standing {
            Standing::Removed(_) => monitor.warn(
                &subject(&name),
                "it was removed, and sends nothing until an instance registers it again",
            ),
            _ => monitor.clear(&subject(&name)),
        }
        self.registered.lock().insert(name, (registration, standing));
        self.changed.notify_one();
    }

    pub(super) fn forget(&self, name: &str) {
        self.registered.lock().remove(name);
        self.instance.monitor.clear(&subject(name));
    }
}

fn subject(name: &str) -> String {
    format!("schedule {name:?}")
}
