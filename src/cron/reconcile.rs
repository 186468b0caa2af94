//! The loop that keeps each stored schedule as its latest live registration defines it.
//!
//! So a definition whose instances are gone gives way, and one that the database lost comes back.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::liveness::Liveness;
use super::registry::{Registration, Registry, Standing};
use crate::instance::Instance;
use crate::runner::Task;
use crate::store;
use crate::store::cron::{Lookup, Peer, Rank};

/// How soon a change by another instance is noticed.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Reconcile<'a> {
    registry: &'a Registry,
    liveness: Liveness,
    interval: Duration,
}

impl<'a> Reconcile<'a> {
    pub(super) fn new(registry: &'a Registry) -> Self {
        let interval = registry.instance.config.heartbeat().min(LONGEST_INTERVAL);
        Self { registry, liveness: Liveness::default(), interval }
    }

    /// Writes our heartbeat, and retires the schedulers that have stopped. Returns the others.
    async fn beat(&mut self, with_ranks: bool) -> store::Result<Vec<Peer>> {
        let Instance { store, config, .. } = &*self.registry.instance;
        store
            .announce_scheduler(store.instance, config.stuck_timeout, &self.registry.ranks())
            .await?;
        let peers = store.other_schedulers(store.instance, with_ranks).await?;
        for peer in self.liveness.stopped(&peers, Instant::now(), self.interval) {
            store.retire_scheduler(peer.id, Some(peer.beat_at)).await?;
        }
        Ok(peers)
    }
}

impl Task for Reconcile<'_> {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let registry = self.registry;
        let Instance { store, .. } = &*registry.instance;
        let _turn = registry.turn.lock().await;
        let mut open = registry.registrations();
        let found = store.find_schedules(open.iter().map(|(ours, _)| &*ours.schedule.name)).await?;
        open.retain(|(ours, standing)| match found.get(&ours.schedule.name) {
            Some(Lookup::Stored(it)) => *standing != Standing::InForce || *it != ours.schedule,
            _ => true,
        });
        // Read after the definitions, so that whoever stored one is among them.
        let peers = self.beat(!open.is_empty()).await?;

        // One schedule's error stops no other.
        let mut result = Ok(());
        for (ours, before) in open {
            let found = found.get(&ours.schedule.name);
            let standing = judge((store.instance, &ours), before, found, &peers);
            let stored = found.and_then(Lookup::stored);
            if standing == Standing::InForce && stored != Some(&ours.schedule) {
                match store
                    .reinstate(&ours.schedule, stored, &|time| ours.rule.next_after(time))
                    .await
                {
                    Ok(true) => tracing::warn!(
                        schedule = ?ours.schedule.name,
                        "the schedule was missing, or no live instance held its definition: stored ours"
                    ),
                    Ok(false) => {}
                    Err(error) => result = Err(error),
                }
            }
            if standing != before {
                registry.set(ours, standing);
            }
        }
        result
    }

    async fn wait(&mut self) {
        self.registry.shutdown.run_until_cancelled(sleep(self.interval)).await;
    }
}

fn judge(
    (id, ours): (u64, &Registration),
    before: Standing,
    found: Option<&Lookup>,
    peers: &[Peer],
) -> Standing {
    let rank = |peer: &Peer| Some((*peer.ranks.get(&ours.schedule.name)?, peer.id));
    let latest = peers.iter().filter_map(rank).max();
    match (found, before) {
        (Some(Lookup::Removed(at)), _) => Standing::Removed(*at),
        // The record of a removal is also lost to a restore, which must not undo the removal.
        (_, Standing::Removed(at)) if latest.is_none_or(|(rank, _)| rank <= Rank(at.0)) => before,
        (Some(Lookup::Stored(stored)), _) if *stored == ours.schedule => Standing::InForce,
        _ if latest > Some((ours.rank, id)) => Standing::Outranked,
        _ => Standing::InForce,
    }
}
