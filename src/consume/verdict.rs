//! An outcome that waits to be written.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::Hold;
use crate::store::Change;

/// A message weighs 1, and 1 more for each of these, since the binary log repeats its payload.
const BYTES_PER_WEIGHT: usize = 8 << 10;
/// Passing a key on is this much more work.
const ORDERED_WEIGHT: usize = 5;
/// A subscription claims no more while this weight of its outcomes is unwritten.
pub(super) const MOST_UNSETTLED: usize = 5000;
const SOON: Duration = Duration::from_millis(20);

/// What to write for one claim.
#[derive(Debug)]
pub(crate) struct Verdict {
    pub(super) hold: Hold,
    pub(super) change: Change,
    /// What to write instead if the count of outages has moved on from this.
    excused: Option<(u64, Change)>,
    /// What to write instead if an instance of the group has yet to try to decode the message.
    pub(super) declined: Option<Change>,
    pub(super) reached: Instant,
}

impl Verdict {
    pub(super) fn new(hold: Hold, change: Change) -> Self {
        let verdict = Self { hold, change, excused: None, declined: None, reached: Instant::now() };
        verdict.hold.claim.subscription.unsettled.fetch_add(verdict.weight(), Relaxed);
        verdict
    }

    /// Decided at the last moment, because the settle may be the first to notice the outage.
    pub(super) fn unless_outage(mut self, outages: u64, excused: Option<Change>) -> Self {
        self.excused = excused.map(|change| (outages, change));
        self
    }

    pub(super) fn unless_untried(mut self, declined: Option<Change>) -> Self {
        self.declined = declined;
        self
    }

    /// Decides a decline. `peers` are the other live instances of the group.
    pub(super) fn weigh_decline(&mut self, peers: &[u64], declined_by: &[u64]) {
        let Some(Change::Rewrite(declined)) = self.declined.take() else { return };
        match &mut self.change {
            _ if peers.iter().any(|peer| !declined_by.contains(peer)) => {
                self.change = Change::Rewrite(declined)
            }
            // Noted all the same, or the peers would wait for this instance at the next retry.
            Change::Rewrite(failure) if !peers.is_empty() => {
                failure.notes.splice(..0, declined.notes);
            }
            _ => {}
        }
    }

    pub(super) fn weight(&self) -> usize {
        self.hold.bytes / BYTES_PER_WEIGHT + if self.hold.ordered { ORDERED_WEIGHT } else { 1 }
    }

    /// Something else waits for this write: the next of its key, a slot, the next suspect or a quick retry.
    pub(super) fn is_urgent(&self) -> bool {
        let soon = matches!(&self.change, Change::Rewrite(rewrite) if rewrite.delay < Some(SOON));
        let slots = || self.hold.claim.subscription.plan().limits.concurrency;
        let scarce_slot = || slots().is_some_and(|slots| slots as usize <= MOST_UNSETTLED);
        // While more are about to run, their keys can pass on together.
        let last = || self.hold.claim.subscription.waiting.lock().is_empty();
        soon || self.hold.is_suspect() || ((self.hold.ordered || scarce_slot()) && last())
    }

    pub(super) fn current(&self, outages: u64) -> Change {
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
