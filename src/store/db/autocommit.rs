//! Turning autocommit off for a handler's transaction, in a way that any proxy in between leaves alone.
//!
//! With autocommit off, what a handler writes after a swallowed deadlock stays uncommitted. But a proxy
//! that has not seen the `SET` turns it on again, and that commits. So each way is tried out first.

use sqlx::{Connection, MySqlPool};

use super::connections::connect;
use super::sql::execute;
use super::vitess::in_transaction;
use crate::store::error::NO_SAVEPOINT;
use crate::store::{Error, Result};

/// Fails if the transaction that a handler was given has ended, by a rollback or a commit.
pub(super) const STILL_OPEN: &str = "RELEASE SAVEPOINT mq_handler";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Autocommit {
    /// After `START TRANSACTION`, so that a refusal leaves the connection as it was.
    OffInline,
    /// At the start of a packet, which is where a proxy looks. It is turned on again by one of its own.
    OffLeading,
    /// Nothing that a proxy sets can commit, but nothing holds back writes after a swallowed deadlock.
    #[default]
    On,
}

impl Autocommit {
    /// One packet. `start` is not used after a `SET`, where its failure would leave autocommit off.
    pub(super) fn begin(self, start: &str) -> String {
        let begin = match self {
            Self::OffInline => &format!("{start}; SET autocommit = 0"),
            Self::OffLeading => "SET autocommit = 0; START TRANSACTION",
            Self::On => start,
        };
        format!("{begin}; SAVEPOINT mq_handler")
    }

    pub(super) fn value(self) -> u8 {
        (self == Self::On).into()
    }

    /// Tries each way out. Refuses a proxy that ends even an ordinary transaction, since sends and claims use those.
    pub(super) async fn find(pool: &MySqlPool, on_vitess: bool) -> Result<Self> {
        if !Self::On.stays_open(pool, on_vitess).await? {
            return Err(Error::Refused(
                "a proxy commits transactions between their statements, as one that sets `autocommit` in \
                front of vtgate does: connect to vtgate or to the server itself"
                    .into(),
            ));
        }
        for way in [Self::OffInline, Self::OffLeading] {
            if way.stays_open(pool, on_vitess).await? {
                return Ok(way);
            }
        }
        Ok(Self::On)
    }

    /// Whether a transaction that begins in this way is still open at the next packet.
    async fn stays_open(self, pool: &MySqlPool, on_vitess: bool) -> Result<bool> {
        // A new connection, because a proxy can treat one differently once it has run a `SET`.
        let mut conn = connect(pool).await?;
        execute(&mut conn, self.begin("START TRANSACTION")).await?;
        let open = match execute(&mut conn, STILL_OPEN).await {
            Err(error) if error.number() == Some(NO_SAVEPOINT) => Ok(false),
            Ok(_) if on_vitess => in_transaction(&mut conn).await,
            result => result.map(|_| true),
        };
        let _ = conn.close().await;
        open
    }
}
