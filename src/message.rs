//! What handlers and dead-letter callbacks receive.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::BoxFuture;

use crate::send::HandlerTx;
use crate::stopping::Stop;
use crate::{CodecError, Decode, Error, Headers, Stopping, Tx};

/// The header in which a schedule's message carries its tick.
pub(crate) const SCHEDULED_AT: &str = "scheduled-at";

/// One delivery of a message to a group.
#[derive(Debug)]
#[non_exhaustive]
pub struct Message<T> {
    /// What was sent.
    pub payload: T,
    /// The id that `send` returned, in every group and on every retry.
    pub id: u64,
    /// The topic's name.
    pub topic: String,
    /// The group's name.
    pub group: String,
    /// Retries used so far: 0 on the first run.
    pub retry_count: u32,
    /// The deduplication key, if it was sent with one.
    pub dedup_key: Option<String>,
    /// The ordering key, if it was sent with one.
    pub ordering_key: Option<String>,
    /// The tenant, if it was sent with one.
    pub tenant: Option<String>,
    /// The headers that it was sent with.
    pub headers: Headers,
    /// When it was sent, by the database's clock.
    pub created_at: SystemTime,
    /// When this run fell due, by the database's clock.
    pub execute_at: SystemTime,
    /// `None` in one that a test made up without a database.
    pub(crate) handler_tx: Option<Arc<HandlerTx>>,
    pub(crate) last_attempt: bool,
    pub(crate) stop: Arc<Stop>,
}

impl<T> Message<T> {
    /// The tick that a schedule sent it for, which stays the same on every retry.
    pub fn scheduled_at(&self) -> Option<SystemTime> {
        humantime_serde::re::humantime::parse_rfc3339(self.headers.get(SCHEDULED_AT)?).ok()
    }

    /// Whether a failure of this run makes the message a dead letter.
    pub fn is_last_attempt(&self) -> bool {
        self.last_attempt
    }

    /// Completes when the handler should stop, some time before it is cancelled: at a shutdown,
    /// near its timeout, when an operator cancels the message, or when its claim is lost.
    ///
    /// An error that the handler returns after it has heard this counts as the cancellation would
    /// have, so only a timeout uses a retry. `Ok` still marks the message done.
    pub fn stopping(&self) -> Stopping {
        Stopping::new(&self.stop)
    }

    /// Begins a transaction whose commit also marks this message done.
    ///
    /// Its writes, and any messages sent in it, therefore happen exactly once. The commit fails and
    /// writes nothing if the claim was lost or the server rolled the transaction back. After a
    /// commit the message stays done, whatever the handler returns. Returning `Ok` with the
    /// transaction neither committed nor rolled back is a failure.
    ///
    /// A message that is sent in it gets this one's tenant, unless it names another.
    pub fn begin(&self) -> impl Future<Output = Result<Tx, Error>> + Send + use<T> {
        Self::begin_all([self])
    }

    /// As [`begin`](Self::begin), for a batch: the commit marks all these messages done, or none.
    ///
    /// They may be only some of the batch. Those of [one ordering key](crate::SubscribeBuilder::many_per_key)
    /// must leave out no earlier one that is not committed yet, or it is an [`Error::InvalidInput`].
    /// A message that is sent in it gets their tenant only if they all have the same.
    pub fn begin_all<'a, I>(messages: I) -> BoxFuture<'static, Result<Tx, Error>>
    where
        I: IntoIterator<Item = &'a Self>,
        T: 'a,
    {
        let messages: Vec<&Self> = messages.into_iter().collect();
        let handler_txs = messages.iter().map(|it| it.handler_tx.clone()).collect();
        let tenant = messages.first().and_then(|first| first.tenant.clone());
        let tenant = tenant.filter(|_| messages.windows(2).all(|it| it[0].tenant == it[1].tenant));
        Box::pin(async move { Ok(Tx::settling(handler_txs).await?.inheriting(tenant)) })
    }
}

impl Message<Vec<u8>> {
    pub(crate) fn decode<T: Decode>(self) -> Result<Message<T>, CodecError> {
        Ok(Message {
            payload: T::from_payload(self.payload)?,
            id: self.id,
            topic: self.topic,
            group: self.group,
            retry_count: self.retry_count,
            dedup_key: self.dedup_key,
            ordering_key: self.ordering_key,
            tenant: self.tenant,
            headers: self.headers,
            created_at: self.created_at,
            execute_at: self.execute_at,
            handler_tx: self.handler_tx,
            last_attempt: self.last_attempt,
            stop: self.stop,
        })
    }
}

/// A message that a group has given up on. It stays in the table with status 3.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The stored bytes, because failing to decode them may be why it died.
    pub payload: Vec<u8>,
    /// The last failure, with its causes.
    pub reason: String,
    /// The id that `send` returned.
    pub id: u64,
    /// The topic's name.
    pub topic: String,
    /// The group's name.
    pub group: String,
    /// Retries that were used.
    pub retry_count: u32,
    /// The deduplication key, if it was sent with one.
    pub dedup_key: Option<String>,
    /// The ordering key, if it was sent with one.
    pub ordering_key: Option<String>,
    /// The tenant, if it was sent with one.
    pub tenant: Option<String>,
    /// The headers that it was sent with, or none if they cannot be read.
    pub headers: Headers,
    /// When it was sent, by the database's clock.
    pub created_at: SystemTime,
}

impl<T> From<&Message<T>> for crate::Delivery {
    fn from(message: &Message<T>) -> Self {
        Self {
            id: message.id,
            topic: message.topic.clone(),
            group: message.group.clone(),
            retry_count: message.retry_count,
            dedup_key: message.dedup_key.clone(),
            ordering_key: message.ordering_key.clone(),
            tenant: message.tenant.clone(),
            headers: message.headers.clone(),
            created_at: message.created_at,
            last_attempt: message.is_last_attempt(),
        }
    }
}
