//! Users' handlers and callbacks, with their types erased.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::failure::Kind;
use crate::send::RunPosition;
use crate::{DeadLetter, Decode, Failure, Message};

/// A handler with state, for [`handle_with`](crate::SubscribeBuilder::handle_with).
///
/// ```
/// use reliable_mq::{Failure, Handler, Message, async_trait};
///
/// struct Mailer {
///     from: String,
/// }
///
/// #[async_trait]
/// impl Handler<String> for Mailer {
///     async fn handle(&self, message: Message<String>) -> Result<(), Failure> {
///         println!("from {} to {}", self.from, message.payload);
///         Ok(())
///     }
/// }
/// ```
#[async_trait]
pub trait Handler<T: Send + 'static>: Send + Sync + 'static {
    /// Handles one message. `Ok` marks it done.
    async fn handle(&self, message: Message<T>) -> Result<(), Failure>;
}

/// A dead-letter callback with state, for
/// [`on_dead_letter_with`](crate::SubscribeBuilder::on_dead_letter_with).
#[async_trait]
pub trait DeadLetterHandler: Send + Sync + 'static {
    /// Runs at least once for each dead letter. After an error it is tried again.
    async fn on_dead_letter(&self, dead: DeadLetter) -> Result<(), Failure>;
}

macro_rules! forward_through {
    ($($pointer:ident),*) => {$(
        #[async_trait]
        impl<T: Send + 'static, H: Handler<T> + ?Sized> Handler<T> for $pointer<H> {
            async fn handle(&self, message: Message<T>) -> Result<(), Failure> {
                H::handle(self, message).await
            }
        }

        #[async_trait]
        impl<H: DeadLetterHandler + ?Sized> DeadLetterHandler for $pointer<H> {
            async fn on_dead_letter(&self, dead: DeadLetter) -> Result<(), Failure> {
                H::on_dead_letter(self, dead).await
            }
        }
    )*};
}
forward_through!(Arc, Box);

pub(super) type Handled = Result<(), Failure>;

/// A message whose payload is not decoded yet, or why it could not be read.
pub(super) type Undecoded = Result<Message<Vec<u8>>, Failure>;

/// Every handler is called with a batch, which for most has one message. It returns one outcome for
/// each, or one failure for all.
pub(super) type BatchHandler =
    Box<dyn Fn(Vec<Undecoded>) -> BoxFuture<'static, Result<Vec<Handled>, Failure>> + Send + Sync>;

pub(super) type Callback = Box<dyn Fn(DeadLetter) -> BoxFuture<'static, Handled> + Send + Sync>;

/// Shares a closure that need not be `Sync`, by giving each call a clone.
fn cloning<F: Clone + Send>(closure: F) -> impl Fn() -> F + Send + Sync {
    let closure = Mutex::new(closure);
    move || closure.lock().clone()
}

pub(super) fn callback<F, Fut>(callback: F) -> Callback
where
    F: FnOnce(DeadLetter) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Handled> + Send + 'static,
{
    let callback = cloning(callback);
    Box::new(move |dead| Box::pin(callback()(dead)))
}

/// The handler gets only the messages that decode. The others fail on their own.
pub(super) fn call<T, F, Fut>(handler: F) -> BatchHandler
where
    T: Decode,
    F: FnOnce(Vec<Message<T>>) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Vec<Handled>> + Send + 'static,
{
    let handler = cloning(handler);
    Box::new(move |batch| {
        let handler = handler();
        let (messages, outcomes) = sift(batch.into_iter().map(|message| message.and_then(decode)));
        Box::pin(async move {
            merge(outcomes, if messages.is_empty() { Vec::new() } else { handler(messages).await })
        })
    })
}

/// The messages that can go on, and an outcome for each of the batch, which for them is `Ok` so far.
pub(super) fn sift<T>(
    batch: impl ExactSizeIterator<Item = Result<T, Failure>>,
) -> (Vec<T>, Vec<Handled>) {
    let mut messages = Vec::with_capacity(batch.len());
    let outcomes = batch.map(|message| message.map(|message| messages.push(message))).collect();
    (messages, outcomes)
}

/// Fills in the outcomes of the messages that [`sift`] let go on.
pub(super) fn merge(
    mut outcomes: Vec<Handled>,
    handled: Vec<Handled>,
) -> Result<Vec<Handled>, Failure> {
    let (count, given) = (outcomes.iter().filter(|outcome| outcome.is_ok()).count(), handled.len());
    if given != count {
        return Err(format!("the handler gave {given} outcomes for {count} messages").into());
    }
    let open = outcomes.iter_mut().filter(|outcome| outcome.is_ok());
    open.zip(handled).for_each(|(place, outcome)| *place = outcome);
    Ok(outcomes)
}

fn decode<T: Decode>(message: Message<Vec<u8>>) -> Result<Message<T>, Failure> {
    let position = message.handler_tx.as_ref().and_then(|tx| tx.position.clone());
    if position.as_ref().is_some_and(RunPosition::is_after_a_failure) {
        return Err("not tried, because an earlier message of its ordering key has failed".into());
    }
    catch_unwind(AssertUnwindSafe(|| message.decode().map_err(Failure::undecodable)))
        .unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)))
        .inspect_err(|_| position.iter().for_each(RunPosition::end_here))
}

/// Runs users' code, turning a panic or a timeout into a failure.
pub(crate) fn guarded<T, Fut>(
    timeout: Duration,
    start: impl FnOnce() -> Fut,
) -> impl Future<Output = Result<T, Failure>>
where
    Fut: Future<Output = Result<T, Failure>>,
{
    guarded_for(move || timeout, start)
}

/// As [`guarded`], with a timeout that may grow while the code runs.
pub(super) async fn guarded_for<T, Fut>(
    timeout: impl Fn() -> Duration,
    start: impl FnOnce() -> Fut,
) -> Result<T, Failure>
where
    Fut: Future<Output = Result<T, Failure>>,
{
    // The timeout is inside, because cancelling runs destructors, and those can panic too.
    let timed = async move {
        let (mut work, mut waited) = (pin!(start()), Duration::ZERO);
        loop {
            let allowed = timeout();
            if allowed <= waited {
                return Err(Failure::new(Kind::Timeout, format!("timed out after {allowed:?}")));
            }
            match tokio::time::timeout(allowed - waited, &mut work).await {
                Ok(result) => return result,
                Err(_) => waited = allowed,
            }
        }
    };
    let outcome = AssertUnwindSafe(timed).catch_unwind().await;
    outcome.unwrap_or_else(|panic| Err(Failure::from_panic(&*panic)))
}

#[cfg(all(test, feature = "workflow"))]
mod tests {
    use super::*;
    use crate::stopping::Stop;

    #[tokio::test]
    async fn a_call_times_out_only_after_the_overtime_that_it_asked_for() {
        let (stop, ms, began) = (Stop::default(), Duration::from_millis, std::time::Instant::now());
        let work = || async {
            stop.allow_overtime(ms(50));
            std::future::pending::<Result<(), Failure>>().await
        };
        let failure = guarded_for(|| ms(1) + stop.overtime(), work).await.unwrap_err();
        assert_eq!(failure.reason, "timed out after 51ms");
        assert!(began.elapsed() >= ms(51));
    }
}
