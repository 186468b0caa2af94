//! Which feed of a broker queue is the active one, and the transactions in which it stores.

use std::time::Duration;

use async_trait::async_trait;
use sqlx::{Connection, MySqlConnection};

use crate::store::connections::Connections;
use crate::store::sql::{execute, get, literal};
use crate::store::{Error, Result, Store};

const BATCH_DEADLINE: Duration = Duration::from_secs(60);

/// A row of `mq_feed`. The default is for a queue that has had no feed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ActiveFeed {
    /// 0 if the last feed closed its connection and said so.
    pub(crate) token: u64,
    pub(crate) renewals: u64,
    /// Of its connection to the broker.
    pub(crate) heartbeat_seconds: u16,
}

/// What a feed writes in one transaction.
#[async_trait]
pub(crate) trait FeedWrites: Sync {
    type Output: Send;

    async fn write(&self, conn: &mut MySqlConnection) -> Result<Self::Output, crate::Error>;
}

/// One feed's access to its row of `mq_feed`.
#[derive(Debug)]
pub(crate) struct FeedRow {
    /// The bridge, the queue and the topic, as literals.
    key: [String; 3],
    /// Not from the application's pool. The server ends one of ours soon after its process freezes,
    /// which frees the deduplication keys that the next feed needs.
    batches: Connections,
}

impl FeedRow {
    pub(crate) fn new(store: &Store, bridge: &str, queue: &str, topic: &str) -> Self {
        Self {
            key: [bridge, queue, topic].map(literal),
            batches: store.work.sibling(None, BATCH_DEADLINE),
        }
    }

    fn condition(&self) -> String {
        let [bridge, queue, topic] = &self.key;
        format!("bridge = {bridge} AND queue = {queue} AND topic = {topic}")
    }

    /// Matches no row once another feed has taken over.
    fn renewal(&self, token: u64) -> String {
        let row = self.condition();
        format!("UPDATE mq_feed SET renewals = renewals + 1 WHERE {row} AND token = {token}")
    }

    pub(crate) async fn read(&self, store: &Store) -> Result<ActiveFeed> {
        let row = self.condition();
        let sql = format!("SELECT token, renewals, heartbeat_s FROM mq_feed WHERE {row}");
        let rows = store.work.fetch(sql).await?;
        let Some(row) = rows.first() else { return Ok(ActiveFeed::default()) };
        Ok(ActiveFeed {
            token: get(row, "token")?,
            renewals: get(row, "renewals")?,
            heartbeat_seconds: get(row, "heartbeat_s")?,
        })
    }

    /// Makes `token` the active feed if the row is still as it was `seen`. Returns whether it was.
    pub(crate) async fn take(
        &self,
        store: &Store,
        seen: ActiveFeed,
        token: u64,
        heartbeat_seconds: u16,
    ) -> Result<bool> {
        let sql = if seen == ActiveFeed::default() {
            format!(
                "INSERT IGNORE INTO mq_feed (bridge, queue, topic, token, renewals, heartbeat_s)
                VALUES ({}, {token}, 1, {heartbeat_seconds})",
                self.key.join(", "),
            )
        } else {
            format!(
                "UPDATE mq_feed SET token = {token}, renewals = renewals + 1, heartbeat_s = {heartbeat_seconds}
                WHERE {} AND token = {} AND renewals = {}",
                self.condition(),
                seen.token,
                seen.renewals,
            )
        };
        Ok(store.work.execute(sql).await? == 1)
    }

    /// Returns whether `token` is still the active feed.
    pub(crate) async fn renew(&self, store: &Store, token: u64) -> Result<bool> {
        Ok(store.work.execute(self.renewal(token)).await? == 1)
    }

    pub(crate) async fn release(&self, store: &Store, token: u64) -> Result<()> {
        let sql =
            format!("UPDATE mq_feed SET token = 0 WHERE {} AND token = {token}", self.condition());
        self.batches.close_idle().await;
        store.work.execute(sql).await.map(drop)
    }

    /// Commits the writes only if `token` is still the active feed.
    pub(crate) async fn commit<W: FeedWrites>(&self, token: u64, writes: &W) -> Result<W::Output> {
        let work = self.batches.run(|conn| {
            Box::pin(async move {
                let mut tx = conn.begin().await?;
                let output = writes.write(&mut tx).await.map_err(|error| match error {
                    crate::Error::Database(error) | crate::Error::TransactionLost(Some(error)) => {
                        Error::Sql(error)
                    }
                    other => Error::unexpected(other),
                })?;
                if execute(&mut tx, self.renewal(token)).await? != 1 {
                    return Err(Error::unexpected("another feed has taken over"));
                }
                tx.commit().await?;
                Ok(output)
            })
        });
        work.await
    }
}
