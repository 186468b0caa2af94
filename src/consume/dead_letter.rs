//! Running dead-letter callbacks.
//!
//! The duty to call back is written with the death itself, and claimed like a message, so it
//! survives a crash.

use std::sync::Arc;

use futures_util::future::join_all;
use tracing::Instrument;

use super::cancel::unless_cancelled;
use super::handler::{Callback, guarded};
use super::hold::Claim;
use super::plan::{self, Plan};
use super::run::log;
use super::sizer::Sizer;
use super::subscription::Subscription;
use super::{Hold, Verdict, unpack};
use crate::store::{self, Counts, Row};

const MOST_AT_ONCE: usize = 100;

pub(super) async fn call_back(subscription: Arc<Subscription>) {
    let mut sizer = Sizer::default();
    loop {
        let due = async {
            subscription.callbacks.due().await;
            subscription.instance.alive().await;
        };
        if subscription.stopped.run_until_cancelled(due).await.is_none() {
            return;
        }
        run_once(&subscription, &mut sizer).await;
    }
}

async fn run_once(subscription: &Arc<Subscription>, sizer: &mut Sizer) {
    let Subscription { instance, callbacks, .. } = &**subscription;
    let plan = subscription.plan();
    let Some(pass) = callbacks.take() else { return };
    let Some(callback) = &plan.callback else {
        // They are for an instance that has one.
        return pass.pass_over();
    };
    let ticket = instance.ticket();
    let window = sizer.window(pass.from, plan.concurrency.min(MOST_AT_ONCE));
    let result =
        instance.store.claim(&callbacks.lane, window, subscription.claimant(&ticket)).await;
    let Some(store::Claimed::Won(mut rows, progress)) =
        instance.claims.attempt(async { result }).await
    else {
        return;
    };
    sizer.learn(Some(&progress));
    pass.finish(&progress);
    let claim = Claim::new(subscription, Some(ticket), true, None);
    if let Some(suspect) =
        rows.iter().position(|row| row.counts.crashes >= plan::CRASHES_TO_SUSPECT)
    {
        // It runs alone, and the others are given back first, so that its crash is not theirs.
        let alone = vec![rows.swap_remove(suspect)];
        let others = std::mem::replace(&mut rows, alone);
        let released = others.iter().map(|row| claim.hold(row).release()).collect();
        instance.claims.attempt(instance.write(released)).await;
    }
    join_all(
        rows.into_iter().map(|row| call(subscription, &plan, callback, claim.hold(&row), row)),
    )
    .await;
}

async fn call(subscription: &Subscription, plan: &Plan, callback: &Callback, hold: Hold, row: Row) {
    let instance = &subscription.instance;
    let (topic, group) = (&*subscription.feed.topic, &*subscription.name);
    let span = tracing::info_span!(parent: None, "dead_letter", topic, group, id = row.id.id);
    let dead = unpack::dead_letter(subscription, row);
    let (counts, outages) = (hold.counts, instance.store.outages());
    let work = guarded(plan.timeout, || callback(dead)).instrument(span);
    let verdict = match unless_cancelled(subscription, &[&hold], work).await {
        None => hold.release(),
        Some(Ok(())) => Verdict::new(hold, plan::callback_over(counts)),
        Some(Err(failure)) => {
            let callbacks_left = counts.callbacks_left.saturating_sub(1);
            let failures = plan.callback_attempts.saturating_sub(callbacks_left);
            let delay = Some(instance.config.callback_retry.delay(failures.into()));
            let (what, change) = match callbacks_left {
                0 => {
                    ("a dead-letter callback failed for the last time", plan::callback_over(counts))
                }
                _ => (
                    "a dead-letter callback failed",
                    plan::callback_again(Counts { callbacks_left, ..counts }, delay),
                ),
            };
            log(subscription, &hold, &failure, what);
            Verdict::new(hold, change)
                .unless_outage(outages, Some(plan::callback_again(counts, delay)))
        }
    };
    instance.settler.submit(verdict);
}
