//! A subscription's handler and options, and what they make of each ending.

use std::fmt;
use std::time::Duration;

use super::handler::{Call, Callback};
use crate::failure::Kind;
use crate::history::{Event, Note};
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
    pub(super) callback_retry: Retry,
    pub(super) retention: Option<Duration>,
    pub(super) move_on: bool,
    pub(super) limits: Limits,
}

impl Plan {
    pub(super) fn after_failure(&self, counts: Counts, failure: Failure) -> Change {
        match failure.kind {
            Kind::Postpone { delay } => {
                let delay = delay.min(crate::limits::LONGEST);
                again(counts.retries, delay, notes(Event::Postponed, failure.reason))
            }
            Kind::Retry | Kind::Undecodable if counts.retries < self.max_retries => {
                let retries = counts.retries + 1;
                again(retries, self.retry.delay(retries), notes(Event::Failed, failure.reason))
            }
            _ => self.dead(counts, failure.reason),
        }
    }

    /// Returns the change, and what it is instead if the instance lost the database during the run.
    pub(super) fn after_callback_failure(&self, counts: Counts, reason: &str) -> (Change, Change) {
        let notes =
            notes(Event::CallbackFailed, format!("its dead-letter callback failed: {reason}"));
        let callbacks_left = counts.callbacks_left.saturating_sub(1);
        let failures = self.callback_attempts.saturating_sub(callbacks_left);
        let delay = Some(self.callback_retry.delay(failures.into()));
        let change = match callbacks_left {
            0 => callback_given_up(counts, notes.clone()),
            _ => rewrite(Next::Dead, Counts { callbacks_left, ..counts }, delay, notes.clone()),
        };
        (change, rewrite(Next::Dead, counts, delay, notes))
    }

    /// Crashes count apart from failures, because most messages in a crash are bystanders.
    pub(super) fn after_crash(&self, counts: Counts, in_callback: bool) -> Change {
        let crashes = counts.crashes.saturating_add(1);
        let counts = Counts { crashes, ..counts };
        let reason = format!(
            "its instance crashed or lost its heartbeat (crash {crashes} of {CRASHES_TO_DEAD})"
        );
        let callback =
            || notes(Event::CallbackFailed, format!("in its dead-letter callback, {reason}"));
        match (in_callback, crashes >= CRASHES_TO_DEAD) {
            (true, false) => rewrite(Next::Dead, counts, None, callback()),
            (true, true) => callback_given_up(counts, callback()),
            (false, false) => rewrite(pending(counts), counts, None, notes(Event::Failed, reason)),
            (false, true) => self.dead(counts, reason),
        }
    }

    fn dead(&self, counts: Counts, reason: String) -> Change {
        let counts = Counts {
            retries: counts.retries,
            crashes: 0,
            callbacks_left: self.callback.as_ref().map_or(0, |_| self.callback_attempts),
        };
        let next = if self.move_on { Next::DeadMovingOn } else { Next::Dead };
        rewrite(next, counts, None, notes(Event::Failed, reason))
    }
}

/// What a failure becomes if the instance lost the database during the run.
pub(super) fn after_outage(counts: Counts, failure: &Failure) -> Option<Change> {
    let reason = format!("{} (not counted: the database was lost meanwhile)", failure.reason);
    (failure.kind == Kind::Retry)
        .then(|| again(counts.retries, AFTER_OUTAGE, notes(Event::Failed, reason)))
}

/// Leaves a message that this instance cannot decode to the others of its group.
pub(super) fn declined(counts: Counts, reason: &str) -> Change {
    let reason = format!("{reason} (not counted: left for another instance)");
    again(counts.retries, Duration::ZERO, notes(Event::Declined, reason))
}

pub(super) fn expired(counts: Counts) -> Change {
    rewrite(Next::Closed, counts, None, notes(Event::Failed, EXPIRED.into()))
}

/// Gives a claim back as it was.
pub(super) fn release(counts: Counts, in_callback: bool) -> Change {
    rewrite(if in_callback { Next::Dead } else { pending(counts) }, counts, None, Vec::new())
}

/// It goes behind what is due, or one long message would take the first turn after every restart.
pub(super) fn interrupted(counts: Counts, in_callback: bool, reason: &str) -> Change {
    let now = Some(Duration::ZERO);
    match in_callback {
        true => rewrite(Next::Dead, counts, now, Vec::new()),
        false => rewrite(pending(counts), counts, now, notes(Event::Interrupted, reason.into())),
    }
}

pub(super) fn callback_done(counts: Counts) -> Change {
    rewrite(Next::Dead, Counts { callbacks_left: 0, ..counts }, None, Vec::new())
}

fn callback_given_up(counts: Counts, notes: Vec<Note>) -> Change {
    rewrite(Next::CallbackGivenUp, Counts { callbacks_left: 0, ..counts }, None, notes)
}

fn pending(counts: Counts) -> Next {
    if counts.crashes >= CRASHES_TO_SUSPECT { Next::Suspect } else { Next::Pending }
}

/// A run that returned shows that the message does not kill its process, so its crashes are dropped.
fn again(retries: u32, delay: Duration, notes: Vec<Note>) -> Change {
    rewrite(Next::Pending, Counts { retries, ..Counts::default() }, Some(delay), notes)
}

fn rewrite(next: Next, counts: Counts, delay: Option<Duration>, notes: Vec<Note>) -> Change {
    Change::Rewrite(Rewrite { next, counts, delay, notes })
}

fn notes(event: Event, text: String) -> Vec<Note> {
    vec![Note { event, text }]
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}
