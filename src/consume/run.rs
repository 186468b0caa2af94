//! Step 4 of a message's path: its handler is called.

use std::future::poll_fn;
use std::sync::Arc;

use tokio::time::Instant;
use tracing::Instrument;
use tracing::field::Empty;

use super::buffer::Buffered;
use super::calls::{interruption, stop_signal};
use super::claimed::Claim;
use super::consumer::{Consumer, ReadyCall};
use super::handler::{Handled, guarded_for};
use super::pacing::Permit;
use super::plan::Plan;
use super::rules::policy::Ending;
use super::slots::Seat;
use super::subscription::Subscription;
use super::unsettled::{self, Unsettled};
use super::{ordered_runs, unpack};
use crate::failure::Kind;
use crate::send::{HandlerTx, RunPosition, TxOutcome};
use crate::store::TxClaim;
use crate::{StopReason, telemetry};

pub(crate) const UNFINISHED: &str = "the handler returned Ok, but the transaction from `message.begin()` \
    was neither committed nor rolled back, so its writes were lost";

/// Starts a worker for each call that can begin now.
pub(super) fn start_calls(consumer: &Arc<Consumer>) {
    while let Some(call) = consumer.next_call() {
        consumer.subscription.tasks.spawn(work(consumer.clone(), call));
    }
}

/// One task makes call after call, which costs far less than a task for each.
async fn work(consumer: Arc<Consumer>, first: ReadyCall) {
    let mut next = Some(first);
    while let Some((plan, batch, admission)) = next {
        let (began, count) = (Instant::now(), batch.len());
        call(&consumer, &plan, batch, began).await;
        let took = began.elapsed();
        drop(admission);
        consumer.subscription.meter.handled(took);
        {
            let mut buffer = consumer.buffer.lock();
            buffer.running -= 1;
            consumer.seat.iter().for_each(Seat::finish);
            buffer.pace.record(took, count);
        }
        next = consumer.next_call();
        if next.is_none() || consumer.room(&plan).total > 0 {
            consumer.subscription.wake();
        }
        // A handler that never waits must not keep the claim loop from running.
        tokio::task::consume_budget().await;
    }
}

/// Calls the handler once, within its timeout.
async fn call(consumer: &Consumer, plan: &Plan, mut batch: Vec<Buffered>, mut began: Instant) {
    let Consumer { subscription, shared, spares, .. } = consumer;
    for expired in batch.extract_if(.., |it| it.deadline.is_some_and(|at| at <= began)) {
        consumer.settle(Unsettled::new(expired.claim, Ending::Expired));
    }
    if plan.runs {
        batch = Box::pin(ordered_runs::extend(consumer, plan, batch)).await;
        began = Instant::now();
    }
    let (span, alone) = (span(subscription, &batch), batch.len() == 1);
    let (mut claims, mut messages, mut txs, mut permits) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let stop = stop_signal(subscription, began, plan.timeout);
    for Buffered { claim, row, claimed_at, lag, permit, .. } in batch {
        subscription.meter.started(lag + began.saturating_duration_since(claimed_at));
        let (spares, shard_key) = (spares.clone(), row.content.shard_key.clone());
        let tx_claim = TxClaim { fence: claim.fence, brief: row.brief, spares, shard_key };
        let tx = HandlerTx::in_run(
            Some(tx_claim),
            claim.position.clone(),
            subscription.instance.outbox.clone(),
        );
        let message = unpack::message(subscription, row, tx.clone(), (&plan.policy, &stop));
        match &message {
            Ok(message) => telemetry::link(&span, &message.headers, alone),
            Err(_) => claim.position.iter().for_each(RunPosition::end_here),
        }
        claims.push(claim);
        messages.push(message);
        txs.push(tx);
        permits.extend(permit);
    }

    let outages = subscription.instance.store.outages();
    let timeout = || plan.timeout + stop.overtime();
    let handler = guarded_for(timeout, || {
        let mut call = (plan.handler)(messages);
        // For a rate limit, a message has started once its handler has been polled.
        poll_fn(move |context| {
            let poll = call.as_mut().poll(context);
            permits.drain(..).for_each(Permit::use_one);
            poll
        })
    });
    let (claims, result) = shared
        .calls
        .supervise(subscription, claims, (plan.timeout, &stop), handler.instrument(span.clone()))
        .await;

    let _entered = span.enter();
    let results: Vec<_> = match result {
        Ok(Ok(each)) => each.into_iter().map(|it| after_notice(it, stop.heard())).collect(),
        Ok(Err(failure)) => vec![Ok(Err(failure)); claims.len()],
        Err(interruption) => vec![Err(interruption); claims.len()],
    };
    telemetry::processed(&span, results.iter().flatten().filter_map(|it| it.as_ref().err()));
    submit_outcomes(consumer, claims.into_iter().zip(txs).zip(results), outages);
}

/// Hands each message of a call to the settler, which is step 5. `outages` is their number before the call.
fn submit_outcomes(
    consumer: &Consumer,
    ended: impl Iterator<Item = ((Claim, Arc<HandlerTx>), Result<Handled, &'static str>)>,
    outages: u64,
) {
    let mut run = ordered_runs::Fold::default();
    for ((claim, tx), result) in ended {
        let unsettled = match (tx.outcome(), result) {
            // It goes back in line when the message that failed is settled.
            _ if claim.position.as_ref().is_some_and(RunPosition::is_after_a_failure) => continue,
            // The handler's own transaction has settled it.
            (TxOutcome::Committed, result) => {
                if let Ok(Err(failure)) = result {
                    unsettled::report(
                        &claim,
                        &failure,
                        "the handler failed after its commit, so the message stays done",
                    );
                }
                unsettled::done(&claim, false);
                continue;
            }
            (_, Err(interruption)) => Unsettled::new(claim, Ending::Interrupted(interruption)),
            (_, Ok(Err(failure))) => Unsettled::failed(claim, failure, outages),
            (TxOutcome::Unfinished, _) => Unsettled::failed(claim, UNFINISHED.into(), outages),
            _ => match run.succeeded(claim) {
                Some(claim) => Unsettled::new(claim, Ending::Succeeded),
                None => continue,
            },
        };
        consumer.settle(run.end(unsettled));
    }
}

/// A handler that fails after it was asked to stop counts as timed out or interrupted, and not as failed.
/// `Err` is the reason for an interruption.
pub(crate) fn after_notice(
    result: Handled,
    heard: Option<StopReason>,
) -> Result<Handled, &'static str> {
    match (result, heard) {
        (Err(failure), Some(reason)) if failure.kind == Kind::Retry => match reason {
            StopReason::Timeout => Ok(Err(failure.with_kind(Kind::Timeout))),
            reason => Err(interruption(reason)),
        },
        (result, _) => Ok(result),
    }
}

fn span(subscription: &Subscription, batch: &[Buffered]) -> tracing::Span {
    let (topic, group) = (&*subscription.group.topic, &*subscription.group.name);
    let span = match batch {
        [Buffered { row, .. }] => {
            let (id, retry_count) = (row.id.id, row.counts.retries);
            tracing::info_span!(parent: None, "message", topic, group, id, retry_count, otel.name = Empty, otel.kind = Empty)
        }
        _ => {
            tracing::info_span!(parent: None, "batch", topic, group, messages = batch.len(), otel.name = Empty, otel.kind = Empty)
        }
    };
    telemetry::consumer(&span, topic, group, batch.iter().map(|it| it.row.id.id));
    span
}
