//! The queue's own transaction, and what else `send` accepts.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{MySql, MySqlConnection, Transaction};

use super::inherit::{Inherited, Listing};
use super::{HandlerTx, Outbox, TxOutcome};
use crate::finish::to_the_end;
use crate::store::{PooledTx, Store};
use crate::wake::Handoff;
use crate::{Error, Failure};

/// A transaction that hands its messages to this instance's handlers the moment it commits.
///
/// It derefs to [`MySqlConnection`], as sqlx's does: pass `&mut *tx` to a query. Dropping it rolls
/// it back, and its connection returns to the pool clean or not at all.
#[must_use = "a transaction that is dropped rolls back"]
pub struct Tx {
    /// Before `pooled`, so that it is dropped first.
    listing: Option<Listing>,
    /// Boxed, so that the connection keeps its address.
    pooled: Box<PooledTx>,
    state: State,
    /// One for each message that its commit marks done. Empty unless a handler began it.
    handler_txs: Vec<Arc<HandlerTx>>,
    pub(super) outbox: Arc<Outbox>,
    pub(super) handoffs: Vec<Handoff>,
    /// How many messages were sent to each topic.
    pub(super) sent: BTreeMap<String, usize>,
    /// In a mutex only so that `Tx` is `Sync`.
    hooks: Mutex<Vec<BoxFuture<'static, ()>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The server is known to have it open, and the caller has run nothing on it since.
    Alive,
    /// The caller may have swallowed an error that rolled it back.
    Lent,
    /// It cannot commit, because a send in it failed or was dropped halfway.
    Lost,
}

impl Tx {
    pub(crate) async fn begin(
        outbox: Arc<Outbox>,
        handler_txs: impl IntoIterator<Item = Arc<HandlerTx>>,
    ) -> Result<Self, Error> {
        let handler_txs = Vec::from_iter(handler_txs);
        let claims = handler_txs.iter().filter_map(|it| it.claim.clone()).collect();
        let pooled = Box::new(outbox.store.begin(claims).await?);
        handler_txs.iter().for_each(|it| it.record(TxOutcome::Unfinished));
        Ok(Self {
            pooled,
            state: State::Alive,
            handler_txs,
            outbox,
            listing: None,
            handoffs: Vec::new(),
            sent: BTreeMap::new(),
            hooks: Mutex::default(),
        })
    }

