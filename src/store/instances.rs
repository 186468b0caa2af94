//! Heartbeats, and the claims of instances that have none.

use std::time::Duration;

use super::sql::{NOW, execute, fetch, get, list, literal, micros};
use super::{Counts, Fence, GroupId, Kind, Store};
use crate::time::Micros;

/// A claimed row that may have nobody working on it.
#[derive(Debug)]
pub(crate) struct Stray {
    pub(crate) fence: Fence,
    pub(crate) group: GroupId,
    pub(crate) owner: u64,
    pub(crate) counts: Counts,
    pub(crate) execute_at: Micros,
    pub(crate) bytes: usize,
    pub(crate) ordered: bool,
    /// The claim is for its dead-letter callback.
    pub(crate) dead: bool,
}

impl Store {
    pub(crate) async fn beat(&self, instance: u64, lasts: Duration) -> sqlx::Result<()> {
        let host: String = gethostname::gethostname().to_string_lossy().chars().take(255).collect();
        let expiry = format!("{NOW} + INTERVAL {} MICROSECOND", Micros::span(lasts));
        let sql = format!(
            "INSERT INTO mq_instance (id, host, pid, expires_at) VALUES ({instance}, {host}, {pid}, {expiry})
            ON DUPLICATE KEY UPDATE expires_at = {expiry}",
            host = literal(host),
            pid = std::process::id(),
        );
        self.heartbeat.run(|conn| Box::pin(execute(conn, sql))).await.map(drop)
    }

    pub(crate) async fn retire(&self, instance: u64) -> sqlx::Result<()> {
        let sql = format!("DELETE FROM mq_instance WHERE id = {instance}");
        self.heartbeat.run(|conn| Box::pin(execute(conn, sql))).await.map(drop)
    }

    /// Claims in these groups that `instance` does not hold by one of `held` tokens: its own, and,
    /// if `others`, those of any owner without a live heartbeat.
    pub(crate) async fn strays(
        &self,
        groups: &[GroupId],
        instance: u64,
        held: &[u64],
        others: bool,
        limit: usize,
    ) -> sqlx::Result<Vec<Stray>> {
        let sql = format!(
            "SELECT m.id, m.copy, m.token, m.group_id, m.owner, {due}, m.size, m.status = 3, m.holds_key,
                {counts}
            FROM mq_group g STRAIGHT_JOIN mq_message m FORCE INDEX (by_lane)
                ON m.topic = g.topic AND m.lane = g.id * 16 + {running}
            LEFT JOIN mq_instance i ON i.id = m.owner AND i.expires_at > {NOW}
            WHERE g.id IN ({groups})
                AND IF(m.owner = {instance}, m.token NOT IN ({held}), {others} AND i.id IS NULL)
            LIMIT {limit}",
            due = micros("m.execute_at"),
            counts = Counts::COLUMNS,
            running = Kind::Running,
            groups = list(groups.iter().map(|group| group.0).chain([0])),
            held = list(held.iter().chain([&0])),
        );
        let rows = self.work.run(|conn| Box::pin(fetch(conn, sql))).await?;
        let read = |row| {
            Ok(Stray {
                fence: Fence::read(row)?,
                group: GroupId(get(row, 3)?),
                owner: get(row, 4)?,
                execute_at: Micros(get(row, 5)?),
                bytes: get::<u32>(row, 6)? as usize,
                dead: get::<u8>(row, 7)? == 1,
                ordered: get::<u8>(row, 8)? == 1,
                counts: Counts::read(row, 9)?,
            })
        };
        rows.iter().map(read).collect()
    }

    /// A missing row means the same as an expired one, so this only keeps the table small.
    pub(crate) async fn forget_instances(&self) -> sqlx::Result<()> {
        let sql = format!(
            "DELETE FROM mq_instance WHERE expires_at < {NOW} - INTERVAL 1 HOUR LIMIT 1000"
        );
        self.work.run(|conn| Box::pin(execute(conn, sql))).await.map(drop)
    }
}
