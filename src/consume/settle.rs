//! Writing outcomes, many in one transaction. A write that fails is repeated; a handler never is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Instance, Verdict};
use crate::history::History;
use crate::limits::fitting;
use crate::runner::Runner;
use crate::store::{self, Change, Fence, Settled, Store};
use crate::throttle::Throttle;

const LINGER: Duration = Duration::from_millis(10);
const FULL_BATCH: usize = 1000;
const LARGEST_BATCH: usize = 2000;
/// While one write runs, a second begins only for a full batch, or if the first takes this long.
/// Small batches would otherwise never grow together.
const SECOND_WRITER_AFTER: Duration = Duration::from_millis(100);
/// What someone else's lock held up is tried again after this, and then ever more slowly.
const FIRST_RETURN: Duration = Duration::from_millis(5);
const LAST_RETURN: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Settler {
    backlog: Mutex<Backlog>,
    submitted: Notify,
    skipped: Notify,
    lost_log: Throttle,
}

#[derive(Debug, Default)]
struct Backlog {
    verdicts: VecDeque<Verdict>,
    weight: usize,
    /// When to write at the latest.
    due: Option<Instant>,
    writing: usize,
    skipped: Vec<Verdict>,
    closed: bool,
}

impl Settler {
    pub(super) fn new() -> Self {
        let (submitted, skipped) = (Notify::new(), Notify::new());
        Self { backlog: Mutex::default(), submitted, skipped, lost_log: Throttle::default() }
    }

    pub(super) fn submit(&self, verdict: Verdict) {
        let urgent = verdict.is_urgent();
        let mut backlog = self.backlog.lock();
        if backlog.closed {
            return;
        }
        if verdict.hold.claim.subscription.held_up.load(Relaxed) {
            backlog.skipped.push(verdict);
            return self.skipped.notify_one();
        }
        let before = backlog.weight;
        backlog.weight += verdict.weight();
        let filled = before < FULL_BATCH && FULL_BATCH <= backlog.weight;
        let due = verdict.reached + if urgent || filled { Duration::ZERO } else { LINGER };
        backlog.verdicts.push_back(verdict);
        if filled || backlog.due.is_none_or(|before| due < before) {
            backlog.due = Some(backlog.due.map_or(due, |before| before.min(due)));
            self.submitted.notify_waiters();
        }
    }

    /// Gives up on whatever is unwritten. The stuck-message reset will find those rows.
    pub(super) fn close(&self) {
        let closed = Backlog { closed: true, ..Backlog::default() };
        let unwritten = std::mem::replace(&mut *self.backlog.lock(), closed);
        drop(unwritten);
    }

    /// Two writers, because a settle costs the server more than the claim that feeds it.
    pub(super) async fn run(&self, instance: &Instance) {
        let writer = || self.write_batches(instance);
        tokio::join!(writer(), writer(), self.come_back(instance));
    }

    async fn write_batches(&self, instance: &Instance) {
        let runner = &instance.settles;
        loop {
            let batch = self.next_batch().await;
            let (unwritten, _) = self.attempt(instance, runner, batch).await;
            let mut backlog = self.backlog.lock();
            backlog.writing -= 1;
            if !unwritten.is_empty() {
                backlog.skipped.extend(unwritten);
                self.skipped.notify_one();
            }
        }
    }

