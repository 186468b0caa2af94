//! The heartbeat of each instance that has registered schedules, and which ones it holds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::store::sql::{NOW, NOW_MICROS, datetime, execute, fetch_and_last, get, literal, micros};
use crate::store::{Error, Result, Store};
use crate::time::Micros;

/// Orders registrations. It is the time in microseconds, raised above every rank that is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Rank(pub(crate) i64);

/// By the schedule's name.
pub(crate) type Ranks = BTreeMap<String, Rank>;

/// Another instance's row of `mq_scheduler`.
#[derive(Debug)]
pub(crate) struct Peer {
    pub(crate) id: u64,
    pub(crate) beat_at: Micros,
    /// How long its heartbeat may stand still.
    pub(crate) timeout: Duration,
    pub(crate) ranks: Ranks,
}

impl Store {
    pub(crate) async fn next_rank(&self) -> Result<Rank> {
        let sql = &format!(
            "SELECT GREATEST(COALESCE(MAX(top_rank), 0) + 1, {NOW_MICROS}) FROM mq_scheduler"
        );
        let (_, rank) = self.work.insist(|conn| Box::pin(fetch_and_last(conn, sql))).await?;
        Ok(Rank(rank))
    }

    /// Writes an instance's heartbeat. It writes the whole row, so that a lost one comes back.
    pub(crate) async fn announce_scheduler(
        &self,
        instance: u64,
        timeout: Duration,
        ranks: &Ranks,
    ) -> Result<()> {
        let sql = &format!(
            "INSERT INTO mq_scheduler (id, beat_at, timeout_ms, top_rank, ranks)
            VALUES ({instance}, {NOW}, {timeout}, {top}, {ranks}) ON DUPLICATE KEY UPDATE
                beat_at = VALUES(beat_at), top_rank = VALUES(top_rank), ranks = VALUES(ranks)",
            timeout = timeout.as_millis(),
            top = ranks.values().max().map_or(0, |rank| rank.0),
            ranks = literal(serde_json::to_vec(ranks).map_err(Error::unexpected)?),
        );
        self.work.insist(|conn| Box::pin(execute(conn, sql))).await.map(drop)
    }

    /// Their ranks can be large, and are left empty unless `with_ranks`.
    pub(crate) async fn other_schedulers(
        &self,
        instance: u64,
        with_ranks: bool,
    ) -> Result<Vec<Peer>> {
        let sql = format!(
            "SELECT id, {beat_at} AS beat_us, timeout_ms, IF({with_ranks}, ranks, '{{}}') AS held
            FROM mq_scheduler WHERE id <> {instance}",
            beat_at = micros("beat_at"),
        );
        let read = |row| {
            Ok(Peer {
                id: get(row, "id")?,
                beat_at: Micros(get(row, "beat_us")?),
                timeout: Duration::from_millis(get(row, "timeout_ms")?),
                ranks: serde_json::from_slice(get(row, "held")?).unwrap_or_default(),
            })
        };
        self.work.fetch(sql).await?.iter().map(read).collect()
    }

    /// Deletes an instance's row. With `beat_at`, only if it has written no heartbeat since that one.
    pub(crate) async fn retire_scheduler(
        &self,
        instance: u64,
        beat_at: Option<Micros>,
    ) -> Result<()> {
        let silent = beat_at.map_or("TRUE".into(), |at| format!("beat_at = '{}'", datetime(at)));
        let sql = format!("DELETE FROM mq_scheduler WHERE id = {instance} AND {silent}");
        self.work.execute(sql).await.map(drop)
    }
}
