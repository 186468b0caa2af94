//! Step 5 of a message's path: its outcome is written, with many others in one transaction.
//!
//! A write that fails is repeated. A handler never is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::successors::Takers;
use super::unsettled::Unsettled;
use crate::chunks::fitting;
use crate::history::History;
use crate::instance::Instance;
use crate::runner::Runner;
use crate::store::{self, Outcome};
use crate::throttle::Throttle;
use crate::wake::sleep_until_any;

/// How long an outcome waits for others to join it.
const LINGER: Duration = Duration::from_millis(10);
const FULL_BATCH: usize = 1000;
/// A subscription's outcomes go ahead of other backlogs, as long as no more than this weight is unwritten.
const FEW: usize = 64;
/// While one write runs, a second begins only for a full batch, or if the first takes this long.
/// Small batches would otherwise never grow together.
const SECOND_WRITER_AFTER: Duration = Duration::from_millis(100);
/// What could not be written is tried again after this, and then ever more slowly.
const FIRST_RETRY: Duration = Duration::from_millis(5);
const LAST_RETRY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct Settler {
    instance: Arc<Instance>,
    backlog: Mutex<Backlog>,
    submitted: Notify,
    set_aside: Notify,
    lost_log: Throttle,
}

#[derive(Debug, Default)]
struct Backlog {
    waiting: VecDeque<Unsettled>,
    /// How many at its front have gone ahead.
    ahead: usize,
    weight: usize,
    /// When to write at the latest.
    due: Option<Instant>,
    writing: usize,
    /// What met a lock or an error. It is written for one subscription at a time.
    aside: Vec<Unsettled>,
}

impl Backlog {
    fn push(&mut self, unsettled: Unsettled) {
        self.weight += unsettled.weight();
        if unsettled.subscription().unsettled.load(Relaxed) <= FEW {
            self.waiting.insert(self.ahead, unsettled);
            self.ahead += 1;
        } else {
            self.waiting.push_back(unsettled);
        }
    }

    fn take_batch(&mut self) -> Vec<Unsettled> {
        let batch = take_batch(&mut self.waiting);
        self.ahead = self.ahead.saturating_sub(batch.len());
        self.weight -= batch.iter().map(Unsettled::weight).sum::<usize>();
        batch
    }
}

/// What became of one try at a batch.
enum Tried {
    /// These were locked by someone else, and the rest are written or lost.
    Written(Vec<Unsettled>),
    /// The whole write failed. At a lock on a range of the index, which `SKIP LOCKED` cannot skip, the
    /// error is a conflict.
    Failed { batch: Vec<Unsettled>, conflict: bool },
}

impl Settler {
    pub(super) fn new(instance: Arc<Instance>) -> Self {
        let (backlog, submitted, set_aside, lost_log) = Default::default();
        Self { instance, backlog, submitted, set_aside, lost_log }
    }

    /// `last` says that its subscription has no other message about to start.
    pub(super) fn submit(&self, unsettled: Unsettled, last: bool) {
        if unsettled.subscription().held_up.load(Relaxed) {
            return self.set_aside(vec![unsettled]);
        }
        let (urgent, mut backlog) = (unsettled.is_urgent(last), self.backlog.lock());
        let before = backlog.weight;
        let filled = before < FULL_BATCH && FULL_BATCH <= before + unsettled.weight();
        let due = unsettled.ended + if urgent || filled { Duration::ZERO } else { LINGER };
        backlog.push(unsettled);
        if filled || backlog.due.is_none_or(|before| due < before) {
            backlog.due = Some(backlog.due.map_or(due, |before| before.min(due)));
            self.submitted.notify_waiters();
        }
    }

    /// Two writers, because a settle costs the server more than the claim that feeds it.
    pub(crate) async fn run(&self) {
        let runner = self.instance.monitor.runner("settle", "");
        tokio::join!(self.write_batches(&runner), self.write_batches(&runner), self.retry());
    }

    async fn write_batches(&self, runner: &Runner) {
        loop {
            let tried = self.try_batch(runner, self.next_batch().await).await;
            self.backlog.lock().writing -= 1;
            // What is left is retried for each subscription apart, and shows in that one's health.
            runner.succeeded();
            let (Tried::Written(left) | Tried::Failed { batch: left, .. }) = tried;
            self.set_aside(left);
        }
    }

    async fn next_batch(&self) -> Vec<Unsettled> {
        loop {
            let submitted = self.submitted.notified();
            let due = {
                let (mut backlog, now) = (self.backlog.lock(), Instant::now());
                let second = backlog.writing > 0 && backlog.weight < FULL_BATCH;
                let due = backlog
                    .due
                    .map(|due| due + if second { SECOND_WRITER_AFTER } else { Duration::ZERO });
                if due.is_some_and(|due| due <= now) {
                    let batch = backlog.take_batch();
                    backlog.due = (!backlog.waiting.is_empty()).then_some(now);
                    backlog.writing += 1;
                    return batch;
                }
                due
            };
            tokio::select! { () = submitted => {}, () = sleep_until_any([due]) => {} }
        }
    }

    fn set_aside(&self, left: Vec<Unsettled>) {
        if !left.is_empty() {
            self.backlog.lock().aside.extend(left);
            self.set_aside.notify_one();
        }
    }

