//! The calls of handlers that are running, so that they can be stopped from outside.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use dashmap::mapref::multiple::RefMutMulti;
use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep};

use super::claimed::Claim;
use super::subscription::Subscription;
use crate::StopReason;
use crate::instance::Token;
use crate::stopping::Stop;
use crate::store::Fence;

/// A timeout cancels a call at its next `await`. One that still runs this much later blocks its thread.
const BLOCKED_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Calls {
    running: DashMap<u64, RunningCall>,
    next: AtomicU64,
}

#[derive(Debug)]
struct RunningCall {
    claims: Vec<Claim>,
    began: Instant,
    timeout: Duration,
    stop: Arc<Stop>,
}

const GRACE_OVER: &str = "interrupted: its subscription ended while it ran";
const CLAIM_UNSAFE: &str = "interrupted: its instance could not keep its heartbeat";
const CANCELLED: &str = "interrupted: an operator cancelled its call";
/// A handler is asked to stop no earlier than the last fifth of its timeout.
const NOTICE_DIVISOR: u32 = 5;

/// The signal for a call that begins now.
pub(super) fn stop_signal(
    subscription: &Subscription,
    began: Instant,
    timeout: Duration,
) -> Arc<Stop> {
    let notice = subscription.instance.config.shutdown_grace.min(timeout / NOTICE_DIVISOR);
    Stop::new(subscription.stopped.clone(), began.checked_add(timeout - notice))
}

/// What the history says of a call that stopped for this reason.
pub(super) fn interruption(reason: StopReason) -> &'static str {
    match reason {
        StopReason::Shutdown => GRACE_OVER,
        StopReason::Cancelled => CANCELLED,
        StopReason::ClaimLost | StopReason::Timeout => CLAIM_UNSAFE,
    }
}

/// Waits until a call is asked to stop. A handler that has called `message.stopping()` then gets `grace` more.
async fn out_of_grace(stop: &Stop, grace: Duration) -> StopReason {
    let reason = stop.requested().await;
    if stop.is_watched() {
        Box::pin(sleep(grace)).await;
    }
    reason
}

/// Waits until the heartbeat has run out, so that other instances may take the call's ordering key. The
/// handler must have stopped by then, so it is asked to stop `notice` earlier, and gets no grace.
async fn lapsed(token: &Token, stop: &Stop, notice: Duration) {
    token.lapses_within(notice).await;
    if stop.is_watched() {
        stop.request(StopReason::ClaimLost);
    }
    token.lapses_within(Duration::ZERO).await;
    stop.request(StopReason::ClaimLost);
}

/// Takes a call off the list, however its future ends.
struct Listed<'a>(&'a Calls, u64);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.running.remove(&self.1);
    }
}

impl Calls {
    /// Runs `work`, and cancels it if it does not stop when asked, or if an ordered message's claim may be
    /// lost. `Err` says why. Returns no claims if the call blocked for so long that they were settled without it.
    pub(super) async fn supervise<T>(
        &self,
        subscription: &Subscription,
        claims: Vec<Claim>,
        (timeout, stop): (Duration, &Arc<Stop>),
        work: impl Future<Output = T>,
    ) -> (Vec<Claim>, Result<T, &'static str>) {
        let ordered = claims.iter().find(|claim| claim.ordered).map(|claim| claim.batch.clone());
        let token = ordered.as_ref().and_then(|batch| batch.token.as_ref());
        let (listed, config) =
            (Listed(self, self.next.fetch_add(1, Relaxed)), &subscription.instance.config);
        self.running.insert(
            listed.1,
            RunningCall { claims, began: Instant::now(), timeout, stop: stop.clone() },
        );

        let mut work = Box::pin(work);
        let output = tokio::select! {
            biased;
            output = &mut work => Ok(output),
            () = subscription.cancelled.cancelled() => Err(GRACE_OVER),
            reason = out_of_grace(stop, config.shutdown_grace) => Err(interruption(reason)),
            Some(()) = OptionFuture::from(token.map(|it| lapsed(it, stop, config.heartbeat()))) => {
                Err(CLAIM_UNSAFE)
            }
        };
        // The handler's destructors are users' code too.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(work)));
        (self.running.remove(&listed.1).map(|(_, call)| call.claims).unwrap_or_default(), output)
    }

    /// The claims of the calls that have run for this long, each with what stops its call.
    pub(crate) fn older_than(&self, age: Duration) -> Vec<(Fence, Arc<Stop>)> {
        let mut claims = Vec::new();
        for call in self.running.iter().filter(|call| call.began.elapsed() >= age) {
            claims.extend(call.claims.iter().map(|claim| (claim.fence, call.stop.clone())));
        }
        claims
    }

    /// For each call that blocks its thread past its timeout: that timeout, and the claims that it
    /// still had. They are taken from it, so that they are not held for ever.
    pub(super) fn take_blocked(&self) -> Vec<(Duration, Vec<Claim>)> {
        let blocked = self.running.iter_mut().filter(|call| {
            call.began.elapsed() > call.timeout + call.stop.overtime() + BLOCKED_AFTER
        });
        let take = |mut call: RefMutMulti<'_, u64, RunningCall>| {
            call.stop.request(StopReason::Timeout);
            (call.timeout, std::mem::take(&mut call.claims))
        };
        blocked.map(take).collect()
    }
}
