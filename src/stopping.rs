//! Asking a handler to stop before it is cancelled.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::wake::sleep_until_any;

/// Why a handler is asked to stop. It is an error, so that the handler can return it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum StopReason {
    /// The queue is shutting down, or the subscription is ending.
    #[error("its subscription is ending")]
    Shutdown,
    /// The handler's timeout is near.
    #[error("its timeout is near")]
    Timeout,
    /// An operator has cancelled the message, or another of its batch.
    #[error("an operator cancelled its call")]
    Cancelled,
    /// Another instance has taken the message, or is about to.
    #[error("its claim is lost")]
    ClaimLost,
}

/// What the queue and the messages of one call share. Nothing in it needs a timer or a task until
/// it is awaited, so a thread can poll it while the runtime is blocked.
#[derive(Debug, Default)]
pub(crate) struct Stop {
    shutdown: CancellationToken,
    near_timeout: Option<Instant>,
    /// How far the call may run past its subscription's timeout.
    overtime_ms: AtomicU64,
    requested: OnceLock<StopReason>,
    on_request: Notify,
    /// The handler has a [`Stopping`], so it is worth waiting for.
    watched: AtomicBool,
    heard: OnceLock<StopReason>,
}

impl Stop {
    pub(crate) fn new(shutdown: CancellationToken, near_timeout: Option<Instant>) -> Arc<Self> {
        let (requested, on_request, watched, heard, overtime_ms) = Default::default();
        Arc::new(Self {
            shutdown,
            near_timeout,
            overtime_ms,
            requested,
            on_request,
            watched,
            heard,
        })
    }

    /// For a workflow's step that has a longer timeout than its delivery was planned for.
    #[cfg(feature = "workflow")]
    pub(crate) fn allow_overtime(&self, overtime: Duration) {
        self.overtime_ms.fetch_max(overtime.as_millis().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub(crate) fn overtime(&self) -> Duration {
        Duration::from_millis(self.overtime_ms.load(Relaxed))
    }

    pub(crate) fn request(&self, reason: StopReason) {
        let _ = self.requested.set(reason);
        self.on_request.notify_waiters();
    }

    pub(crate) async fn requested(&self) -> StopReason {
        loop {
            let on_request = self.on_request.notified();
            match self.requested.get() {
                Some(reason) => return *reason,
                None => on_request.await,
            }
        }
    }

    #[cfg(feature = "workflow")]
    pub(crate) fn is_ending(&self) -> bool {
        self.shutdown.is_cancelled()
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.watched.load(Relaxed)
    }

    /// The reason that the handler was given, if it looked in time.
    pub(crate) fn heard(&self) -> Option<StopReason> {
        self.heard.get().copied()
    }

    fn hear(&self, reason: StopReason) -> StopReason {
        *self.heard.get_or_init(|| reason)
    }
}

/// From [`Message::stopping`](crate::Message::stopping). Await it, or move a clone into a blocking
/// thread and call [`check`](Self::check) there.
#[must_use = "await it, or call `check`"]
pub struct Stopping {
    stop: Arc<Stop>,
    wait: Option<Pin<Box<dyn Future<Output = StopReason> + Send + Sync>>>,
}

impl Stopping {
    pub(crate) fn new(stop: &Arc<Stop>) -> Self {
        stop.watched.store(true, Relaxed);
        Self { stop: stop.clone(), wait: None }
    }

    /// An error once the handler should stop, for use with `?`. It never blocks.
    pub fn check(&self) -> Result<(), StopReason> {
        let Stop { shutdown, near_timeout, requested, .. } = &*self.stop;
        let reason = match requested.get() {
            Some(reason) => *reason,
            None if shutdown.is_cancelled() => StopReason::Shutdown,
            None if near_timeout.is_some_and(|at| at <= Instant::now()) => StopReason::Timeout,
            None => return Ok(()),
        };
        Err(self.stop.hear(reason))
    }

    /// Whether the handler should stop.
    pub fn is_stopping(&self) -> bool {
        self.check().is_err()
    }
}

impl Future for Stopping {
    type Output = StopReason;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<StopReason> {
        if let Err(reason) = self.check() {
            return Poll::Ready(reason);
        }
        let Self { stop, wait } = &mut *self;
        let wait = wait.get_or_insert_with(|| Box::pin(wait_for(stop.clone())));
        wait.as_mut().poll(context)
    }
}

async fn wait_for(stop: Arc<Stop>) -> StopReason {
    stop.hear(tokio::select! {
        reason = stop.requested() => reason,
        () = stop.shutdown.cancelled() => StopReason::Shutdown,
        () = sleep_until_any([stop.near_timeout]) => StopReason::Timeout,
    })
}

impl Clone for Stopping {
    fn clone(&self) -> Self {
        Self::new(&self.stop)
    }
}

impl fmt::Debug for Stopping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stopping").field("heard", &self.stop.heard()).finish_non_exhaustive()
    }
}
