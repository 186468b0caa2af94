//! One group of one topic, within one instance: what its claims refer to until they are settled.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::plan::Plan;
use super::rules::pick::Due;
use crate::instance::{Instance, Token};
use crate::runner::Runner;
use crate::store::{Claimant, GroupRef, LimitRequest, Row, Settings};
use crate::telemetry::Meter;
use crate::throttle::Throttle;
use crate::time::Micros;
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
    /// The tenants with a concurrency of their own that have had a claim end since the last claim.
    pub(super) freed_tenants: Mutex<BTreeSet<Vec<u8>>>,
    /// Its last settle met a lock, so its outcomes stay out of the batches that all subscriptions share.
    pub(super) held_up: AtomicBool,
    /// Writes those outcomes.
    pub(super) own_settles: Arc<Runner>,
    /// Claims the later messages of ordered runs.
    pub(super) run_claims: OnceLock<Arc<Runner>>,
    /// What settles have claimed, until the claim loop puts it into its buffer.
    pub(super) successors: Mutex<Vec<Successors>>,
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

/// One claim. The database's clock read `now` at some moment after `asked`.
#[derive(Debug)]
pub(super) struct Successors {
    pub(super) rows: Vec<Row>,
    pub(super) asked: Instant,
    pub(super) now: Micros,
    pub(super) token: Token,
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
            freed_tenants: Mutex::default(),
            held_up: AtomicBool::new(false),
            own_settles: instance.monitor.runner("settle", group.to_string()),
            run_claims: OnceLock::new(),
            successors: Mutex::default(),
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

    /// What it could claim now.
    pub(super) fn due(&self) -> Due {
        let Self { topic, lanes, .. } = self;
        let (direct, fair) = (topic.direct() == Some(lanes.id), lanes.settings().fair);
        Due {
            isolated: lanes.isolated.due_from().is_some(),
            suspect: lanes.suspect.due_from().is_some(),
            queued: lanes.queued.0.each_ref().map(|watch| watch.due_from().is_some()),
            ready: lanes.ready.0.each_ref().map(|watch| watch.due_from().filter(|_| !fair)),
            new: topic.new.0.each_ref().map(|watch| watch.due_from().filter(|_| direct)),
            handoff: direct && !topic.channel.is_empty(),
        }
    }

    /// For an ordinary claim that goes by these settings, and tells their limits nothing.
    pub(super) fn claimant(&self, settings: Settings, token: &Token) -> Claimant {
        Claimant {
            instance: self.instance.store.instance,
            group: self.group.clone(),
            settings,
            token: token.value,
            settles_soon: false,
            limits: LimitRequest::default(),
            freed: Vec::new(),
        }
    }

    /// As many as one claim can tell of.
    pub(super) fn take_freed_tenants(&self) -> Vec<Vec<u8>> {
        let mut freed = self.freed_tenants.lock();
        std::iter::from_fn(|| freed.pop_first()).take(1000).collect()
    }

    /// Waits for a live heartbeat. Returns false if the subscription stops first.
    pub(super) async fn wait_until_alive(&self) -> bool {
        self.stopped.run_until_cancelled(self.instance.alive()).await.is_some()
    }
}
