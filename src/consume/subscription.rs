//! One group of one topic, within one instance: what its claims refer to until they are settled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::plan::Plan;
use crate::instance::Instance;
use crate::runner::Runner;
use crate::store::GroupRef;
use crate::telemetry::Meter;
use crate::throttle::Throttle;
use crate::wake::{GroupLanes, TopicLanes};

#[derive(Debug)]
pub(crate) struct Subscription {
    pub(super) instance: Arc<Instance>,
    pub(crate) group: GroupRef,
    pub(super) topic: Arc<TopicLanes>,
    pub(super) lanes: Arc<GroupLanes>,
    /// The weight of what has been handled and is not yet written.
    pub(super) unsettled: AtomicUsize,
    /// A claim has ended since the claim loop last asked for a slot of a global concurrency.
    pub(super) freed: AtomicBool,
    /// Its last settle met a lock, so its outcomes stay out of the batches that all subscriptions share.
    pub(super) held_up: AtomicBool,
    /// Writes those outcomes.
    pub(super) own_settles: Arc<Runner>,
    /// Nothing more is claimed or started.
    pub(crate) stopped: CancellationToken,
    /// What still runs is cancelled.
    pub(super) cancelled: CancellationToken,
    /// Counts its loops, its workers and its unsettled claims.
    pub(super) tasks: TaskTracker,
    pub(super) meter: Arc<Meter>,
    pub(super) failure_log: Throttle,
    pub(super) plan: RwLock<Arc<Plan>>,
}

impl Subscription {
    pub(super) fn new(
        instance: &Arc<Instance>,
        topic: &Arc<TopicLanes>,
        group: GroupRef,
        plan: Arc<Plan>,
    ) -> Self {
        Self {
            instance: instance.clone(),
            topic: topic.clone(),
            lanes: topic.add_group(group.id, &instance.scan, instance.config.scan_interval),
            unsettled: AtomicUsize::new(0),
            freed: AtomicBool::new(false),
            held_up: AtomicBool::new(false),
            own_settles: instance.monitor.runner("settle", group.to_string()),
            stopped: instance.shutdown.child_token(),
            cancelled: CancellationToken::new(),
            tasks: TaskTracker::new(),
            meter: instance.meters.add(&group),
            failure_log: Throttle::default(),
            plan: RwLock::new(plan),
            group,
        }
    }

    pub(super) fn plan(&self) -> Arc<Plan> {
        self.plan.read().clone()
    }

    /// Has the claim loop look again at what it may claim or start.
    pub(super) fn wake(&self) {
        self.lanes.claimer.notify_waiters();
    }

    pub(super) fn free_slot(&self) {
        if !self.freed.swap(true, Relaxed) {
            self.wake();
        }
    }

    /// Waits for a live heartbeat. Returns false if the subscription stops first.
    pub(super) async fn wait_until_alive(&self) -> bool {
        self.stopped.run_until_cancelled(self.instance.alive()).await.is_some()
    }
}
