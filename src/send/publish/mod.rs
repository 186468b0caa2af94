//! Sending with no transaction at hand.

mod shared_commit;
mod waiting;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::outgoing::{Options, option_methods};
use super::tx::Target;
use super::{Outbox, Outgoing, Tx};
use crate::store::Draft;
use crate::{Encode, Error, Sent, Topic, telemetry};
pub(super) use waiting::Publishing;
use waiting::Reply;

/// How often a transaction is run that keeps losing to deadlocks.
const ATTEMPTS: usize = 5;

/// One message that commits by itself. Set any options, then `.await` it.
#[must_use = "nothing is sent until this is awaited"]
pub struct PublishBuilder {
    outbox: Arc<Outbox>,
    topic: Result<Cow<'static, str>, Error>,
    options: Options,
}

impl PublishBuilder {
    pub(crate) fn new<T: Encode>(outbox: Arc<Outbox>, topic: &Topic<T>, payload: &T) -> Self {
        Self { outbox, topic: topic.checked(), options: Outgoing::new(payload).options }
    }

    option_methods!();
}

impl IntoFuture for PublishBuilder {
    type Output = Result<Sent, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (outbox, topic) = (self.outbox, self.topic?);
            let span = telemetry::producer("send", &topic);
            telemetry::sending(span, std::slice::from_ref, publish(outbox, topic, self.options))
                .await
        })
    }
}

async fn publish(
    outbox: Arc<Outbox>,
    topic: Cow<'static, str>,
    options: Options,
) -> Result<Sent, Error> {
    let draft = outbox.draft(&topic, options)?;
    // A shared commit would span shards, and would not check the shard key.
    if draft.content.shard_key.is_some() && outbox.store.is_sharded() {
        return alone(&outbox, &topic, draft).await;
    }
    // With no other publish under way, an idle connection of the pool is quicker than opening one of ours.
    if let Some(_turn) = outbox.publishing.lone_turn(&outbox.store) {
        return alone(&outbox, &topic, draft).await;
    }
    match outbox.share_commit(topic, draft).await {
        Reply::Sent(sent) => Ok(sent),
        Reply::Alone(topic, draft) => alone(&outbox, &topic, *draft).await,
        Reply::Unknown(error) => Err(Error::CommitUnknown(error)),
    }
}

/// In a transaction of its own, on the application's pool.
async fn alone(outbox: &Arc<Outbox>, topic: &str, draft: Draft) -> Result<Sent, Error> {
    // When the holder of a key rolls back, InnoDB makes all but one of its waiters lose a deadlock.
    let repeats = if draft.content.dedup_key.is_some() { ATTEMPTS - 1 } else { 0 };
    for _ in 0..repeats {
        match commit(outbox, topic, draft.clone()).await {
            Err(Error::TransactionLost(Some(error))) if is_deadlock(&error) => {}
            result => return result,
        }
    }
    commit(outbox, topic, draft).await
}

async fn commit(outbox: &Arc<Outbox>, topic: &str, draft: Draft) -> Result<Sent, Error> {
    let mut tx = Tx::begin(outbox.clone(), None).await?;
    let mut sent = outbox.insert(Target::Ours(&mut tx), topic, vec![draft]).await?;
    tx.commit().await?;
    Ok(sent.pop().ok_or(sqlx::Error::RowNotFound)?)
}

fn is_deadlock(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|state| state == "40001")
}

impl fmt::Debug for PublishBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublishBuilder").field("topic", &self.topic).finish_non_exhaustive()
    }
}
