//! The calls of handlers that are running, so that they can be stopped from outside.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use dashmap::mapref::multiple::RefMutMulti;
use futures_util::future::OptionFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::claimed::Claim;
use super::subscription::Subscription;
use crate::store::Fence;

/// A timeout cancels a call at its next `await`. One that is still there this much later has none.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Calls {
    running: DashMap<u64, Call>,
    next: AtomicU64,
}

#[derive(Debug)]
struct Call {
    claims: Vec<Claim>,
    began: Instant,
    timeout: Duration,
    lost: CancellationToken,
}

const GRACE_OVER: &str = "interrupted: its subscription ended while it ran";
const CLAIM_UNSAFE: &str = "interrupted: its instance could not keep its heartbeat";

/// Takes a call off the list, however its future ends.
struct Listed<'a>(&'a Calls, u64);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.running.remove(&self.1);
    }
}

impl Calls {
    /// Runs `work` until the subscription's grace ends or the claims are no longer safely ours, and then
    /// says why. Gives the claims back, unless the call blocked for so long that they were settled without it.
    pub(super) async fn supervise<T>(
        &self,
        subscription: &Subscription,
        claims: Vec<Claim>,
        timeout: Duration,
        work: impl Future<Output = T>,
    ) -> (Vec<Claim>, Result<T, &'static str>) {
        let ordered = claims.iter().find(|claim| claim.ordered).map(|claim| claim.batch.clone());
        let token = ordered.as_ref().and_then(|batch| batch.token.as_ref());
        let (listed, lost) =
            (Listed(self, self.next.fetch_add(1, Relaxed)), CancellationToken::new());
        self.running
            .insert(listed.1, Call { claims, began: Instant::now(), timeout, lost: lost.clone() });

        let mut work = Box::pin(work);
        let output = tokio::select! {
            biased;
            output = &mut work => Ok(output),
            () = subscription.cancelled.cancelled() => Err(GRACE_OVER),
            () = lost.cancelled() => Err(CLAIM_UNSAFE),
            // Others will take the key, and must not find this handler still at work.
            Some(()) = OptionFuture::from(token.map(|token| token.lapsed())) => Err(CLAIM_UNSAFE),
        };
        // The handler's destructors are users' code too.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(work)));
        (self.running.remove(&listed.1).map(|(_, call)| call.claims).unwrap_or_default(), output)
    }

    /// The claims of the calls that have run for this long, each with what cancels its call.
    pub(crate) fn older_than(&self, age: Duration) -> Vec<(Fence, CancellationToken)> {
        let mut claims = Vec::new();
        for call in self.running.iter().filter(|call| call.began.elapsed() >= age) {
            claims.extend(call.claims.iter().map(|claim| (claim.fence, call.lost.clone())));
        }
        claims
    }

    /// For each call that blocks its thread past its timeout: that timeout, and the claims that it
    /// still had. They are taken from it, so that they are not held for ever.
    pub(super) fn take_blocked(&self) -> Vec<(Duration, Vec<Claim>)> {
        let blocked = self
            .running
            .iter_mut()
            .filter(|call| call.began.elapsed() > call.timeout + BLOCKED_AFTER);
        let take = |mut call: RefMutMulti<'_, u64, Call>| {
            call.lost.cancel();
            (call.timeout, std::mem::take(&mut call.claims))
        };
        blocked.map(take).collect()
    }
}
