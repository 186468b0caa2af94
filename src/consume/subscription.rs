//! One group of one topic, within one instance.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::feed::{Feed, RARELY};
use super::meter::Meter;
use super::pacing::Pacing;
use super::plan::Plan;
use super::waiting::Waiting;
use super::{Instance, claim, dead_letter};
use crate::runner::Runner;
use crate::store::{GroupRef, Kind, Lane, Spares};
use crate::throttle::Throttle;
use crate::watch::{ByPriority, Watch};

/// After the grace period, how long an ending waits for the database.
const SETTLE_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Subscription {
    pub(super) instance: Arc<Instance>,
    pub(super) feed: Arc<Feed>,
    pub(crate) group: GroupRef,
    pub(super) ready: ByPriority,
    pub(super) suspects: Arc<Watch>,
    pub(super) callbacks: Arc<Watch>,
    pub(super) waiting: Mutex<Waiting>,
    /// The weight of what has been handled and is not yet written.
    pub(super) unsettled: AtomicUsize,
    /// Its last settle failed by itself, so its outcomes stay out of the shared batches.
    pub(super) held_up: AtomicBool,
    /// Tells the claim loop that there may be room for more.
    pub(super) room: Notify,
    /// Tells it that one of our claims has ended, which frees a slot of a global concurrency.
    pub(super) freed: Notify,
    /// Nothing more is claimed or started.
    pub(super) stopped: CancellationToken,
    /// What still runs is cancelled.
    pub(super) cancelled: CancellationToken,
    /// Counts its loops, its workers and its unsettled claims.
    pub(super) tasks: TaskTracker,
    pub(super) meter: Arc<Meter>,
    pub(super) spares: Arc<Spares>,
    pub(super) failure_log: Throttle,
    pub(super) held_up_settles: Arc<Runner>,
    pub(super) pacing: Arc<Pacing>,
    plan: RwLock<Arc<Plan>>,
}

impl Subscription {
    pub(super) fn start(feed: &Arc<Feed>, group: GroupRef, plan: Arc<Plan>) -> Arc<Self> {
        let instance = &feed.instance;
        let watch = |kind: Kind, slowness: u32| {
            let lane = Lane::new(&feed.topic, group.id, kind);
            instance.scan.watch(lane, instance.config.scan_interval * slowness)
        };
        let subscription = Arc::new(Self {
            instance: instance.clone(),
            feed: feed.clone(),
            group: group.clone(),
            meter: instance.meters.add(&group),
            ready: instance.scan.watch_priorities(
                Lane::new(&feed.topic, group.id, Kind::Ready),
                instance.config.scan_interval,
            ),
            suspects: watch(Kind::Suspect, RARELY),
            callbacks: watch(Kind::Callback, RARELY),
            waiting: Mutex::default(),
            unsettled: AtomicUsize::new(0),
            held_up: AtomicBool::new(false),
            room: Notify::new(),
            freed: Notify::new(),
            stopped: instance.shutdown.child_token(),
            cancelled: CancellationToken::new(),
            tasks: TaskTracker::new(),
            spares: Arc::default(),
            failure_log: Throttle::default(),
            held_up_settles: instance.monitor.runner("settle", group.to_string()),
            pacing: Arc::default(),
            plan: RwLock::new(plan),
        });
        subscription.tasks.spawn(claim::claim(subscription.clone()));
        subscription.tasks.spawn(dead_letter::call_back(subscription.clone()));
        subscription
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.plan().timeout
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.is_cancelled()
    }

    /// Waits for a live heartbeat. Returns false if the subscription stops first.
    pub(super) async fn wait_until_alive(&self) -> bool {
        self.stopped.run_until_cancelled(self.instance.alive()).await.is_some()
    }

    pub(super) fn plan(&self) -> Arc<Plan> {
        self.plan.read().clone()
    }

    pub(super) fn replace(&self, plan: Arc<Plan>) {
        *self.plan.write() = plan;
        self.waiting.lock().forget_pace();
        self.room.notify_one();
        self.freed.notify_one();
        self.callbacks.hurry();
    }

    /// Stops claiming, returns what has not started, lets handlers finish until the deadline,
    /// cancels the rest, and waits until all of it is written.
    pub(super) async fn end(self: Arc<Self>) {
        self.stopped.cancel();
        self.release_waiting(true);
        self.tasks.close();
        if timeout(self.instance.config.shutdown_grace, self.tasks.wait()).await.is_ok() {
            return;
        }
        let (topic, group) = (&*self.group.topic, &*self.group.name);
        tracing::warn!(
            topic,
            group,
            "the shutdown grace is over, so running handlers are cancelled"
        );
        self.cancelled.cancel();
        if timeout(SETTLE_GRACE, self.tasks.wait()).await.is_err() {
            tracing::warn!(
                topic,
                group,
                "the subscription ended with messages unsettled; they will run again"
            );
        }
    }
}
