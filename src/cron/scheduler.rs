//! Adding and removing schedules, and starting and stopping their two loops.

use std::sync::{Arc, Once};
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Owners;
use super::reconcile::Reconcile;
use super::registry::{Registration, Registry, Standing};
use super::rule::Rule;
use super::ticker::Ticker;
use crate::Error;
use crate::instance::Instance;
use crate::store::cron::Schedule;

/// How long a shutdown waits for the database. After that our heartbeat runs out instead.
const RETIRE_WITHIN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Scheduler {
    pub(super) registry: Registry,
    owners: Arc<Owners>,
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
        let registry = Registry::new(instance, shutdown);
        Arc::new(Self { registry, owners, tasks, start: Once::new() })
    }

    /// Refuses a schedule that would also tick on another shard, or in another of several databases.
    pub(super) fn keep_to_one_database(&self, name: &str) -> Result<(), Error> {
        if let Some(shard) = self.registry.instance.store.later_shard() {
            return Err(Error::invalid(format!(
                "on {shard:?} the schedule {name:?} would tick once for each shard: register it only on \
                the first shard, or ask for a tick on each with `on_each_shard`"
            )));
        }
        self.owners.take(name, self.database(), &self.registry.shutdown)
    }

    fn database(&self) -> &str {
        self.registry.instance.database.as_deref().unwrap_or_default()
    }

    pub(super) async fn add(self: &Arc<Self>, schedule: Schedule, rule: Rule) -> Result<(), Error> {
        let _turn = self.registry.turn.lock().await;
        if self.registry.shutdown.is_cancelled() {
            return Err(Error::ShutDown);
        }
        let Instance { store, config, .. } = &*self.registry.instance;
        // The rank goes first, or others would find a definition that nobody holds, and replace it.
        let mut ranks = self.registry.ranks();
        let rank = store.next_rank().await?;
        ranks.insert(schedule.name.clone(), rank);
        store.announce_scheduler(store.instance, config.stuck_timeout, &ranks).await?;
        store.register(&schedule, &|time| rule.next_after(time)).await?;

        self.registry.set(Arc::new(Registration { schedule, rule, rank }), Standing::InForce);
        self.start.call_once(|| drop(self.tasks.spawn(self.clone().run())));
        Ok(())
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<bool, Error> {
        crate::limits::check_name("schedule name", name)?;
        let _turn = self.registry.turn.lock().await;
        let removed = self.registry.instance.store.unschedule(name).await?;
        self.registry.forget(name);
        self.owners.release(name, self.database());
        Ok(removed)
    }

    async fn run(self: Arc<Self>) {
        let Instance { store, monitor, .. } = &*self.registry.instance;
        let (ticking, reconciling) = (monitor.runner("cron", ""), monitor.runner("schedules", ""));
        let tick =
            self.registry.shutdown.run_until_cancelled(ticking.run(Ticker::new(&self.registry)));
        let reconcile = async {
            // A round is finished, since a heartbeat still on its way would bring our row back.
            let mut task = Reconcile::new(&self.registry);
            while !self.registry.shutdown.is_cancelled() {
                reconciling.round(&mut task).await;
            }
            let _turn = self.registry.turn.lock().await;
            let _ = store.retire_scheduler(store.instance, None).await;
            store.disconnect().await;
        };
        let give_up = async {
            self.registry.shutdown.cancelled().await;
            tokio::time::sleep(RETIRE_WITHIN).await;
        };
        tokio::select! {
            _ = async { tokio::join!(tick, reconcile) } => {}
            () = give_up => {}
        }
    }
}
