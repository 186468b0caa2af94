//! Heartbeats, and the claims of instances that have none.

use std::time::Duration;

use super::sql::{NOW, execute, fetch, get, list, literal, micros};
use super::writers::{THIS_SERVER, elsewhere};
use super::{Counts, Fence, GroupId, Kind, Result, Rivals, Store};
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

/// What one group did in one instance since the last heartbeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) done: u64,
    pub(crate) failed: u64,
    pub(crate) lag: Duration,
}

impl Store {
    /// Adds to this minute's statistics.
    pub(crate) async fn add_tallies(&self, tallies: &[(GroupId, Tally)]) -> Result<()> {
        let mut tallies = tallies.to_vec();
        // In one order, so that two instances cannot deadlock.
        tallies.sort_unstable_by_key(|(group, _)| *group);
        let minute = format!("DATE_FORMAT({NOW}, '%Y-%m-%d %H:%i:00')");
        let row = |(group, Tally { done, failed, lag }): &(GroupId, Tally)| {
            format!("({minute}, {}, {done}, {failed}, {})", group.0, lag.as_millis())
        };
        let sql = format!(
            "INSERT INTO mq_minute (minute, group_id, done, failed, lag_ms) VALUES {}
            ON DUPLICATE KEY UPDATE done = done + VALUES(done), failed = failed + VALUES(failed),
                lag_ms = GREATEST(lag_ms, VALUES(lag_ms))",
            list(tallies.iter().map(row))
        );
        self.work.run(|conn| Box::pin(execute(conn, sql))).await.map(drop)
    }

    /// Writes a heartbeat, and shows `rivals` those that went through other servers.
    pub(crate) async fn beat(
        &self,
        instance: u64,
        groups: &[GroupId],
        lasts: Duration,
        rivals: &mut Rivals,
    ) -> Result<()> {
        let host: String = gethostname::gethostname().to_string_lossy().chars().take(255).collect();
        let expiry = format!("{NOW} + INTERVAL {} MICROSECOND", Micros::span(lasts));
        let sql = format!(
            "INSERT INTO mq_instance (id, host, pid, server, group_ids, expires_at)
            VALUES ({instance}, {host}, {pid}, {THIS_SERVER}, '[{groups}]', {expiry})
            ON DUPLICATE KEY UPDATE server = VALUES(server), group_ids = VALUES(group_ids), expires_at = {expiry};
            {elsewhere}",
            elsewhere = elsewhere(),
            groups = list(groups.iter().map(|group| group.0)),
            host = literal(host),
            pid = std::process::id(),
        );
        rivals.observe(&self.heartbeat.run(|conn| Box::pin(fetch(conn, sql))).await?)?;
        let Some(complaint) = rivals.complaint() else { return Ok(()) };
        // We may be the ones who were left on a former writer.
        self.heartbeat.start_over();
        Err(super::Error::SecondWriter(complaint))
    }

    pub(crate) async fn retire(&self, instance: u64) -> Result<()> {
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
    ) -> Result<Vec<Stray>> {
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

    /// Drops old statistics, and old heartbeats, for which a missing row means the same.
    pub(crate) async fn forget_old(&self) -> Result<()> {
        let sql = format!(
            "DELETE FROM mq_instance WHERE expires_at < {NOW} - INTERVAL 1 HOUR LIMIT 1000;
            DELETE FROM mq_minute WHERE minute < {NOW} - INTERVAL 25 HOUR LIMIT 10000"
        );
        self.work.run(|conn| Box::pin(execute(conn, sql))).await.map(drop)
    }
}