    /// Writes what was set aside, for one subscription at a time, so that it holds up no other.
    async fn retry(&self) {
        let mut pause = LAST_RETRY;
        loop {
            if timeout(pause, self.set_aside.notified()).await.is_ok() {
                pause = FIRST_RETRY;
                sleep(pause).await;
            }
            pause = (pause * 2).min(LAST_RETRY);
            let mut aside = std::mem::take(&mut self.backlog.lock().aside);
            while let Some(first) = aside.first() {
                let subscription = first.claim.batch.subscription.clone();
                let own = aside
                    .extract_if(.., |it| Arc::ptr_eq(&it.claim.batch.subscription, &subscription));
                let (faulty, mut sound): (VecDeque<_>, VecDeque<_>) = own.partition(|it| it.faulty);
                let mut parts: Vec<Vec<Unsettled>> =
                    faulty.into_iter().map(|it| vec![it]).collect();
                while !sound.is_empty() {
                    parts.push(take_batch(&mut sound));
                }
                let (left, conflict) = self.write_parts(&subscription.own_settles, parts).await;
                subscription.held_up.store(conflict, Relaxed);
                self.backlog.lock().aside.extend(left);
            }
        }
    }

    /// A part that fails is halved until the row at fault is found. Returns what is left, and whether
    /// a conflict stopped the work.
    async fn write_parts(
        &self,
        runner: &Runner,
        mut parts: Vec<Vec<Unsettled>>,
    ) -> (Vec<Unsettled>, bool) {
        let mut left = Vec::new();
        while let Some(part) = parts.pop() {
            match self.try_batch(runner, part).await {
                Tried::Written(locked) => left.extend(locked),
                Tried::Failed { batch, conflict: true } => {
                    left.extend(parts.into_iter().flatten().chain(batch));
                    return (left, true);
                }
                Tried::Failed { mut batch, .. } if batch.len() > 1 => {
                    parts.extend([batch.split_off(batch.len() / 2), batch]);
                }
                Tried::Failed { mut batch, .. } => {
                    batch.iter_mut().for_each(|unsettled| unsettled.faulty = true);
                    left.extend(batch);
                }
            }
        }
        (left, false)
    }

    /// Waits out any outage. After another failure it returns at once, since other batches wait their turn.
    async fn try_batch(&self, runner: &Runner, mut batch: Vec<Unsettled>) -> Tried {
        loop {
            let (mut outage, mut conflict) = (false, false);
            let note = |error: &store::Error| {
                (outage, conflict) = (error.is_outage(), error.is_conflict())
            };
            match runner.record(self.write(&mut batch).inspect_err(note)).await {
                Ok(_) => return Tried::Written(batch),
                Err(backoff) if outage => sleep(backoff).await,
                Err(_) => return Tried::Failed { batch, conflict },
            }
        }
    }

    /// Writes the outcomes now, and leaves in `batch` those whose rows are locked. Returns how many it wrote.
    pub(crate) async fn write(&self, batch: &mut Vec<Unsettled>) -> store::Result<usize> {
        if batch.is_empty() {
            return Ok(0);
        }
        self.weigh_declines(batch).await?;
        let store = &self.instance.store;
        let settles: Vec<_> = batch.iter_mut().map(|it| it.next_write(store.outages())).collect();
        let (takers, claimants) = Takers::of(batch);
        let mut settled = store.settle(&settles, &claimants).await?;
        let unwanted = takers.deliver(std::mem::take(&mut settled.successors), settled.now);
        unwanted.into_iter().for_each(|it| self.submit(it, true));
        for (unsettled, settle) in std::mem::take(batch).into_iter().zip(&settles) {
            match settled.skipped.get(&settle.fence) {
                None => unsettled.written(&settle.outcome, &settled),
                Some(true) => batch.push(unsettled),
                Some(false) => {
                    if let Some(repeats) =
                        (settle.outcome == Outcome::Done).then(|| self.lost_log.admit()).flatten()
                    {
                        let id = settle.fence.row.id;
                        tracing::warn!(
                            id,
                            repeats,
                            "a claim ended before its settle: it may run twice"
                        );
                    }
                }
            }
        }
        Ok(settles.len() - settled.skipped.len())
    }

    /// For each payload that this instance could not decode, finds out whether another has yet to try.
    async fn weigh_declines(&self, batch: &mut [Unsettled]) -> store::Result<()> {
        let mut declines: Vec<&mut Unsettled> =
            batch.iter_mut().filter(|it| it.is_undecodable()).collect();
        if declines.is_empty() {
            return Ok(());
        }
        let Instance { store, silent, .. } = &*self.instance;
        let histories =
            store.histories(declines.iter().map(|it| it.claim.fence.row).collect()).await?;
        let mut peers = store.peers().await?;
        peers.retain(|(peer, _)| !silent.lock().contains(peer));
        for decline in &mut declines {
            let of_group = peers
                .iter()
                .filter(|(_, groups)| groups.contains(&decline.subscription().group.id));
            let of_group: Vec<u64> = of_group.map(|(peer, _)| *peer).collect();
            let history = histories.get(&decline.claim.fence.row);
            decline.weigh_decline(&of_group, history.map_or(&[], History::declined_by));
        }
        Ok(())
    }
}

fn take_batch(waiting: &mut VecDeque<Unsettled>) -> Vec<Unsettled> {
    let count = fitting(waiting.iter().map(Unsettled::weight), 2 * FULL_BATCH);
    waiting.drain(..count).collect()
}
