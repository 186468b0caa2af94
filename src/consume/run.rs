//! Running handlers.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::Instrument;

use super::cancel::unless_cancelled;
use super::handler::{Outcome, guarded};
use super::plan::{self, Plan};
use super::subscription::Subscription;
use super::waiting::Delivery;
use super::{Hold, Verdict, unpack};
use crate::send::{Ending, Settlement};
use crate::store::{Change, Settles};
use crate::{Failure, telemetry};

pub(crate) const UNFINISHED: &str = "the handler returned Ok, but the transaction from `message.begin()` \
    was neither committed nor rolled back, so its writes were lost";

impl Subscription {
    /// Starts a worker for each call that can begin now.
    pub(super) fn start_calls(self: &Arc<Self>) {
        while let Some((plan, batch)) = self.next_call() {
            self.tasks.spawn(work(self.clone(), plan, batch));
        }
    }

    fn next_call(&self) -> Option<(Arc<Plan>, Vec<Delivery>)> {
        if self.stopped.is_cancelled() {
            return None;
        }
        let plan = self.plan();
        let batch = self.waiting.lock().start(&plan, Instant::now())?;
        Some((plan, batch))
    }
}

/// One task makes call after call, which costs far less than a task for each.
async fn work(subscription: Arc<Subscription>, mut plan: Arc<Plan>, mut batch: Vec<Delivery>) {
    loop {
        let (began, count) = (Instant::now(), batch.len());
        call(&subscription, &plan, batch, began).await;
        let took = began.elapsed();
        subscription.meter.handled(took);
        subscription.waiting.lock().finish(took, count);
        let next = subscription.next_call();
        if next.is_none() || subscription.waiting.lock().room(&plan) != (0, 0) {
            subscription.room.notify_one();
        }
        let Some(next) = next else { return };
        (plan, batch) = next;
        // A handler that never waits must not keep the heartbeat from running.
        tokio::task::consume_budget().await;
    }
}

async fn call(subscription: &Subscription, plan: &Plan, mut batch: Vec<Delivery>, began: Instant) {
    let instance = &subscription.instance;
    for Delivery { hold, .. } in
        batch.extract_if(.., |delivery| delivery.deadline.is_some_and(|at| at <= began))
    {
        let change = plan::expired(hold.counts);
        instance.settler.submit(Verdict::new(hold, change));
    }
    let span = span(subscription, &batch);
    let mut holds = Vec::with_capacity(batch.len());
    let mut messages = Vec::with_capacity(batch.len());
    let alone = batch.len() == 1;
    for Delivery { hold, row, since, lag, .. } in batch {
        subscription.meter.started(lag + began.saturating_duration_since(since));
        let settles = Settles {
            fence: hold.fence,
            brief: row.untouched,
            spares: subscription.spares.clone(),
        };
        let settlement = Settlement::new(Some(settles), instance.outbox.clone());
        let message = unpack::message(subscription, row, settlement.clone());
        if let Ok(message) = &message {
            telemetry::link(&span, &message.headers, alone);
        }
        messages.push(message);
        holds.push((hold, settlement));
    }

    let outages = instance.store.outages();
    let handler = guarded(plan.timeout, || (plan.call)(messages)).instrument(span.clone());
    let claims: Vec<&Hold> = holds.iter().map(|(hold, _)| hold).collect();
    let result = unless_cancelled(subscription, &claims, handler).await;

    let mut outcomes = result.map(|result| result.map(Vec::into_iter));
    for (hold, settlement) in holds {
        let outcome = match &mut outcomes {
            Some(Ok(each)) => each.next(),
            Some(Err(failure)) => Some(Err(failure.clone())),
            None => None,
        };
        match (settlement.ending(), outcome) {
            (Ending::Committed, outcome) => {
                if let Some(Err(failure)) = outcome {
                    span.in_scope(|| {
                        log(
                            subscription,
                            &hold,
                            &failure,
                            "the handler failed after its commit, so the message stays done",
                        )
                    });
                }
                subscription.meter.done();
                subscription.freed.notify_one();
                hold.pass_key();
            }
            (_, None) => instance.settler.submit(hold.release()),
            (ending, Some(outcome)) => {
                let verdict =
                    span.in_scope(|| judge(subscription, plan, hold, ending, outcome, outages));
                instance.settler.submit(verdict);
            }
        }
    }
}

fn judge(
    subscription: &Subscription,
    plan: &Plan,
    hold: Hold,
    ending: Ending,
    outcome: Outcome,
    outages: u64,
) -> Verdict {
    let failure = match (outcome, ending) {
        (Ok(()), Ending::Unfinished) => Failure::from(UNFINISHED),
        (Ok(()), _) if hold.ordered => return Verdict::new(hold, Change::DoneInOrder),
        (Ok(()), _) => return Verdict::new(hold, Change::Done),
        (Err(failure), _) => failure,
    };
    log(subscription, &hold, &failure, "the handler failed");
    let excused = plan::after_outage(hold.counts, &failure);
    let change = plan.after_failure(hold.counts, failure);
    Verdict::new(hold, change).unless_outage(outages, excused)
}

pub(super) fn log(subscription: &Subscription, hold: &Hold, failure: &Failure, what: &str) {
    let (topic, group, id) = (&*subscription.feed.topic, &*subscription.name, hold.fence.row.id);
    let reason = &failure.reason;
    let postponed = matches!(failure.kind, crate::failure::Kind::Postpone { .. });
    match (!postponed).then(|| subscription.failure_log.admit()).flatten() {
        Some(repeats) => tracing::warn!(topic, group, id, ?reason, repeats, "{what}"),
        None => tracing::debug!(topic, group, id, ?reason, "{what}"),
    }
}

fn span(subscription: &Subscription, batch: &[Delivery]) -> tracing::Span {
    let (topic, group) = (&*subscription.feed.topic, &*subscription.name);
    match batch {
        [Delivery { row, .. }] => {
            let (id, retry_count) = (row.id.id, row.counts.retries);
            tracing::info_span!(parent: None, "message", topic, group, id, retry_count)
        }
        _ => tracing::info_span!(parent: None, "batch", topic, group, messages = batch.len()),
    }
}
