//! What becomes of a claimed message, given how its turn ended.

use std::time::Duration;

use crate::failure::Kind;
use crate::history::{Event, Note};
use crate::records::Status;
use crate::store::{Counts, EXPIRED_REASON, OrderingKey, Outcome, Rewrite, Transition};
use crate::{Failure, Retry};

/// Crashes count apart from failures, because most messages in a crash are bystanders.
pub(crate) const CRASHES_TO_SUSPECT: u8 = 2;
/// From here on the message runs alone, so only its own crashes can take it further.
pub(crate) const CRASHES_TO_ISOLATE: u8 = 3;
const CRASHES_TO_DEAD: u8 = 5;
/// The wait after a failure that an outage explains.
const AFTER_OUTAGE: Duration = Duration::from_secs(1);

/// How a claim ended.
#[derive(Clone, Debug)]
pub(crate) enum Ending {
    Succeeded,
    Failed(Failure),
    /// It failed, and the instance lost the database meanwhile.
    Excused(Failure),
    /// This instance cannot decode it, and another has yet to try.
    Declined(Failure),
    /// It was cancelled for this reason, by no fault of its own.
    Interrupted(&'static str),
    /// Its instance fell silent.
    Crashed,
    Expired,
    /// It did not start.
    Released,
}

#[derive(Debug)]
pub(crate) struct Policy {
    pub(crate) retry: Retry,
    pub(crate) max_retries: u32,
    pub(crate) has_callback: bool,
    pub(crate) callback_retry: Retry,
    pub(crate) callback_attempts: u8,
    /// A dead letter gives up its ordering key.
    pub(crate) move_on: bool,
}

impl Policy {
    pub(crate) fn outcome(&self, counts: Counts, in_callback: bool, ending: Ending) -> Outcome {
        match ending {
            Ending::Released => release(counts, in_callback),
            ending if in_callback => self.after_callback(counts, ending),
            Ending::Succeeded => Outcome::Done,
            Ending::Failed(Failure { kind: Kind::Postpone { delay, .. }, reason, .. }) => {
                again(counts.retries, delay.min(crate::limits::LONGEST), Event::Postponed, reason)
            }
            Ending::Failed(Failure { kind, reason, .. }) => {
                match counts.retries.saturating_add(1) {
                    _ if kind == Kind::Permanent || self.is_last_attempt(counts) => {
                        self.dead(counts, reason)
                    }
                    retries => again(retries, self.retry.delay(retries), Event::Failed, reason),
                }
            }
            Ending::Excused(Failure { reason, .. }) => {
                let reason = format!("{reason} (not counted: the database was lost meanwhile)");
                again(counts.retries, AFTER_OUTAGE, Event::Failed, reason)
            }
            Ending::Declined(Failure { reason, .. }) => {
                let reason = format!("{reason} (not counted: left for another instance)");
                again(counts.retries, Duration::ZERO, Event::Declined, reason)
            }
            // It goes behind what is due, or one long message would take the first turn after every restart.
            Ending::Interrupted(reason) => rewrite(
                pending(counts),
                counts,
                Some(Duration::ZERO),
                Some((Event::Interrupted, reason.into())),
            ),
            Ending::Crashed => match crashed(counts) {
                (counts, reason) if counts.crashes >= CRASHES_TO_DEAD => self.dead(counts, reason),
                (counts, reason) => {
                    rewrite(pending(counts), counts, None, Some((Event::Failed, reason)))
                }
            },
            Ending::Expired => rewrite(
                Transition::CLOSE,
                counts,
                None,
                Some((Event::Failed, EXPIRED_REASON.into())),
            ),
        }
    }

    pub(crate) fn is_last_attempt(&self, counts: Counts) -> bool {
        counts.retries >= self.max_retries
    }

    fn after_callback(&self, before: Counts, ending: Ending) -> Outcome {
        let failed = |it: Failure| format!("its dead-letter callback failed: {}", it.reason);
        let used = self.callback_attempts.saturating_sub(before.callbacks_left).saturating_add(1);
        let retry = || Some(self.callback_retry.delay(used.into()));
        let (counts, delay, reason) = match ending {
            Ending::Succeeded => {
                let rest = Transition::end(Status::Dead, OrderingKey::Keep);
                return rewrite(rest, Counts { callbacks_left: 0, ..before }, None, None);
            }
            Ending::Failed(failure) => (
                Counts { callbacks_left: before.callbacks_left.saturating_sub(1), ..before },
                retry(),
                failed(failure),
            ),
            Ending::Excused(failure) => (before, retry(), failed(failure)),
            Ending::Crashed => {
                let (counts, reason) = crashed(before);
                let callbacks_left =
                    if counts.crashes >= CRASHES_TO_DEAD { 0 } else { counts.callbacks_left };
                (
                    Counts { callbacks_left, ..counts },
                    None,
                    format!("in its dead-letter callback, {reason}"),
                )
            }
            _ => return rewrite(Transition::QueueCallback, before, Some(Duration::ZERO), None),
        };
        let note = Some((Event::CallbackFailed, reason));
        match counts.callbacks_left {
            0 => rewrite(Transition::GiveUpCallback, counts, None, note),
            _ => rewrite(Transition::QueueCallback, counts, delay, note),
        }
    }

