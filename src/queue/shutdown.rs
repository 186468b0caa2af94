//! Shutting a queue down on a signal.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// From [`Queue::shutdown_on`](crate::Queue::shutdown_on). It completes when the shutdown begins, so
/// it can stop a web server at the same moment. It need not be awaited.
#[derive(Debug)]
pub struct ShuttingDown(Pin<Box<WaitForCancellationFutureOwned>>);

impl ShuttingDown {
    pub(crate) fn on(signal: impl Future + Send + 'static, shutdown: CancellationToken) -> Self {
        let begun = Self(Box::pin(shutdown.clone().cancelled_owned()));
        tokio::spawn(async move {
            shutdown.run_until_cancelled(signal).await;
            shutdown.cancel();
        });
        begun
    }
}

impl Future for ShuttingDown {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(cx)
    }
}
