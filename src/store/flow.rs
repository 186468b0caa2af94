//! Limits that hold for a group over all instances: a rate, and a number of claims.
//!
//! A limited claim first locks the group's row in `mq_limit`, and takes no more than that allows.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::MySqlConnection;

use super::sql::{NOW_MICROS, execute, fetch, fetch_and_last, get, literal};
use super::{GroupId, Kind, Lane, Position, Result, Store};
use crate::time::Micros;

/// At a high rate, permits are gathered for this long and taken in one claim.
const SHORTEST_WAIT: Duration = Duration::from_millis(10);
/// How soon to ask again for slots that other instances hold. Our own wake us.
const SLOTS_POLL: Duration = Duration::from_millis(100);
const LOCKED_POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Limits {
    /// So many messages in so long.
    pub(crate) rate: Option<(u32, Duration)>,
    pub(crate) concurrency: Option<u32>,
}

impl Limits {
    pub(crate) fn any(&self) -> bool {
        *self != Self::default()
    }
}

/// The state of a group's limits, with its row locked.
pub(super) struct Permits {
    group: GroupId,
    bucket: Option<Bucket>,
    /// No fewer than the group's claims.
    running: u64,
    pub(super) rows: usize,
}

/// A token bucket, kept as the time at which it is full again. Times are in nanoseconds.
#[derive(Clone, Copy, Debug)]
struct Bucket {
    period: i128,
    per_message: i128,
    full_at: i128,
    now: i128,
}

impl Bucket {
    fn new((count, period): (u32, Duration), full_at: Micros, now: Micros) -> Self {
        let per_message = (period.as_nanos() as i128 / i128::from(count.max(1))).max(1);
        let (period, now) = (per_message * i128::from(count), i128::from(now.0) * 1000);
        // Clamped, so that a clock that stepped back or a shorter period stalls nothing.
        Self {
            period,
            per_message,
            full_at: (i128::from(full_at.0) * 1000).clamp(now, now + period),
            now,
        }
    }

    fn free(&self) -> u64 {
        ((self.now + self.period - self.full_at) / self.per_message) as u64
    }

    fn next_in(&self) -> Duration {
        Duration::from_nanos(
            (self.full_at + self.per_message - self.period - self.now).max(0) as u64
        )
    }

    fn after(&self, messages: usize) -> Micros {
        Micros(((self.full_at + self.per_message * messages as i128 + 999) / 1000) as i64)
    }
}

/// Idle handlers may have all that is free. Claiming ahead may not touch the `reserve`, or it would
/// keep permits from instances that can use them now.
fn grant(free: u64, reserve: u64, idle: usize, wanted: usize) -> usize {
    (wanted as u64).min(free.min(idle as u64).max(free.saturating_sub(reserve))) as usize
}

/// Begins a transaction with permits for up to `wanted` rows, or says how long to wait instead.
pub(super) async fn begin_with_permits(
    conn: &mut MySqlConnection,
    lane: &Lane,
    group: GroupId,
    limits: Limits,
    (idle, wanted): (usize, usize),
) -> Result<Result<Permits, Duration>> {
    let sql = format!(
        "BEGIN; SELECT full_at, running FROM mq_limit WHERE group_id = {} FOR UPDATE SKIP LOCKED; SELECT {NOW_MICROS}",
        group.0
    );
    let (found, now) = fetch_and_last(conn, sql).await?;
    let Some(row) = found.first() else {
        execute(conn, "COMMIT").await?;
        // Usually it is only locked, but a row deleted by hand must not stop the group.
        let sql = format!("SELECT 1 FROM mq_limit WHERE group_id = {}", group.0);
        if fetch(conn, sql).await?.is_empty() {
            execute(conn, publish_sql(group, limits)).await?;
        }
        return Ok(Err(LOCKED_POLL));
    };
    let full_at = Micros(get(row, 0)?);
    let bucket = limits.rate.map(|rate| Bucket::new(rate, full_at, Micros(now)));
    let mut permits = Permits { group, bucket, running: get(row, 1)?, rows: wanted };
    let mut wait = SLOTS_POLL;

    if let Some((bucket, (count, _))) = bucket.zip(limits.rate) {
        permits.rows = grant(bucket.free(), u64::from(count - count / 10), idle, wanted);
        if bucket.free() == 0 {
            wait = bucket.next_in().max(SHORTEST_WAIT);
        }
    }
    if let Some(limit) = limits.concurrency.map(u64::from)
        && permits.rows > 0
    {
        // Settles do not lower the figure, so it is counted again when it gets in the way.
        if permits.running.saturating_add(permits.rows as u64) > limit / 2 {
            permits.running = count_running(conn, lane, group, limit).await?;
        }
        permits.rows =
            grant(limit.saturating_sub(permits.running), limit - limit / 2, idle, permits.rows);
    }
    if permits.rows == 0 {
        let clamped = bucket.is_some_and(|bucket| bucket.after(0) < full_at);
        execute(conn, if clamped { permits.spend(0) + "; COMMIT" } else { "COMMIT".into() })
            .await?;
        return Ok(Err(wait));
    }
    Ok(Ok(permits))
}

