//! Running dead-letter callbacks.
//!
//! The duty to call back is written with the death itself, and claimed like a message, so it
//! survives a crash.

use std::sync::Arc;

use futures_util::future::join_all;
use tracing::Instrument;

use super::calls::supervise;
use super::claim::wait_while_paused;
use super::handler::{Callback, guarded};
use super::hold::Claim;
use super::plan::{self, Plan};
use super::sizer::Sizer;
use super::subscription::Subscription;
use super::{Hold, Verdict, unpack};
use crate::runner::Task;
use crate::store::{self, Claimed, Row};

const MOST_AT_ONCE: usize = 100;

pub(super) async fn call_back(subscription: Arc<Subscription>) {
    let name = "dead-letter callback";
    let runner = subscription.instance.monitor.runner(name, subscription.group.to_string());
    let mut task = Callbacks { subscription: &subscription, sizer: Sizer::default() };
    while !subscription.stopped.is_cancelled() {
        runner.round(&mut task).await;
    }
}

struct Callbacks<'a> {
    subscription: &'a Arc<Subscription>,
    sizer: Sizer,
}

impl Task for Callbacks<'_> {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let subscription = self.subscription;
        let Subscription { instance, callbacks, .. } = &**subscription;
        if !subscription.wait_until_alive().await {
            return Ok(());
        }
        let plan = subscription.plan();
        let Some(pass) = callbacks.take() else { return Ok(()) };
        let Some(callback) = &plan.callback else {
            // They are for an instance that has one.
            pass.pass_over();
            return Ok(());
        };
        let ticket = instance.ticket();
        let window = self.sizer.window(pass.from, plan.concurrency.min(MOST_AT_ONCE));
        let by = subscription.claimant(&ticket);
        let Claimed::Won(mut rows, progress) =
            instance.store.claim(&callbacks.lane, window, &by).await?
        else {
            drop((pass, ticket));
            return wait_while_paused(subscription).await;
        };
        self.sizer.learn(Some(&progress));
        pass.finish(&progress);
        let claim = Claim::new(subscription, Some(ticket), true, None);
        if let Some(suspect) =
            rows.iter().position(|row| row.counts.crashes >= plan::CRASHES_TO_SUSPECT)
        {
            // It runs alone, and the others are given back first, so that its crash is not theirs.
            let alone = vec![rows.swap_remove(suspect)];
            let others = std::mem::replace(&mut rows, alone);
            instance.write(others.iter().map(|row| claim.hold(row).release()).collect()).await?;
        }
        let call = |row| call(subscription, &plan, callback, claim.hold(&row), row);
        join_all(rows.into_iter().map(call)).await;
        Ok(())
    }

    async fn wait(&mut self) {
        self.subscription.stopped.run_until_cancelled(self.subscription.callbacks.due()).await;
    }
}

async fn call(subscription: &Subscription, plan: &Plan, callback: &Callback, hold: Hold, row: Row) {
    let instance = &subscription.instance;
    let (topic, group) = (&*subscription.group.topic, &*subscription.group.name);
    let span = tracing::info_span!(parent: None, "dead_letter", topic, group, id = row.id.id);
    let (dead, outages) = (unpack::dead_letter(subscription, row), instance.store.outages());
    let work = guarded(plan.timeout, || callback(dead)).instrument(span);
    let (mut holds, result) = supervise(subscription, vec![hold], plan.timeout, work).await;
    let Some(hold) = holds.pop() else { return };
    instance.settler.submit(match result {
        Err(interruption) => hold.interrupt(interruption),
        Ok(Err(failure)) => hold.judge(plan, failure, outages),
        Ok(Ok(())) => {
            let change = plan::callback_done(hold.counts);
            Verdict::new(hold, change)
        }
    });
}
