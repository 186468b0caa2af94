//! A claim on one message, from the moment it is won until it is settled.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::calls::Interruption;
use super::instance::Ticket;
use super::plan::Plan;
use super::subscription::Subscription;
use super::{Verdict, plan};
use crate::failure::Kind;
use crate::history::{Event, Note};
use crate::store::{Change, Counts, Fence, Next, Row, Settled, Stray};
use crate::time::Micros;
use crate::{Failure, Priority};

#[derive(Debug)]
pub(crate) struct Hold {
    pub(super) fence: Fence,
    pub(super) counts: Counts,
    pub(super) bytes: usize,
    pub(super) ordered: bool,
    execute_at: Micros,
    priority: Priority,
    pub(super) claim: Arc<Claim>,
}

/// What the messages of one claim share.
#[derive(Debug)]
pub(super) struct Claim {
    pub(super) subscription: Arc<Subscription>,
    /// The claim is for dead-letter callbacks.
    in_callback: bool,
    suspect: Option<OwnedSemaphorePermit>,
    /// `None` for a stray that is being taken back.
    pub(super) ticket: Option<Ticket>,
    _task: TaskTrackerToken,
}

impl Claim {
    pub(super) fn new(
        subscription: &Arc<Subscription>,
        ticket: Option<Ticket>,
        in_callback: bool,
        suspect: Option<OwnedSemaphorePermit>,
    ) -> Arc<Self> {
        Arc::new(Self {
            subscription: subscription.clone(),
            in_callback,
            suspect,
            ticket,
            _task: subscription.tasks.token(),
        })
    }

    pub(super) fn hold(self: &Arc<Self>, row: &Row) -> Hold {
        let token = self.ticket.as_ref().map_or(0, |ticket| ticket.token);
        Hold {
            fence: Fence { row: row.id, token },
            counts: row.counts,
            bytes: row.content.bytes(),
            ordered: row.content.ordering_key.is_some(),
            execute_at: row.execute_at,
            priority: row.terms.priority,
            claim: self.clone(),
        }
    }
}

impl Hold {
    /// Takes over a claim that nobody works on. `crashed` says that its owner is gone.
    pub(crate) fn recover(
        subscription: &Arc<Subscription>,
        stray: &Stray,
        crashed: bool,
    ) -> Verdict {
        let hold = Self {
            fence: stray.fence,
            counts: stray.counts,
            bytes: stray.bytes,
            ordered: stray.ordered,
            execute_at: stray.execute_at,
            // The scan finds it if it has another.
            priority: Priority::Normal,
            claim: Claim::new(subscription, None, stray.dead, None),
        };
        match crashed {
            true => Verdict::new(hold, subscription.plan().after_crash(stray.counts, stray.dead)),
            false => hold.release(),
        }
    }

    /// Gives the message back unchanged.
    pub(super) fn release(self) -> Verdict {
        let change = plan::release(self.counts, self.claim.in_callback);
        Verdict::new(self, change)
    }

    /// Gives the message back after its call was cancelled.
    pub(super) fn interrupt(self, interruption: Interruption) -> Verdict {
        let change = plan::interrupted(self.counts, self.claim.in_callback, interruption.reason());
        Verdict::new(self, change)
    }

    /// What a failure leads to. `outages` is their count from before the call.
    pub(super) fn judge(self, plan: &Plan, failure: Failure, outages: u64) -> Verdict {
        if self.claim.in_callback {
            self.log(&failure, "a dead-letter callback failed");
            let (change, excused) = plan.after_callback_failure(self.counts, &failure.reason);
            return Verdict::new(self, change).unless_outage(outages, Some(excused));
        }
        self.log(&failure, "the handler failed");
        let excused = plan::after_outage(self.counts, &failure);
        let declined = (failure.kind == Kind::Undecodable)
            .then(|| plan::declined(self.counts, &failure.reason));
        let change = plan.after_failure(self.counts, failure);
        Verdict::new(self, change).unless_outage(outages, excused).unless_untried(declined)
    }

    /// Settles it as failed, from outside its call.
    pub(super) fn fail(self, failure: Failure) {
        let subscription = self.claim.subscription.clone();
        let instance = &subscription.instance;
        instance.settler.submit(self.judge(
            &subscription.plan(),
            failure,
            instance.store.outages(),
        ));
    }

    pub(super) fn log(&self, failure: &Failure, what: &str) {
        let Subscription { group, failure_log, .. } = &*self.claim.subscription;
        let (topic, group, id) = (&*group.topic, &*group.name, self.fence.row.id);
        let reason = &failure.reason;
        let postponed = matches!(failure.kind, Kind::Postpone { .. });
        match (!postponed).then(|| failure_log.admit()).flatten() {
            Some(repeats) => tracing::warn!(topic, group, id, ?reason, repeats, "{what}"),
            None => tracing::debug!(topic, group, id, ?reason, "{what}"),
        }
    }

    pub(super) fn is_safe(&self) -> bool {
        self.claim.ticket.as_ref().is_some_and(|ticket| ticket.is_safe())
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.claim.suspect.is_some()
    }

    /// Wakes the lane that `change` has moved the row to.
    pub(super) fn settled(&self, change: &Change, settled: &Settled) {
        let (subscription, now) = (&self.claim.subscription, settled.now);
        subscription.freed.notify_one();
        let Change::Rewrite(rewrite) = change else {
            subscription.meter.done();
            return match settled.passed_on.get(&self.fence.row) {
                Some(next) => subscription.ready[Priority::Normal].expect(*next, now),
                None => self.pass_key(),
            };
        };
        let due = rewrite.delay.map_or(self.execute_at, |delay| now.plus(delay));
        match rewrite.next {
            Next::Pending => subscription.ready[self.priority].expect(due, now),
            Next::Suspect => subscription.suspects.expect(due, now),
            Next::Closed => return self.pass_key(),
            Next::DeadMovingOn if self.ordered => self.pass_key(),
            _ if rewrite.counts.callbacks_left > 0 => subscription.callbacks.expect(due, now),
            _ => {}
        }
        let Some(Note { event, text }) = rewrite.notes.last() else { return };
        let (meter, id) = (&subscription.meter, self.fence.row.id);
        if *event == Event::Failed {
            meter.failed();
        }
        match (rewrite.next, event) {
            (Next::Dead | Next::DeadMovingOn, Event::Failed) => meter.died(id, text),
            (Next::CallbackGivenUp, _) => {
                let count = meter.gave_up_callback(id, text);
                let subject = format!("the dead-letter callback of {}", subscription.group);
                let problem = format!("given up for {count} messages, the last of them {id}");
                subscription.instance.monitor.warn(&subject, &problem);
            }
            _ => {}
        }
    }

    /// The message has finished, so its ordering key can pass on.
    pub(super) fn pass_key(&self) {
        if self.ordered {
            self.claim.subscription.feed.handover.nudge();
        }
    }
}