    async fn next_batch(&self) -> Vec<Verdict> {
        loop {
            let submitted = self.submitted.notified();
            let due = {
                let (mut backlog, now) = (self.backlog.lock(), Instant::now());
                let second = backlog.writing > 0 && backlog.weight < FULL_BATCH;
                let due = backlog
                    .due
                    .map(|due| due + if second { SECOND_WRITER_AFTER } else { Duration::ZERO });
                if due.is_some_and(|due| due <= now) {
                    let batch = take_batch(&mut backlog.verdicts);
                    backlog.weight -= batch.iter().map(Verdict::weight).sum::<usize>();
                    backlog.due = (!backlog.verdicts.is_empty()).then_some(now);
                    backlog.writing += 1;
                    return batch;
                }
                due
            };
            tokio::select! {
                () = submitted => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    /// Writes what was held up, for one subscription at a time, so that it holds up no other.
    async fn come_back(&self, instance: &Instance) {
        let mut pause = LAST_RETURN;
        loop {
            if timeout(pause, self.skipped.notified()).await.is_ok() {
                pause = FIRST_RETURN;
                sleep(pause).await;
            }
            pause = (pause * 2).min(LAST_RETURN);
            let mut skipped = std::mem::take(&mut self.backlog.lock().skipped);
            while let Some(first) = skipped.first() {
                let subscription = first.hold.claim.subscription.clone();
                let is_its = |verdict: &mut Verdict| {
                    Arc::ptr_eq(&verdict.hold.claim.subscription, &subscription)
                };
                let mut own: VecDeque<Verdict> = skipped.extract_if(.., is_its).collect();
                while !own.is_empty() {
                    let (mut unwritten, failed) = self
                        .attempt(instance, &subscription.held_up_settles, take_batch(&mut own))
                        .await;
                    subscription.held_up.store(failed, Relaxed);
                    if failed {
                        unwritten.extend(own.drain(..));
                    }
                    self.backlog.lock().skipped.extend(unwritten);
                }
            }
        }
    }

    /// Waits out any outage. Returns what is still to be written, and whether the whole write failed,
    /// as it does at a gap lock, which `SKIP LOCKED` cannot skip.
    async fn attempt(
        &self,
        instance: &Instance,
        runner: &Runner,
        mut batch: Vec<Verdict>,
    ) -> (Vec<Verdict>, bool) {
        let settled = loop {
            let mut outage = false;
            let write = async {
                weigh_declines(instance, &mut batch).await?;
                write(&instance.store, &batch).await
            };
            match runner.attempt(write.inspect_err(|error| outage = error.is_outage())).await {
                Some(settled) => break settled,
                None if outage => {}
                None => {
                    // The batch goes on with its subscriptions' own runners, which now answer for it.
                    instance.settles.succeeded();
                    return (batch, true);
                }
            }
        };
        let mut locked = Vec::new();
        for (verdict, _) in
            batch.into_iter().zip(&settled.written).filter(|(_, change)| change.is_none())
        {
            if settled.locked.contains(&verdict.hold.fence) {
                locked.push(verdict);
            } else if !matches!(verdict.change, Change::Rewrite(_))
                && let Some(repeats) = self.lost_log.admit()
            {
                let id = verdict.hold.fence.row.id;
                tracing::warn!(id, repeats, "a claim ended before its settle: it may run twice");
            }
        }
        (locked, false)
    }
}

fn take_batch(verdicts: &mut VecDeque<Verdict>) -> Vec<Verdict> {
    let count = fitting(verdicts.iter().map(Verdict::weight), LARGEST_BATCH);
    verdicts.drain(..count).collect()
}

/// A payload that cannot be decoded uses a retry only once every live instance of its group has tried.
async fn weigh_declines(instance: &Instance, batch: &mut [Verdict]) -> store::Result<()> {
    let mut declines: Vec<&mut Verdict> =
        batch.iter_mut().filter(|verdict| verdict.declined.is_some()).collect();
    if declines.is_empty() {
        return Ok(());
    }
    let rows = declines.iter().map(|verdict| verdict.hold.fence.row).collect();
    let (histories, mut peers) =
        (instance.store.histories(rows).await?, instance.store.peers().await?);
    peers.retain(|(peer, _)| !instance.silent.lock().contains(peer));
    for verdict in &mut declines {
        let group = verdict.hold.claim.subscription.group.id;
        let peers = peers.iter().filter(|(_, groups)| groups.contains(&group));
        let peers: Vec<u64> = peers.map(|(peer, _)| *peer).collect();
        let history = histories.get(&verdict.hold.fence.row);
        verdict.weigh_decline(&peers, history.map_or(&[], History::declined_by));
    }
    Ok(())
}

pub(super) async fn write(store: &Store, batch: &[Verdict]) -> store::Result<Settled> {
    let fences: Vec<Fence> = batch.iter().map(|verdict| verdict.hold.fence).collect();
    let settled = store.settle(&fences, |index| batch[index].current(store.outages())).await?;
    for (verdict, change) in batch.iter().zip(&settled.written) {
        if let Some(change) = change {
            verdict.hold.settled(change, &settled);
        }
    }
    Ok(settled)
}
