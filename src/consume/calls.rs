//! The calls of handlers that are running, so that they can be stopped from outside.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use futures_util::future::OptionFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Hold;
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
    holds: Vec<Hold>,
    began: Instant,
    timeout: Duration,
    lost: CancellationToken,
}

/// Why a call was cancelled.
#[derive(Clone, Copy, Debug)]
pub(super) enum Interruption {
    GraceOver,
    ClaimUnsafe,
}

impl Interruption {
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::GraceOver => "interrupted: its subscription ended while it ran",
            Self::ClaimUnsafe => "interrupted: its instance could not keep its heartbeat",
        }
    }
}

/// Takes a call off the list, however its future ends.
struct Listed<'a>(&'a Calls, u64);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.running.remove(&self.1);
    }
}

/// Runs `work` until the subscription's grace ends or the claims are no longer safely ours.
/// Gives the holds back, unless the call blocked for so long that they were settled without it.
pub(super) async fn supervise<T>(
    subscription: &Subscription,
    holds: Vec<Hold>,
    timeout: Duration,
    work: impl Future<Output = T>,
) -> (Vec<Hold>, Result<T, Interruption>) {
    let calls = &subscription.instance.calls;
    let ordered = holds.iter().find(|hold| hold.ordered).map(|hold| hold.claim.clone());
    let ticket = ordered.as_ref().and_then(|claim| claim.ticket.as_ref());
    let (listed, lost) =
        (Listed(calls, calls.next.fetch_add(1, Relaxed)), CancellationToken::new());
    let call = Call { holds, began: Instant::now(), timeout, lost: lost.clone() };
    calls.running.insert(listed.1, call);

    let mut work = Box::pin(work);
    let output = tokio::select! {
        biased;
        output = &mut work => Ok(output),
        () = subscription.cancelled.cancelled() => Err(Interruption::GraceOver),
        () = lost.cancelled() => Err(Interruption::ClaimUnsafe),
        // Others will take the key, and must not find this handler still at work.
        Some(()) = OptionFuture::from(ticket.map(|it| it.lapsed())) => Err(Interruption::ClaimUnsafe),
    };
    // The handler's destructors are users' code too.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(work)));
    let holds = calls.running.remove(&listed.1).map(|(_, call)| call.holds);
    (holds.unwrap_or_default(), output)
}

impl Calls {
    /// The claims of the calls that have run for this long, each with what cancels its call.
    pub(crate) fn older_than(&self, age: Duration) -> Vec<(Fence, CancellationToken)> {
        let mut claims = Vec::new();
        for call in self.running.iter().filter(|call| call.began.elapsed() >= age) {
            claims.extend(call.holds.iter().map(|hold| (hold.fence, call.lost.clone())));
        }
        claims
    }

    /// Fails the messages of calls that block their thread past their timeout, so that they are not
    /// held for ever. Returns how many such calls have still not returned.
    pub(crate) fn abandon_blocked(&self) -> usize {
        let mut blocked = Vec::new();
        for mut call in self.running.iter_mut() {
            if call.began.elapsed() > call.timeout + BLOCKED_AFTER {
                call.lost.cancel();
                blocked.push((std::mem::take(&mut call.holds), call.timeout));
            }
        }
        let count = blocked.len();
        for (holds, timeout) in blocked {
            let reason = format!("timed out after {timeout:?}, and still blocks its thread");
            holds.into_iter().for_each(|hold| hold.fail(reason.as_str().into()));
        }
        count
    }
}
