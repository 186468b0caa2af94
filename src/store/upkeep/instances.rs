//! This instance's row of `mq_instance`, which is its heartbeat.

use std::time::Duration;

use crate::store::db::writers::{THIS_SERVER, elsewhere};
use crate::store::sql::{NOW, get, list, literal, text};
use crate::store::{Error, GroupId, OtherWriters, Result, Store};
use crate::time::Micros;

impl Store {
    /// Writes a heartbeat, and tells `other_writers` of those that went through other servers.
    pub(crate) async fn beat(
        &self,
        groups: &[GroupId],
        lasts: Duration,
        other_writers: &mut OtherWriters,
    ) -> Result<()> {
        let host: String = gethostname::gethostname().to_string_lossy().chars().take(255).collect();
        let expiry = format!("{NOW} + INTERVAL {} MICROSECOND", Micros::span(lasts));
        let sql = format!(
            "INSERT INTO mq_instance (id, host, pid, server, group_ids, expires_at, timeout_ms)
            VALUES ({instance}, {host}, {pid}, {THIS_SERVER}, '[{groups}]', {expiry}, {timeout})
            ON DUPLICATE KEY UPDATE server = VALUES(server), group_ids = VALUES(group_ids), expires_at = {expiry};
            {elsewhere}",
            instance = self.instance,
            timeout = lasts.as_millis(),
            elsewhere = elsewhere(),
            groups = list(groups.iter().map(|group| group.0)),
            host = literal(host),
            pid = std::process::id(),
        );
        other_writers.observe(&self.heartbeat.fetch(sql).await?)?;
        let Some(problem) = other_writers.problem() else { return Ok(()) };
        // We may be the ones who were left on a former writer.
        self.heartbeat.start_over();
        Err(Error::SecondWriter(problem))
    }

    /// Must run on the runtime that wrote the heartbeats.
    pub(crate) async fn close_heartbeat(&self) {
        self.heartbeat.close_idle().await;
    }

    pub(crate) async fn retire(&self) -> Result<()> {
        let sql = format!("DELETE FROM mq_instance WHERE id = {}", self.instance);
        self.work.execute(sql).await.map(drop)
    }

    /// The other instances that have a heartbeat, each with the groups that it runs.
    pub(crate) async fn peers(&self) -> Result<Vec<(u64, Vec<GroupId>)>> {
        let sql = format!("SELECT id, group_ids FROM mq_instance WHERE id <> {}", self.instance);
        let read = |row| {
            let groups: Vec<u32> =
                serde_json::from_str(&text(row, "group_ids")?).unwrap_or_default();
            Ok((get(row, "id")?, groups.into_iter().map(GroupId).collect()))
        };
        self.work.fetch(sql).await?.iter().map(read).collect()
    }

    /// Drops old statistics, and old heartbeats, for which a missing row means the same.
    pub(crate) async fn forget_old(&self) -> Result<()> {
        let sql = format!(
            "DELETE FROM mq_instance WHERE expires_at < {NOW} - INTERVAL 1 HOUR LIMIT 1000;
            DELETE FROM mq_minute WHERE minute < {NOW} - INTERVAL 25 HOUR LIMIT 10000"
        );
        self.work.execute(sql).await.map(drop)
    }
}