    /// Lends the transaction to code that wants sqlx's.
    ///
    /// Messages sent through the loan are found by the scan, a few milliseconds later.
    pub fn as_sqlx(&mut self) -> &mut Transaction<'static, MySql> {
        if self.state == State::Alive {
            self.state = State::Lent;
        }
        &mut self.pooled
    }

    /// Runs `hook` after a successful commit: at most once, and never after a rollback.
    ///
    /// `commit` awaits the hooks in order, once the connection is free. A panic in one is logged.
    /// A crash can skip them, so send a message for anything that must happen.
    pub fn after_commit<F, Fut>(&mut self, hook: F)
    where
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.hooks.get_mut().push(Box::pin(async move { hook().await }));
    }

    /// Commits. Once polled, it finishes even if its future is dropped.
    ///
    /// # Errors
    ///
    /// - [`Error::TransactionLost`] if the server has rolled back, as after a deadlock whose error
    ///   was ignored. sqlx's own `commit` would return `Ok`.
    /// - [`Error::CommitUnknown`] if no answer came, or the server stepped down during the commit.
    /// - [`Error::ClaimLost`] if it is a handler's, and one of its messages is no longer that handler's.
    /// - [`Error::AlreadySettled`] if another of that handler's transactions has committed.
    pub async fn commit(self) -> Result<(), Error> {
        if self.state == State::Lost {
            return Err(Error::TransactionLost(None));
        }
        let alive = self.is_alive();
        to_the_end(async move {
            drop(self.listing);
            let committed = self.outbox.store.commit(*self.pooled, alive).await;
            if committed.is_ok() {
                self.handler_txs.iter().for_each(|it| it.record(TxOutcome::Committed));
            } else if self.handler_txs.iter().any(|it| it.outcome() == TxOutcome::Committed) {
                return Err(Error::AlreadySettled);
            }
            committed?;
            self.sent.iter().for_each(|(topic, messages)| self.outbox.note_sent(topic, *messages));
            Handoff::deliver(self.handoffs);
            for hook in self.hooks.into_inner() {
                if let Err(panic) = AssertUnwindSafe(hook).catch_unwind().await {
                    let reason = Failure::from_panic(&*panic).reason;
                    tracing::error!(?reason, "an after-commit hook panicked");
                }
            }
            Ok(())
        })
        .await
    }

    /// Commits a handler's transaction with these statements, and leaves its message running.
    #[cfg(feature = "workflow")]
    pub(crate) async fn commit_keeping_claim(mut self, statements: String) -> Result<(), Error> {
        self.pooled.keeping_claim = Some(statements);
        self.commit().await
    }

    /// Rolls back, so nothing is sent and no hook runs.
    pub async fn rollback(self) -> Result<(), Error> {
        self.handler_txs.iter().for_each(|it| it.record(TxOutcome::Unused));
        if self.state == State::Lost {
            // A dropped send may have left the connection unable to answer. Dropping it sees to that.
            return Ok(());
        }
        drop(self.listing);
        to_the_end(self.pooled.rollback()).await
    }

    /// Has the messages that are sent in it inherit this tenant. They also inherit the shard key of the
    /// messages that it settles, if all of those have the same one.
    pub(crate) fn inheriting(mut self, tenant: Option<String>) -> Self {
        let mut keys = self.handler_txs.iter().map(|it| it.claim.as_ref()?.shard_key.as_ref());
        let shard_key = keys.next().flatten().filter(|first| keys.all(|key| key == Some(first)));
        let (tenant, shard_key) = (tenant.map(String::into_bytes), shard_key.cloned());
        self.listing = Inherited { tenant, shard_key }.list(&self);
        self
    }

    pub(super) fn is_alive(&self) -> bool {
        self.state == State::Alive
    }

    /// Counts the transaction as lost until `finish_write`, so half of a write can never commit.
    pub(super) fn start_write(&mut self) -> Result<(&Store, &mut MySqlConnection), Error> {
        match std::mem::replace(&mut self.state, State::Lost) {
            State::Lost => Err(Error::TransactionLost(None)),
            _ => Ok((&self.outbox.store, &mut self.pooled)),
        }
    }

    pub(super) fn finish_write<T>(&mut self, result: Result<T, Error>) -> Result<T, Error> {
        let value = result.map_err(|error| match error {
            Error::Database(error) => Error::TransactionLost(Some(error)),
            error => error,
        })?;
        self.state = State::Alive;
        Ok(value)
    }
}

impl Deref for Tx {
    type Target = MySqlConnection;

    fn deref(&self) -> &MySqlConnection {
        &self.pooled
    }
}

impl DerefMut for Tx {
    fn deref_mut(&mut self) -> &mut MySqlConnection {
        self.as_sqlx()
    }
}

impl AsMut<MySqlConnection> for Tx {
    fn as_mut(&mut self) -> &mut MySqlConnection {
        self
    }
}

impl fmt::Debug for Tx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").field("state", &self.state).finish_non_exhaustive()
    }
}

/// What a message can be sent in: a [`Tx`], a sqlx [`Transaction`], or the connection of either.
///
/// A pool does not compile, because the message would not share the fate of your writes:
///
/// ```compile_fail,E0277
/// # async fn f(queue: reliable_mq::Queue, mut pool: sqlx::MySqlPool) {
/// queue.send(&mut pool, &reliable_mq::Topic::new("t"), &1).await;
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "a message is sent inside a transaction, and `{Self}` is not one",
    note = "begin one with `queue.begin().await?` or `pool.begin().await?`, and pass `&mut tx`",
    note = "with no transaction at hand, call `queue.publish(&TOPIC, &payload)`"
)]
pub trait InTransaction: Send {
    #[doc(hidden)]
    fn target(&mut self) -> Target<'_>;
}

/// Cannot be named outside the crate, which seals [`InTransaction`].
#[derive(Debug)]
#[allow(unreachable_pub)]
pub enum Target<'a> {
    Ours(&'a mut Tx),
    Plain(&'a mut MySqlConnection),
}

impl InTransaction for Tx {
    fn target(&mut self) -> Target<'_> {
        Target::Ours(self)
    }
}

impl InTransaction for Transaction<'_, MySql> {
    fn target(&mut self) -> Target<'_> {
        Target::Plain(self)
    }
}

impl InTransaction for MySqlConnection {
    fn target(&mut self) -> Target<'_> {
        Target::Plain(self)
    }
}

impl InTransaction for PoolConnection<MySql> {
    fn target(&mut self) -> Target<'_> {
        Target::Plain(self)
    }
}

impl<T: InTransaction> InTransaction for &mut T {
    fn target(&mut self) -> Target<'_> {
        T::target(self)
    }
}
