//! Writing outcomes, many in one transaction. A write that fails is repeated; a handler never is.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::Hold;
use crate::limits::fitting;
use crate::pulse::{Pulse, Throttle};
use crate::store::{Change, Fence, Settled, Store};

const LINGER: Duration = Duration::from_millis(10);
/// A message weighs 1, and 1 more for each of these, since the binary log repeats its payload.
const BYTES_PER_WEIGHT: usize = 8 << 10;
/// Passing a key on is this much more work.
const ORDERED_WEIGHT: usize = 5;
const FULL_BATCH: usize = 1000;
/// While one write runs, a second begins only for a full batch, or if the first takes this long.
/// Small batches would otherwise never grow together.
const SECOND_WRITER_AFTER: Duration = Duration::from_millis(100);
const LARGEST_BATCH: usize = 2000;
/// A subscription claims no more while this weight of its outcomes is unwritten.
pub(super) const MOST_UNSETTLED: usize = 5000;
/// A row that someone else has locked is tried again after this, and then ever more slowly.
const FIRST_RETURN: Duration = Duration::from_millis(5);
const LAST_RETURN: Duration = Duration::from_millis(500);

/// What to write for one claim.
#[derive(Debug)]
pub(crate) struct Verdict {
    hold: Hold,
    change: Change,
    /// What to write instead if the count of outages has moved on from this.
    excused: Option<(u64, Change)>,
    reached: Instant,
    /// How long it waited after its row was last found locked.
    waited: Duration,
}

impl Verdict {
    pub(super) fn new(hold: Hold, change: Change) -> Self {
        let verdict =
            Self { hold, change, excused: None, reached: Instant::now(), waited: Duration::ZERO };
        verdict.hold.claim.subscription.unsettled.fetch_add(verdict.weight(), Relaxed);
        verdict
    }

    /// Decided at the last moment, because the settle may be the first to notice the outage.
    pub(super) fn unless_outage(mut self, outages: u64, excused: Option<Change>) -> Self {
        self.excused = excused.map(|change| (outages, change));
        self
    }

    fn weight(&self) -> usize {
        self.hold.bytes / BYTES_PER_WEIGHT + if self.hold.ordered { ORDERED_WEIGHT } else { 1 }
    }

    /// Something else waits for this write: the next of its key, the next suspect or a quick retry.
    fn is_urgent(&self) -> bool {
        let soon =
            matches!(&self.change, Change::Rewrite(rewrite) if rewrite.delay < Some(2 * LINGER));
        // While more are about to run, their keys can pass on together.
        let last = || self.hold.claim.subscription.waiting.lock().is_empty();
        soon || self.hold.is_suspect() || (self.hold.ordered && last())
    }

    fn current(&self, outages: u64) -> Change {
        let mut change = match &self.excused {
            Some((before, excused)) if *before != outages => excused.clone(),
            _ => self.change.clone(),
        };
        // A delay runs from the failure, not from the write.
        if let Change::Rewrite(rewrite) = &mut change {
            rewrite.delay = rewrite.delay.map(|delay| delay.saturating_sub(self.reached.elapsed()));
        }
        change
    }
}

impl Drop for Verdict {
    fn drop(&mut self) {
        let subscription = &self.hold.claim.subscription;
        if subscription.unsettled.fetch_sub(self.weight(), Relaxed) >= MOST_UNSETTLED {
            subscription.room.notify_one();
        }
    }
}

#[derive(Debug)]
pub(super) struct Settler {
    queue: Mutex<Backlog>,
    wake: Notify,
    pulse: Pulse,
    lost_log: Throttle,
}

#[derive(Debug, Default)]
struct Backlog {
    verdicts: VecDeque<Verdict>,
    weight: usize,
    /// When to write at the latest.
    due: Option<Instant>,
    /// Rows that were locked, and when to come back to each.
    skipped: Vec<(Instant, Verdict)>,
    writing: usize,
    closed: bool,
}

impl Default for Settler {
    fn default() -> Self {
        Self {
            queue: Mutex::default(),
            wake: Notify::new(),
            pulse: Pulse::new("settle"),
            lost_log: Throttle::default(),
        }
    }
}

