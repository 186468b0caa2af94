//! Waiting for a queue to finish, and bringing its future forward.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::store::testing::Census;
use crate::{Error, Queue, limits};

const POLL: Duration = Duration::from_millis(5);
/// How many busy messages an error names.
const NAMED: usize = 5;

/// Where the messages of a queue's subscriptions stand once it is idle. Each group counts apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Idle {
    /// Delayed, waiting for a retry or an ordering key, or paused.
    pub pending: u64,
    /// Done, since the database was made.
    pub done: u64,
    /// Dead letters.
    pub dead: u64,
    /// Cancelled, expired or closed.
    pub closed: u64,
    /// Topics with pending messages and no group, as a mistyped name leaves.
    pub unconsumed: Vec<String>,
    /// The last failure of each pending or dead message that has one, and of each failed run, by id.
    pub errors: Vec<String>,
}

/// Why [`run_until_idle`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum NotIdle {
    /// The bound passed. The text names what was still due or running.
    #[error("{0}")]
    Busy(String),
    /// The queue would be idle whatever was sent, so the test would prove nothing.
    #[error("the queue has no subscription")]
    NoSubscription,
    /// The database could not be asked.
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

impl From<crate::store::Error> for NotIdle {
    fn from(error: crate::store::Error) -> Self {
        Self::Database(error.into())
    }
}

/// Waits until the queue's subscriptions have nothing due and nothing running, for at most `bound`.
///
/// That covers messages that handlers send, and dead-letter callbacks. It does not wait for a delay
/// or a retry that is not due: [`advance`] brings those forward.
pub async fn run_until_idle(queue: &Queue, bound: Duration) -> Result<Idle, NotIdle> {
    let (subscriptions, began) = (&queue.subscriptions, Instant::now());
    let instance = &subscriptions.instance;
    let census = async || match (subscriptions.find_topics().await?, subscriptions.groups()) {
        (false, groups) if groups.is_empty() => Err(NotIdle::NoSubscription),
        (_, groups) => Ok(instance.store.census(&groups).await?),
    };
    let (mut ended, mut gap, mut next_wake) = (0, POLL, began);
    loop {
        let before = census().await?;
        // A handler can go on, and send, after its own commit has marked its message done.
        if before.busy.is_empty() && instance.tokens.is_empty() && census().await? == before {
            let Census { pending, done, dead, closed, errors, .. } = before;
            let unconsumed = instance.store.topics_without_a_group().await?;
            return Ok(Idle { pending, done, dead, closed, unconsumed, errors });
        }
        if began.elapsed() >= bound {
            return Err(NotIdle::Busy(format!(
                "the queue is not idle after {bound:?}: {}",
                describe(&before)
            )));
        }
        // A wake has every lane read again, the highest priority first. On a slow server the last would
        // never be reached, so wakes grow rarer until another message has ended.
        let now_ended = before.done + before.dead + before.closed;
        if std::mem::replace(&mut ended, now_ended) != now_ended {
            (gap, next_wake) = (POLL, began);
        }
        // Only if it is busy, because the claims that this starts hold tokens too.
        if !before.busy.is_empty() && next_wake <= Instant::now() {
            subscriptions.wake();
            (gap, next_wake) = (gap * 2, Instant::now() + gap);
        }
        sleep((began.elapsed() / 10).clamp(POLL, POLL * 10)).await;
    }
}

fn describe(census: &Census) -> String {
    let mut text = match census.busy.as_slice() {
        [] => "a handler goes on after its commit".into(),
        busy => busy[..busy.len().min(NAMED)].join(", "),
    };
    if let Some(more @ 1..) = census.busy.len().checked_sub(NAMED) {
        text += &format!(", and {more} more");
    }
    if let Some(error) = census.errors.last() {
        text += &format!(". A failure: {error}");
    }
    text
}

/// Brings every delay, retry and expiry in the database forward by `duration`, as if that time had passed.
///
/// Clocks do not change. A retry that is scheduled afterwards waits its full time, so each retry
/// takes one `advance` and one [`run_until_idle`]. Over 100 years is an [`Error::InvalidInput`].
pub async fn advance(queue: &Queue, duration: Duration) -> Result<(), Error> {
    limits::check_duration("the time to advance by", duration, Duration::ZERO)?;
    queue.subscriptions.instance.store.bring_forward(duration).await?;
    queue.subscriptions.wake();
    Ok(())
}
