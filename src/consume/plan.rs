//! A subscription's handler and options, and what they make of each ending.

use std::fmt;
use std::time::Duration;

use super::handler::{Call, Callback};
use crate::failure::Kind;
use crate::store::{Change, Counts, EXPIRED, Limits, Next, Rewrite};
use crate::{Failure, Retry};

/// After this many crashes a message runs apart from the other suspects.
pub(super) const CRASHES_TO_SUSPECT: u8 = 2;
const CRASHES_TO_DEAD: u8 = 5;
/// The wait after a failure that an outage explains.
const AFTER_OUTAGE: Duration = Duration::from_secs(1);

/// Everything that `.replace()` replaces.
pub(super) struct Plan {
    pub(super) call: Call,
    pub(super) callback: Option<Callback>,
    pub(super) concurrency: usize,
    pub(super) batch_size: usize,
    pub(super) batch_wait: Duration,
    pub(super) timeout: Duration,
    pub(super) retry: Retry,
    pub(super) max_retries: u32,
    pub(super) callback_attempts: u8,
    pub(super) move_on: bool,
    pub(super) limits: Limits,
}

impl Plan {
    pub(super) fn after_failure(&self, counts: Counts, failure: Failure) -> Change {
        let reason = Some(failure.reason);
        match failure.kind {
            Kind::Postpone { delay, recorded } => again(
                counts.retries,
                delay.min(crate::limits::LONGEST),
                reason.filter(|_| recorded),
            ),
            Kind::Retry if counts.retries < self.max_retries => {
                let retries = counts.retries + 1;
                again(retries, self.retry.delay(retries), reason)
            }
            Kind::Retry | Kind::Permanent => self.dead(counts, reason),
        }
    }

    /// Crashes count apart from failures, because most messages in a crash are bystanders.
    pub(super) fn after_crash(&self, counts: Counts, in_callback: bool) -> Change {
        let crashes = counts.crashes.saturating_add(1);
        let counts = Counts { crashes, ..counts };
        let reason = format!(
            "its instance crashed or lost its heartbeat (crash {crashes} of {CRASHES_TO_DEAD})"
        );
        match (in_callback, crashes >= CRASHES_TO_DEAD) {
            (true, false) => callback_again(counts, None),
            (true, true) => callback_over(counts),
            (false, false) => pending(counts, Some(reason)),
            (false, true) => self.dead(counts, Some(reason)),
        }
    }

    fn dead(&self, counts: Counts, failure: Option<String>) -> Change {
        Change::Rewrite(Rewrite {
            next: if self.move_on { Next::DeadMovingOn } else { Next::Dead },
            counts: Counts {
                retries: counts.retries,
                crashes: 0,
                callbacks_left: self.callback.as_ref().map_or(0, |_| self.callback_attempts),
            },
            delay: None,
            failure,
        })
    }
}

/// What a failure becomes if the instance lost the database during the run.
pub(super) fn after_outage(counts: Counts, failure: &Failure) -> Option<Change> {
    let reason = Some(format!("{} (not counted: the database was lost meanwhile)", failure.reason));
    (failure.kind == Kind::Retry).then(|| again(counts.retries, AFTER_OUTAGE, reason))
}

pub(super) fn expired(counts: Counts) -> Change {
    Change::Rewrite(Rewrite {
        next: Next::Closed,
        counts,
        delay: None,
        failure: Some(EXPIRED.into()),
    })
}

/// Gives a claim back as it was.
pub(super) fn release(counts: Counts, in_callback: bool) -> Change {
    if in_callback { callback_again(counts, None) } else { pending(counts, None) }
}

pub(super) fn callback_again(counts: Counts, delay: Option<Duration>) -> Change {
    Change::Rewrite(Rewrite { next: Next::Dead, counts, delay, failure: None })
}

pub(super) fn callback_over(counts: Counts) -> Change {
    callback_again(Counts { callbacks_left: 0, ..counts }, None)
}

fn pending(counts: Counts, failure: Option<String>) -> Change {
    let suspect = counts.crashes >= CRASHES_TO_SUSPECT;
    Change::Rewrite(Rewrite {
        next: if suspect { Next::Suspect } else { Next::Pending },
        counts,
        delay: None,
        failure,
    })
}

/// A run that returned shows that the message does not kill its process, so its crashes are dropped.
fn again(retries: u32, delay: Duration, failure: Option<String>) -> Change {
    Change::Rewrite(Rewrite {
        next: Next::Pending,
        counts: Counts { retries, ..Counts::default() },
        delay: Some(delay),
        failure,
    })
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}