impl Settler {
    pub(super) fn submit(&self, verdict: Verdict) {
        let urgent = verdict.is_urgent();
        let mut backlog = self.queue.lock();
        if backlog.closed {
            return;
        }
        let before = backlog.weight;
        backlog.weight += verdict.weight();
        let filled = before < FULL_BATCH && FULL_BATCH <= backlog.weight;
        let due = verdict.reached + if urgent || filled { Duration::ZERO } else { LINGER };
        backlog.verdicts.push_back(verdict);
        if filled || backlog.due.is_none_or(|before| due < before) {
            backlog.due = Some(backlog.due.map_or(due, |before| before.min(due)));
            self.wake.notify_waiters();
        }
    }

    /// Gives up on whatever is unwritten. The stuck-message reset will find those rows.
    pub(super) fn close(&self) {
        let closed = Backlog { closed: true, ..Backlog::default() };
        let unwritten = std::mem::replace(&mut *self.queue.lock(), closed);
        drop(unwritten);
    }

    /// Two writers, because a settle costs the server more than the claim that feeds it.
    pub(super) async fn run(&self, store: &Store) {
        tokio::join!(self.write_batches(store), self.write_batches(store));
    }

    async fn write_batches(&self, store: &Store) {
        loop {
            let batch = self.next_batch().await;
            let settled = loop {
                if let Some(settled) = self.pulse.check(write(store, &batch).await).await {
                    break settled;
                }
            };
            self.queue.lock().writing -= 1;
            let unwritten =
                batch.into_iter().zip(&settled.written).filter(|(_, change)| change.is_none());
            for (verdict, _) in unwritten {
                self.follow_up(verdict, &settled);
            }
        }
    }

    async fn next_batch(&self) -> Vec<Verdict> {
        loop {
            let woken = self.wake.notified();
            let due = {
                let mut backlog = self.queue.lock();
                let now = Instant::now();
                let returns = backlog.skipped.iter().map(|(due, _)| *due);
                let second = backlog.writing > 0 && backlog.weight < FULL_BATCH;
                let wait = if second { SECOND_WRITER_AFTER } else { Duration::ZERO };
                let due = returns.chain(backlog.due).min().map(|due| due + wait);
                if due.is_some_and(|due| due <= now) {
                    return backlog.take(now);
                }
                due
            };
            tokio::select! {
                () = woken => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    fn follow_up(&self, mut verdict: Verdict, settled: &Settled) {
        let fence = verdict.hold.fence;
        if settled.locked.contains(&fence) {
            verdict.waited = (verdict.waited * 2).clamp(FIRST_RETURN, LAST_RETURN);
            self.queue.lock().skipped.push((Instant::now() + verdict.waited, verdict));
        } else if !matches!(verdict.change, Change::Rewrite(_))
            && let Some(repeats) = self.lost_log.admit()
        {
            let id = fence.row.id;
            tracing::warn!(
                id,
                repeats,
                "a claim ended before its settle: the message may run twice"
            );
        }
    }
}

pub(super) async fn write(store: &Store, batch: &[Verdict]) -> sqlx::Result<Settled> {
    let fences: Vec<Fence> = batch.iter().map(|verdict| verdict.hold.fence).collect();
    let settled = store.settle(&fences, |index| batch[index].current(store.outages())).await?;
    for (verdict, change) in batch.iter().zip(&settled.written) {
        if let Some(change) = change {
            verdict.hold.settled(change, &settled);
        }
    }
    Ok(settled)
}

impl Backlog {
    fn take(&mut self, now: Instant) -> Vec<Verdict> {
        let count = fitting(self.verdicts.iter().map(Verdict::weight), LARGEST_BATCH);
        let mut batch: Vec<Verdict> = self.verdicts.drain(..count).collect();
        self.weight -= batch.iter().map(Verdict::weight).sum::<usize>();
        self.writing += 1;
        self.due = (!self.verdicts.is_empty()).then_some(now);
        let returning = self.skipped.extract_if(.., |(due, _)| *due <= now);
        batch.extend(returning.take(LARGEST_BATCH).map(|(_, verdict)| verdict));
        batch
    }
}
