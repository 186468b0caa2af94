//! Limits that hold for a group over all instances: a rate, and a number of claims.
//!
//! A limited claim first locks the group's row in `mq_limit`, and takes no more than that allows.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::MySqlConnection;

use super::rate::{SlidingWindow, Started};
use crate::store::sql::{NOW_MICROS, execute, fetch, fetch_and_last, get, literal, text};
use crate::store::{GroupId, GroupRef, Lane, Position, Result, State, Store};
use crate::time::Micros;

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

/// What a claim asks of its group's limits.
#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(crate) limits: Limits,
    /// How many messages its handlers could start at once.
    pub(crate) idle: usize,
    /// For a rate: how soon the messages will start if at all, and what its earlier claims did.
    pub(crate) starts_within: Duration,
    pub(crate) started: Vec<Started>,
}

pub(super) enum Grant {
    Permits(Permits),
    Wait { wait: Duration, reported: bool },
    NoSuchGroup,
}

/// The state of a group's limits, with its row locked.
pub(crate) struct Permits {
    group: GroupId,
    window: Option<SlidingWindow>,
    /// No fewer than the group's claims.
    running: u64,
    pub(crate) rows: usize,
}

/// Begins a transaction with permits for up to `wanted` rows, or says why it has not.
pub(super) async fn begin(
    conn: &mut MySqlConnection,
    named: &GroupRef,
    by: &Request,
    wanted: usize,
) -> Result<Grant> {
    let (group, limits) = (named.id, by.limits);
    let current = format!("EXISTS (SELECT 1 FROM mq_group g WHERE {})", named.row());
    let sql = format!(
        "BEGIN; SELECT starts, running FROM mq_limit WHERE group_id = {} AND {current} FOR UPDATE SKIP LOCKED;
        SELECT {NOW_MICROS}",
        group.0
    );
    let (found, now) = fetch_and_last(conn, sql).await?;
    let Some(row) = found.first() else {
        let sql = format!(
            "COMMIT; SELECT 1 FROM mq_limit WHERE group_id = {}; SELECT {current}",
            group.0
        );
        match fetch_and_last::<u8>(conn, sql).await? {
            (_, 0) => return Ok(Grant::NoSuchGroup),
            // Usually it is only locked, but a row deleted by hand must not stop the group.
            (row, _) if row.is_empty() => drop(execute(conn, publish_sql(group, limits)).await?),
            _ => {}
        }
        return Ok(Grant::Wait { wait: LOCKED_POLL, reported: false });
    };
    let starts = text(row, "starts")?;
    let window =
        limits.rate.map(|rate| SlidingWindow::open(rate, &starts, &by.started, Micros(now)));
    let mut permits = Permits { group, window, running: get(row, "running")?, rows: wanted };
    let mut wait = SLOTS_POLL;

    if let Some(window) = &permits.window {
        permits.rows = window.free().min(wanted as u64) as usize;
        if permits.rows == 0 {
            wait = window.next_in();
        }
    }
    if let Some(limit) = limits.concurrency.map(u64::from)
        && permits.rows > 0
    {
        // Settles do not lower the figure, so it is counted again when it gets in the way.
        if permits.running.saturating_add(permits.rows as u64) > limit / 2 {
            permits.running = count_running(conn, named, limit).await?;
        }
        // Idle handlers may have all that is free. Claiming ahead leaves half of the slots for
        // instances that can use them now.
        let free = limit.saturating_sub(permits.running);
        let allowed = free.min(by.idle as u64).max(free.saturating_sub(limit - limit / 2));
        permits.rows = allowed.min(permits.rows as u64) as usize;
    }
    if permits.rows == 0 {
        execute(conn, permits.spend(0, 0, by) + "COMMIT").await?;
        return Ok(Grant::Wait { wait, reported: true });
    }
    Ok(Grant::Permits(permits))
}

/// A claim is brief or in the running lane. One snapshot counts both.
async fn count_running(conn: &mut MySqlConnection, group: &GroupRef, most: u64) -> Result<u64> {
    let entries = Lane::new(&group.topic, group.id, State::Running).entries(Position::HEAD);
    let sql = format!(
        "SELECT CAST((SELECT COUNT(*) FROM (SELECT 1 {entries} LIMIT {most}) running)
            + (SELECT COALESCE(SUM(unwritten), 0) FROM mq_claim WHERE topic = {topic} AND group_id = {group})
            AS UNSIGNED)",
        topic = literal(&*group.topic),
        group = group.id.0,
    );
    Ok(fetch_and_last(conn, sql).await?.1)
}

impl Permits {
    /// The statement that records `used` of them.
    pub(crate) fn spend(mut self, used: usize, token: u64, by: &Request) -> String {
        if used == 0 && self.window.is_none() {
            return String::new();
        }
        if let Some(window) = self.window.as_mut().filter(|_| used > 0) {
            window.take(used as u64, token, by.starts_within);
        }
        format!(
            "UPDATE mq_limit SET starts = {starts}, running = {running} WHERE group_id = {group};",
            // It holds only numbers.
            starts = self.window.map_or("starts".into(), |it| format!("'{}'", it.to_json())),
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

pub(crate) async fn stored(
    conn: &mut MySqlConnection,
    condition: &str,
) -> Result<HashMap<GroupId, Limits>> {
    let read = |row| {
        let period = get::<Option<u64>>(row, "period_us")?.map(Duration::from_micros);
        let rate = get::<Option<u32>>(row, "rate")?.zip(period);
        Ok((GroupId(get(row, "group_id")?), Limits { rate, concurrency: get(row, "concurrency")? }))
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
