//! The schedules that this instance has registered, and the life of their two loops.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Owners;
use super::reconcile::Reconcile;
use super::rule::Rule;
use super::ticker::Ticker;
use crate::Error;
use crate::instance::Instance;
use crate::store::cron::{Rank, Ranks, Schedule};
use crate::time::Micros;

/// How long a shutdown waits for the database. After that our heartbeat runs out instead.
const RETIRE_WITHIN: Duration = Duration::from_secs(2);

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
pub(crate) struct Scheduler {
    pub(super) instance: Arc<Instance>,
    owners: Arc<Owners>,
    registered: Mutex<BTreeMap<String, (Arc<Registration>, Standing)>>,
    /// Held to change `registered` and the tables together, so that no stale write undoes a newer one.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// A schedule has come into force.
    pub(super) changed: Notify,
    pub(super) shutdown: CancellationToken,
    tasks: TaskTracker,
    start: Once,
}

impl Scheduler {
    pub(crate) fn new(
        instance: Arc<Instance>,
        owners: Arc<Owners>,
        shutdown: CancellationToken,
        tasks: TaskTracker,
    ) -> Arc<Self> {
        let (registered, turn, changed) = Default::default();
        let start = Once::new();
        Arc::new(Self { instance, owners, registered, turn, changed, shutdown, tasks, start })
    }

    /// Refuses a schedule that would also tick on another shard, or in another of several databases.
    pub(super) fn keep_to_one_database(&self, name: &str) -> Result<(), Error> {
        if let Some(shard) = self.instance.store.later_shard() {
            return Err(Error::invalid(format!(
                "on {shard:?} the schedule {name:?} would tick once for each shard: register it only on \
                the first shard, or ask for a tick on each with `on_each_shard`"
            )));
        }
        self.owners.take(name, self.database(), &self.shutdown)
    }

    fn database(&self) -> &str {
        self.instance.database.as_deref().unwrap_or_default()
    }

    pub(super) async fn add(self: &Arc<Self>, schedule: Schedule, rule: Rule) -> Result<(), Error> {
        let _turn = self.turn.lock().await;
        if self.shutdown.is_cancelled() {
            return Err(Error::ShutDown);
        }
        let Instance { store, config, .. } = &*self.instance;
        // The rank goes first, or others would find a definition that nobody holds, and replace it.
        let mut ranks = self.ranks();
        let rank = store.next_rank().await?;
        ranks.insert(schedule.name.clone(), rank);
        store.announce_scheduler(store.instance, config.stuck_timeout, &ranks).await?;
        store.register(&schedule, &|time| rule.next_after(time)).await?;

        self.set(Arc::new(Registration { schedule, rule, rank }), Standing::InForce);
        self.start.call_once(|| drop(self.tasks.spawn(self.clone().run())));
        Ok(())
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<bool, Error> {
        crate::limits::check_name("schedule name", name)?;
        let _turn = self.turn.lock().await;
        let removed = self.instance.store.unschedule(name).await?;
        self.registered.lock().remove(name);
        self.owners.release(name, self.database());
        self.instance.monitor.clear(&subject(name));
        Ok(removed)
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

    async fn run(self: Arc<Self>) {
        let Instance { store, monitor, .. } = &*self.instance;
        let (ticking, reconciling) = (monitor.runner("cron", ""), monitor.runner("schedules", ""));
        let tick = self.shutdown.run_until_cancelled(ticking.run(Ticker::new(&self)));
        let reconcile = async {
            // A round is finished, since a heartbeat still on its way would bring our row back.
            let mut task = Reconcile::new(&self);
            while !self.shutdown.is_cancelled() {
                reconciling.round(&mut task).await;
            }
            let _turn = self.turn.lock().await;
            let _ = store.retire_scheduler(store.instance, None).await;
            store.disconnect().await;
        };
        let give_up = async {
            self.shutdown.cancelled().await;
            tokio::time::sleep(RETIRE_WITHIN).await;
        };
        tokio::select! {
            _ = async { tokio::join!(tick, reconcile) } => {}
            () = give_up => {}
        }
    }
}

fn subject(name: &str) -> String {
    format!("schedule {name:?}")
}