    fn dead(&self, counts: Counts, reason: String) -> Outcome {
        let key = if self.move_on { OrderingKey::PassOn } else { OrderingKey::Keep };
        let end = Transition::End { status: Status::Dead, key, callback: self.has_callback };
        let callbacks_left = if self.has_callback { self.callback_attempts } else { 0 };
        rewrite(
            end,
            Counts { crashes: 0, callbacks_left, ..counts },
            None,
            Some((Event::Failed, reason)),
        )
    }
}

/// Gives a claim back as it was.
pub(crate) fn release(counts: Counts, in_callback: bool) -> Outcome {
    rewrite(
        if in_callback { Transition::QueueCallback } else { pending(counts) },
        counts,
        None,
        None,
    )
}

fn crashed(counts: Counts) -> (Counts, String) {
    let crashes = counts.crashes.saturating_add(1);
    let reason = format!(
        "its instance crashed or lost its heartbeat (crash {crashes} of {CRASHES_TO_DEAD})"
    );
    (Counts { crashes, ..counts }, reason)
}

fn pending(counts: Counts) -> Transition {
    match counts.crashes {
        CRASHES_TO_ISOLATE.. => Transition::Isolate,
        CRASHES_TO_SUSPECT.. => Transition::Suspect,
        _ => Transition::Requeue,
    }
}

/// A run that returned shows that the message does not kill its process, so its crashes are dropped.
fn again(retries: u32, delay: Duration, event: Event, reason: String) -> Outcome {
    rewrite(
        Transition::Requeue,
        Counts { retries, ..Counts::default() },
        Some(delay),
        Some((event, reason)),
    )
}

fn rewrite(
    transition: Transition,
    counts: Counts,
    delay: Option<Duration>,
    note: Option<(Event, String)>,
) -> Outcome {
    let notes = note.into_iter().map(|(event, text)| Note { event, text }).collect();
    Outcome::Other(Rewrite { transition, counts, delay, notes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fixed;

    /// The transitions that the same ending leads to, time after time.
    fn repeat(times: usize, in_callback: bool, ending: &Ending) -> (Vec<Transition>, Counts) {
        let retry: Retry = Fixed::new(Duration::ZERO).into();
        let policy = Policy {
            retry: retry.clone(),
            max_retries: 2,
            has_callback: true,
            callback_retry: retry,
            callback_attempts: 2,
            move_on: false,
        };
        let mut counts =
            Counts { callbacks_left: if in_callback { 2 } else { 0 }, ..Counts::default() };
        let step = |_| match policy.outcome(counts, in_callback, ending.clone()) {
            Outcome::Other(rewrite) => (counts = rewrite.counts, rewrite.transition).1,
            Outcome::Done => Transition::DONE,
        };
        ((0..times).map(step).collect(), counts)
    }

    #[test]
    fn failures_and_crashes_each_lead_to_death_by_their_own_count() {
        use Transition::*;
        let (dead, failed) = (
            End { status: Status::Dead, key: OrderingKey::Keep, callback: true },
            Ending::Failed("no".into()),
        );
        assert_eq!(repeat(3, false, &failed).0, [Requeue, Requeue, dead]);
        assert_eq!(
            repeat(5, false, &Ending::Crashed).0,
            [Requeue, Suspect, Isolate, Isolate, dead]
        );
        assert_eq!(repeat(2, true, &failed).0, [QueueCallback, GiveUpCallback]);
        assert_eq!(repeat(5, true, &Ending::Crashed).0[3..], [QueueCallback, GiveUpCallback]);
    }

    #[test]
    fn what_is_not_the_messages_fault_uses_nothing_up() {
        let postponed = Ending::Failed(Failure::postpone(Duration::MAX));
        let (excused, declined) = (Ending::Excused("no".into()), Ending::Declined("no".into()));
        for ending in [postponed, excused, declined, Ending::Interrupted("stop"), Ending::Released]
        {
            assert_eq!(
                repeat(9, false, &ending),
                (vec![Transition::Requeue; 9], Counts::default())
            );
        }
    }
}