/// Under a global concurrency a claim is brief or goes to the running lane. One snapshot counts both.
async fn count_running(
    conn: &mut MySqlConnection,
    lane: &Lane,
    group: GroupId,
    most: u64,
) -> Result<u64> {
    let entries = Lane::new(&lane.topic, group, Kind::Running).entries(Position::HEAD);
    let sql = format!(
        "SELECT CAST((SELECT COUNT(*) FROM (SELECT 1 {entries} AND status = 1 LIMIT {most}) running)
            + (SELECT COALESCE(SUM(unwritten), 0) FROM mq_claim WHERE topic = {topic} AND group_id = {group})
            AS UNSIGNED)",
        topic = literal(&*lane.topic),
        group = group.0,
    );
    Ok(fetch_and_last(conn, sql).await?.1)
}

impl Permits {
    /// The statement that records `used` of them.
    pub(super) fn spend(&self, used: usize) -> String {
        format!(
            "UPDATE mq_limit SET full_at = {full_at}, running = {running} WHERE group_id = {group}",
            full_at =
                self.bucket.map_or("full_at".into(), |bucket| bucket.after(used).0.to_string()),
            running = self.running.saturating_add(used as u64),
            group = self.group.0,
        )
    }
}

/// `running` starts high, so that the first claim counts.
fn publish_sql(group: GroupId, limits: Limits) -> String {
    let number = |value: Option<i64>| value.map_or("NULL".into(), |value| value.to_string());
    let rate = number(limits.rate.map(|(count, _)| count.into()));
    let period = number(limits.rate.map(|(_, period)| Micros::span(period)));
    let (concurrency, group, unknown) =
        (number(limits.concurrency.map(i64::from)), group.0, u32::MAX);
    let set = format!(
        "rate = {rate}, period_us = {period}, concurrency = {concurrency}, running = {unknown}"
    );
    match limits.any() {
        true => format!(
            "INSERT INTO mq_limit SET group_id = {group}, {set} ON DUPLICATE KEY UPDATE {set}"
        ),
        false => format!("UPDATE mq_limit SET {set} WHERE group_id = {group}"),
    }
}

pub(super) async fn stored(
    conn: &mut MySqlConnection,
    condition: &str,
) -> Result<HashMap<GroupId, Limits>> {
    let read = |row| {
        let rate =
            get::<Option<u32>>(row, 1)?.zip(get::<Option<u64>>(row, 2)?.map(Duration::from_micros));
        Ok((GroupId(get(row, 0)?), Limits { rate, concurrency: get(row, 3)? }))
    };
    let sql =
        format!("SELECT group_id, rate, period_us, concurrency FROM mq_limit WHERE {condition}");
    fetch(conn, sql).await?.iter().map(read).collect()
}

impl Store {
    /// Records a subscription's limits, for the admin API to show.
    pub(crate) async fn publish_limits(&self, group: GroupId, limits: Limits) -> Result<()> {
        self.work
            .insist(|conn| {
                Box::pin(async move {
                    // Most starts change nothing, and must not wait for an instance that is claiming.
                    let stored = stored(conn, &format!("group_id = {}", group.0)).await?;
                    if stored.get(&group).copied().unwrap_or_default() != limits {
                        execute(conn, publish_sql(group, limits)).await?;
                    }
                    Ok(())
                })
            })
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_stretch_of_time_gets_more_than_its_share_and_one_burst() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..200 {
            let (count, period_us) = (rng.u32(1..500), rng.i64(1000..5_000_000));
            let rate = (count, Duration::from_micros(period_us as u64));
            let (mut now, mut full_at, mut taken) = (Micros(1 << 50), Micros(0), Vec::new());
            for _ in 0..100 {
                let bucket = Bucket::new(rate, full_at, now);
                assert_eq!(bucket.free() == 0, bucket.next_in() > Duration::ZERO);
                let rows = grant(bucket.free(), u64::from(count), rng.usize(0..600), 1000);
                full_at = bucket.after(rows);
                taken.push((now.0, rows as i64));
                now.0 += rng.i64(0..period_us) * rng.i64(0..3) / 2;
            }
            assert!(taken.iter().map(|(_, rows)| rows).sum::<i64>() > i64::from(count) * 5);
            for first in 0..taken.len() {
                let mut rows = 0;
                for (at, more) in &taken[first..] {
                    rows += more;
                    let share = (at - taken[first].0) * i64::from(count) / period_us;
                    assert!(rows <= share + i64::from(count) + 1);
                }
            }
        }
    }
}
