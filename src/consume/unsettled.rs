//! An outcome that waits to be written, and what follows from it once it is.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::claimed::Claim;
use super::rules::policy::Ending;
use super::rules::prefetch::MOST_UNSETTLED;
use super::subscription::Subscription;
use crate::failure::Kind;
use crate::history::{Event, Note};
use crate::records::Status;
use crate::send::RunPosition;
use crate::store::{OrderingKey, Outcome, RunPart, Settle, Settled, Transition};
use crate::{Failure, Priority};

/// A message weighs 1, and 1 more for each of these, since the binary log repeats its payload.
const BYTES_PER_WEIGHT: usize = 8 << 10;
/// Passing a key on is this much more work.
const ORDERED_WEIGHT: usize = 5;
/// A retry that is due sooner than this does not wait for a batch.
const SOON: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct Unsettled {
    pub(super) claim: Claim,
    pub(super) outcome: Outcome,
    /// A failure that may still turn out not to count, and the number of outages before its call.
    failure: Option<(Failure, u64)>,
    /// What `on_failure` is told if the outcome is a death, or a crash, once it is written.
    cause: Option<Failure>,
    /// The messages before it in its run, which are done with it, if it ends a run whose call has returned.
    earlier: Option<Vec<Claim>>,
    pub(super) ended: Instant,
    /// Writing it has failed by itself, so it is written alone.
    pub(super) faulty: bool,
    /// Its subscription's handlers are quick enough for claims ahead of a free handler.
    pub(super) claims_ahead: bool,
    /// Nothing but its handler delays the settle of its successor, so that one's claim may be brief.
    pub(super) settles_at_once: bool,
}

impl Unsettled {
    pub(super) fn new(claim: Claim, ending: Ending) -> Self {
        let mut it = Self {
            claim,
            outcome: Outcome::Done,
            failure: None,
            cause: None,
            earlier: None,
            ended: Instant::now(),
            faulty: false,
            claims_ahead: false,
            settles_at_once: false,
        };
        it.decide(ending);
        it.subscription().unsettled.fetch_add(it.weight(), Relaxed);
        it
    }

    /// `outages` is their number from before the call.
    pub(super) fn failed(claim: Claim, failure: Failure, outages: u64) -> Self {
        let in_callback = claim.batch.in_callback;
        report(
            &claim,
            &failure,
            if in_callback { "a dead-letter callback failed" } else { "the handler failed" },
        );
        let mut it = Self::new(claim, Ending::Failed(failure.clone()));
        it.cause = it.claim.delivery.is_some().then(|| failure.clone());
        it.failure = Some((failure, outages));
        it
    }

    /// The claim's instance has fallen silent.
    pub(super) fn crashed(claim: Claim) -> Self {
        let mut it = Self::new(claim, Ending::Crashed);
        if let Outcome::Other(rewrite) = &it.outcome {
            it.cause =
                rewrite.notes.last().map(|note| Failure::new(Kind::Crash, note.text.clone()));
        }
        it
    }

    /// Makes it the end of a run.
    pub(super) fn after(mut self, earlier: Vec<Claim>) -> Self {
        let before = self.weight();
        self.earlier = Some(earlier);
        self.subscription().unsettled.fetch_add(self.weight() - before, Relaxed);
        self
    }

    fn run_part(&self) -> Option<RunPart> {
        let Claim { position, ordered, batch, .. } = &self.claim;
        let crashed = self.cause.as_ref().is_some_and(|cause| cause.kind == Kind::Crash);
        // Nothing is known of a claim that is being taken back.
        let may_be_in_run = position.is_some() || (*ordered && batch.token.is_none());
        may_be_in_run
            .then(|| self.earlier.as_ref().map_or(RunPart::Front { crashed }, |_| RunPart::Through))
    }

    fn decide(&mut self, ending: Ending) {
        let Claim { counts, batch, .. } = &self.claim;
        self.outcome =
            batch.subscription.plan.read().policy.outcome(*counts, batch.in_callback, ending);
    }

    pub(super) fn subscription(&self) -> &Subscription {
        &self.claim.batch.subscription
    }

    /// For how much longer its handler has postponed its whole tenant, if it has.
    pub(super) fn hold(&self) -> Option<Duration> {
        match self.failure.as_ref().filter(|_| !self.claim.batch.in_callback)?.0.kind {
            Kind::Postpone { delay, whole_tenant: true } => {
                Some(delay.min(crate::limits::LONGEST).saturating_sub(self.ended.elapsed()))
            }
            _ => None,
        }
    }

    pub(super) fn is_undecodable(&self) -> bool {
        self.failure.as_ref().is_some_and(|(failure, _)| failure.kind == Kind::Undecodable)
    }

    /// An undecodable payload uses a retry only once all `peers`, the group's other live instances,
    /// have declined it.
    pub(super) fn weigh_decline(&mut self, peers: &[u64], declined_by: &[u64]) {
        let Some((failure, _)) = self.failure.take().filter(|_| !peers.is_empty()) else { return };
        let counted = self.outcome.clone();
        self.decide(Ending::Declined(failure));
        if peers.iter().all(|peer| declined_by.contains(peer))
            && let (Outcome::Other(declined), Outcome::Other(mut counted)) =
                (self.outcome.clone(), counted)
        {
            // The decline is noted all the same, or the peers would wait for this instance next time.
            counted.notes.splice(..0, declined.notes);
            self.outcome = Outcome::Other(counted);
        }
    }

