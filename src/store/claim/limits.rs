//! Limits that hold for a group over all instances: a rate, and a number of claims.
//!
//! A limited claim first locks the group's row in `mq_limit`, and takes no more than that allows.

use std::time::Duration;

use sqlx::MySqlConnection;

use super::rate::SlidingWindow;
use crate::store::sql::{NOW_MICROS, execute, fetch_and_last, get, literal, text};
use crate::store::{Claimant, GroupRef, Lane, Position, Result, State};
use crate::time::Micros;

/// How soon to ask again for slots that other instances hold. Our own wake us.
const SLOTS_POLL: Duration = Duration::from_millis(100);
const LOCKED_POLL: Duration = Duration::from_millis(5);
/// The longest wait for a rate, after which an operator may have changed it.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub(super) enum Grant {
    Permits(Permits),
    Wait { wait: Duration, reported: bool },
    Refused,
}

/// The state of a group's limits, with its row locked.
pub(crate) struct Permits {
    window: Option<SlidingWindow>,
    /// An upper bound on the group's claimed messages. Claims raise it, and only a count lowers it.
    running: u64,
    pub(crate) rows: usize,
}

/// Begins a transaction with permits for up to `wanted` rows, or says why it has not.
pub(super) async fn begin(
    conn: &mut MySqlConnection,
    by: &Claimant,
    guard: &str,
    wanted: usize,
) -> Result<Grant> {
    let (group, limits) = (by.group.id.0, by.settings.limits.group);
    // Claims under other settings may not have been counted.
    let sql = format!(
        "BEGIN; SELECT starts, IF(version = {}, running, {}) AS running FROM mq_limit
        WHERE group_id = {group} AND {guard} FOR UPDATE SKIP LOCKED; SELECT {NOW_MICROS}",
        by.settings.version,
        u32::MAX,
    );
    let (found, now) = fetch_and_last(conn, sql).await?;
    let Some(row) = found.first() else {
        let sql = format!(
            "COMMIT; SELECT 1 FROM mq_limit WHERE group_id = {group}; SELECT {guard} <=> 1"
        );
        let make = format!("INSERT IGNORE INTO mq_limit (group_id) VALUES ({group})");
        match fetch_and_last::<u8>(conn, sql).await? {
            (_, 0) => return Ok(Grant::Refused),
            (row, _) if row.is_empty() => drop(execute(conn, make).await?),
            _ => {}
        }
        return Ok(Grant::Wait { wait: LOCKED_POLL, reported: false });
    };
    let (starts, reports) = (text(row, "starts")?, &by.limits.started);
    let window = limits.rate.map(|rate| SlidingWindow::open(rate, &starts, reports, Micros(now)));
    let mut permits = Permits { window, running: get(row, "running")?, rows: wanted };
    let mut wait = SLOTS_POLL;

    if let Some(window) = &permits.window {
        permits.rows = window.free().min(wanted as u64) as usize;
        if permits.rows == 0 {
            wait = window.next_in().min(LONGEST_WAIT);
        }
    }
    if let Some(limit) = limits.concurrency.map(u64::from)
        && permits.rows > 0
    {
        // Settles do not lower the figure, so it is counted again when it gets in the way.
        if permits.running.saturating_add(permits.rows as u64) > limit / 2 {
            permits.running = count_running(conn, &by.group, limit).await?;
        }
        // Idle handlers may have all that is free. Claiming ahead leaves half of the slots for
        // instances that can use them now.
        let free = limit.saturating_sub(permits.running);
        let allowed = free.min(by.limits.idle as u64).max(free.saturating_sub(limit - limit / 2));
        permits.rows = allowed.min(permits.rows as u64) as usize;
    }
    if permits.rows == 0 {
        execute(conn, permits.spend(0, by) + "COMMIT").await?;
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
    pub(crate) fn spend(mut self, used: usize, by: &Claimant) -> String {
        if used == 0 && self.window.is_none() {
            return String::new();
        }
        if let Some(window) = self.window.as_mut().filter(|_| used > 0) {
            window.take(used as u64, by.token, by.limits.starts_within);
        }
        format!(
            "UPDATE mq_limit SET starts = {starts}, running = {running}, version = {version} WHERE group_id = {group};",
            // It holds only numbers.
            starts = self.window.map_or("starts".into(), |it| format!("'{}'", it.to_json())),
            running = self.running.saturating_add(used as u64),
            version = by.settings.version,
            group = by.group.id.0,
        )
    }
}
