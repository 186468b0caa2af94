//! Cancelling a handler whose claim is no longer safely ours.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_util::future::OptionFuture;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::subscription::Subscription;
use super::{Hold, Instance};
use crate::store::Fence;

/// Runs `work` until the subscription's grace ends or these claims are no longer safely ours.
pub(super) async fn unless_cancelled<T>(
    subscription: &Subscription,
    holds: &[&Hold],
    work: impl Future<Output = T>,
) -> Option<T> {
    let instance = &subscription.instance;
    let ordered =
        holds.iter().find(|hold| hold.ordered).and_then(|hold| hold.claim.ticket.as_ref());
    let mut work = Box::pin(work);
    let output = tokio::select! {
        biased;
        output = &mut work => Some(output),
        () = subscription.cancelled.cancelled() => None,
        () = claim_lost(instance, holds) => None,
        // Others will take the key, and must not find this handler still at work.
        Some(()) = OptionFuture::from(ordered.map(|ticket| ticket.lapsed())) => None,
    };
    // The handler's destructors are users' code too.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(work)));
    output
}

async fn claim_lost(instance: &Instance, holds: &[&Hold]) {
    struct Listed<'a>(&'a Instance, Vec<Fence>);

    impl Drop for Listed<'_> {
        fn drop(&mut self) {
            self.1.iter().for_each(|fence| drop(self.0.long_runs.remove(fence)));
        }
    }

    // Nobody takes a claim this young, so quick handlers skip the bookkeeping.
    sleep(instance.config.heartbeat()).await;
    let lost = CancellationToken::new();
    let listed = Listed(instance, holds.iter().map(|hold| hold.fence).collect());
    for fence in &listed.1 {
        instance.long_runs.insert(*fence, lost.clone());
    }
    lost.cancelled().await;
}