    /// What to write now. A failure during an outage uses no retry, and that is decided only here, because
    /// an earlier try to settle may have been the first to notice the outage.
    pub(super) fn next_write(&mut self, outages: u64) -> Settle {
        let in_callback = self.claim.batch.in_callback;
        let excused = |(failure, before): &mut (Failure, u64)| {
            *before != outages && (in_callback || failure.is_excusable())
        };
        if let Some((failure, _)) = self.failure.take_if(excused) {
            self.decide(Ending::Excused(failure));
        }
        let mut outcome = self.outcome.clone();
        // A delay runs from the failure, not from the write.
        if let Outcome::Other(rewrite) = &mut outcome {
            rewrite.delay = rewrite.delay.map(|delay| delay.saturating_sub(self.ended.elapsed()));
        }
        let Claim { fence, ordered, owes, .. } = self.claim;
        let hold = self.hold().map(|delay| (self.claim.tenant.clone(), delay));
        Settle {
            fence,
            group: self.subscription().group.id,
            ordered,
            owes,
            outcome,
            hold,
            run: self.run_part(),
        }
    }

    pub(super) fn weight(&self) -> usize {
        let earlier = self.earlier.iter().flatten().map(|it| 1 + it.bytes / BYTES_PER_WEIGHT);
        let own = if self.claim.ordered { ORDERED_WEIGHT } else { 1 };
        self.claim.bytes / BYTES_PER_WEIGHT + own + earlier.sum::<usize>()
    }

    /// Something waits for this write: a quick retry, a tenant's hold, the next suspect, or, if this was the `last`
    /// message in hand, the next of its key or a scarce slot.
    pub(super) fn is_urgent(&self, last: bool) -> bool {
        let soon = matches!(&self.outcome, Outcome::Other(rewrite) if rewrite.delay < Some(SOON));
        let slots = || self.subscription().lanes.settings().limits.group.concurrency;
        let scarce_slot =
            || self.claim.counted || slots().is_some_and(|slots| slots as usize <= MOST_UNSETTLED);
        soon || self.hold().is_some()
            || self.claim.is_suspect()
            || (last && (self.claim.ordered || scarce_slot()))
    }

    /// Wakes the lane that the row has moved to, and counts the outcome.
    pub(super) fn written(&self, outcome: &Outcome, settled: &Settled) {
        let claim = &self.claim;
        let (Subscription { lanes, meter, .. }, now) = (self.subscription(), settled.now);
        self.earlier.iter().flatten().for_each(|claim| done(claim, false));
        let Outcome::Other(rewrite) = outcome else {
            let successor = settled.passed_on.get(&claim.fence.row);
            if let Some(Some(due)) = successor {
                lanes.ready[Priority::Normal].expect(*due, now);
            }
            return done(claim, successor.is_some());
        };
        claim.free_slot();
        // Only now, because several instances may race to recover a crash.
        if let Some(crash) = self.cause.as_ref().filter(|cause| cause.kind == Kind::Crash) {
            claim.report(crash);
        }
        let due = rewrite.delay.map_or(claim.execute_at, |delay| now.plus(delay));
        match rewrite.transition {
            Transition::Requeue => lanes.ready[claim.priority].expect(due, now),
            Transition::Suspect => lanes.suspect.expect(due, now),
            Transition::Isolate => lanes.isolated.expect(due, now),
            Transition::QueueCallback => lanes.callback.expect(due, now),
            Transition::End { key, callback, .. } => {
                if claim.owes || (key == OrderingKey::PassOn && claim.ordered) {
                    lanes.follow_up.nudge(Duration::ZERO);
                }
                if callback {
                    lanes.callback.nudge(Duration::ZERO);
                }
            }
            _ => {}
        }
        let (Some(Note { event, text }), id) = (rewrite.notes.last(), claim.fence.row.id) else {
            return;
        };
        match rewrite.transition {
            Transition::GiveUpCallback => {
                let subject = format!("the dead-letter callback of {}", self.subscription().group);
                let problem = format!(
                    "given up for {} messages, the last of them {id}",
                    meter.gave_up_callback(id, text)
                );
                self.subscription().instance.monitor.warn(&subject, &problem);
            }
            Transition::End { status: Status::Dead, .. } => {
                meter.died(id, text);
                self.cause.iter().for_each(|it| claim.report(&it.clone().with_kind(Kind::Dead)));
            }
            Transition::End { .. } => {}
            _ if *event == Event::Failed => meter.failed(),
            _ => {}
        }
    }
}

impl Drop for Unsettled {
    fn drop(&mut self) {
        if self.subscription().unsettled.fetch_sub(self.weight(), Relaxed) >= MOST_UNSETTLED {
            self.subscription().wake();
        }
    }
}

/// The message is marked done. `passed_on` says that the next message of its ordering key got that key.
pub(super) fn done(claim: &Claim, passed_on: bool) {
    let subscription = &claim.batch.subscription;
    subscription.meter.done();
    claim.free_slot();
    let held_key = claim.ordered && claim.position.as_ref().is_none_or(RunPosition::is_end);
    if claim.owes || (held_key && !passed_on) {
        subscription.lanes.follow_up.nudge(Duration::ZERO);
    }
}

/// Reports a failure to `on_failure`, and to the log.
pub(super) fn report(claim: &Claim, failure: &Failure, what: &str) {
    claim.report(failure);
    let Subscription { group, failure_log, .. } = &*claim.batch.subscription;
    let (topic, group, id, reason) =
        (&*group.topic, &*group.name, claim.fence.row.id, &failure.reason);
    let postponed = matches!(failure.kind, Kind::Postpone { .. });
    match (!postponed).then(|| failure_log.admit()).flatten() {
        Some(repeats) => tracing::warn!(topic, group, id, ?reason, repeats, "{what}"),
        None => tracing::debug!(topic, group, id, ?reason, "{what}"),
    }
}
