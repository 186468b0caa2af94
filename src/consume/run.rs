//! Running handlers.

use std::future::poll_fn;
use std::sync::Arc;

use tokio::time::Instant;
use tracing::Instrument;

use super::calls::{Interruption, supervise};
use super::handler::guarded;
use super::pacing::Permit;
use super::plan::{self, Plan};
use super::subscription::Subscription;
use super::waiting::Delivery;
use super::{Verdict, unpack};
use crate::send::{Ending, Settlement};
use crate::store::{Change, Settles};
use crate::telemetry;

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
        // A handler that never waits must not keep the claim loop from running.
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
    let mut settlements = Vec::with_capacity(batch.len());
    let (alone, mut permits) = (batch.len() == 1, Vec::new());
    for Delivery { hold, row, since, lag, permit, .. } in batch {
        permits.extend(permit);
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
        holds.push(hold);
        settlements.push(settlement);
    }

    let outages = instance.store.outages();
    let handler = guarded(plan.timeout, || {
        let mut call = (plan.call)(messages);
        // For a rate limit, a message has started once its handler has been polled.
        poll_fn(move |context| {
            let poll = call.as_mut().poll(context);
            permits.drain(..).for_each(Permit::use_one);
            poll
        })
    });
    let handler = handler.instrument(span.clone());
    let (holds, result) = supervise(subscription, holds, plan.timeout, handler).await;

    let _entered = span.enter();
    let mut outcomes = result.map(|result| result.map(Vec::into_iter));
    for (hold, settlement) in holds.into_iter().zip(settlements) {
        let outcome = match &mut outcomes {
            Ok(Ok(each)) => each.next().ok_or(Interruption::ClaimUnsafe),
            Ok(Err(failure)) => Ok(Err(failure.clone())),
            Err(interruption) => Err(*interruption),
        };
        let verdict = match (settlement.ending(), outcome) {
            (Ending::Committed, outcome) => {
                if let Ok(Err(failure)) = outcome {
                    let what = "the handler failed after its commit, so the message stays done";
                    hold.log(&failure, what);
                }
                subscription.meter.done();
                subscription.freed.notify_one();
                hold.pass_key();
                continue;
            }
            (_, Err(interruption)) => hold.interrupt(interruption),
            (_, Ok(Err(failure))) => hold.judge(plan, failure, outages),
            (Ending::Unfinished, _) => hold.judge(plan, UNFINISHED.into(), outages),
            _ if hold.ordered => Verdict::new(hold, Change::DoneInOrder),
            _ => Verdict::new(hold, Change::Done),
        };
        instance.settler.submit(verdict);
    }
}

fn span(subscription: &Subscription, batch: &[Delivery]) -> tracing::Span {
    let (topic, group) = (&*subscription.group.topic, &*subscription.group.name);
    match batch {
        [Delivery { row, .. }] => {
            let (id, retry_count) = (row.id.id, row.counts.retries);
            tracing::info_span!(parent: None, "message", topic, group, id, retry_count)
        }
        _ => tracing::info_span!(parent: None, "batch", topic, group, messages = batch.len()),
    }
}
