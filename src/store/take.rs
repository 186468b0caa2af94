//! Locking the first rows of a lane, as a claim, a router and the purge all do first.
//!
//! The index is only read, and the rows are locked by primary key. A locking read of the index would
//! keep the entries of the rows that it skips, and their settles would wait for it.

use sqlx::mysql::MySqlRow;
use sqlx::{MySqlConnection, Row as _};

use super::brief::claimed_among;
use super::expiry::close_expired;
use super::lane::{LINGERING, STOP_AT_END, claimable};
use super::rows::{self, BY_ID, Listed, details, ids, lock, matching, update};
use super::sql::{NOW_MICROS, fetch, fetch_and_last, get};
use super::stretches::{Stretches, YOUNG};
use super::{Kind, Lane, Position, Result, RowId};
use crate::limits::fitting;
use crate::time::Micros;

/// The most entries that one look takes, to get past rows that others have locked.
const LONGEST_LOOK: usize = 2000;
/// How far past a lingering row to look for others.
const LINGERING_WINDOW: usize = 2000;

/// How much of a lane to take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) from: Position,
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
    /// Brief claims are likely, so it is worth a round trip to jump over them.
    pub(crate) crowded: bool,
}

impl Window {
    /// Keeps the rows that fit, and returns whether the lane may have more.
    pub(super) fn trim<T>(self, rows: &mut Vec<T>, size: impl Fn(&T) -> usize) -> bool {
        let fit = fitting(rows.iter().map(size), self.bytes).min(self.rows);
        let full = fit < rows.len() || fit == self.rows;
        rows.truncate(fit);
        full
    }

    /// Smaller, for rows that will be written once for each of `groups`.
    pub(super) fn shared_by(self, groups: usize) -> Self {
        let parts = groups.div_ceil(3).max(1);
        Self { rows: self.rows.div_ceil(parts), bytes: self.bytes / parts, ..self }
    }
}

/// How far a pass over a lane got.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    pub(crate) now: Micros,
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
    /// Where to go on, if the window filled up.
    pub(crate) more: Option<Position>,
    /// The lane has brief claims.
    pub(crate) crowded: bool,
    /// Where the first stretch that it jumped over begins.
    pub(crate) avoided: Option<Micros>,
}

/// Locks the due rows that nobody else has locked, in a new transaction unless one has `begun`.
pub(super) async fn take(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
    begun: bool,
    instance: u64,
) -> Result<(Vec<Listed>, Progress, Stretches)> {
    let mut ahead = Stretches::default();
    if window.crowded {
        // Nor may a claim fill the window with rows that are not to be had.
        let (claims, rows) = (Stretches::select(lane), window.rows);
        let sql = format!("{claims} AND ({YOUNG} OR unwritten >= {rows})");
        ahead = Stretches::read(&fetch(conn, sql).await?)?;
    }
    let (outside, avoided) = ahead.avoided(window.from);
    let mut begin = if begun { "" } else { "BEGIN;" };
    let (mut from, mut limit) = (window.from, window.rows);
    let (mut listed, claims, now, next) = loop {
        let sql = format!(
            "{begin} SELECT {STOP_AT_END} id, copy, lane_at {entries}{outside} AND lane_at <= {NOW_MICROS}
            ORDER BY lane_at, id LIMIT {limit}; SELECT {NOW_MICROS}",
            entries = lane.entries(from),
        );
        let (seen, now) = fetch_and_last(conn, sql).await?;
        let last = seen.last().filter(|_| seen.len() == limit);
        let next = last.map(|row| Position::read(row, 2, 0)).transpose()?.map(Position::next);
        let (listed, claims) =
            lock_due(conn, lane, ids(&seen)?, window.bytes / limit.max(1), instance).await?;
        match next {
            Some(next) if listed.is_empty() && limit < LONGEST_LOOK => {
                (begin, from, limit) = ("", next, (limit * 4).min(LONGEST_LOOK))
            }
            _ => break (listed, claims, now, next),
        }
    };
    let more = match window.trim(&mut listed, |listed| listed.size) {
        true => listed.last().map(|last| last.position.next()),
        false => next,
    };
    if let Some(first) = listed.iter().find(|listed| listed.running) {
        move_aside(conn, lane, first.position).await?;
        listed.retain(|listed| !listed.running);
    }
    if !claims.is_empty() {
        let untouched = listed.iter().filter(|listed| listed.row.untouched);
        let untouched: Vec<_> = untouched.map(|listed| listed.row.id).collect();
        let claimed = claimed_among(conn, Some(lane), &untouched).await?;
        listed.retain(|listed| !(listed.row.untouched && claimed.contains(&listed.row.id)));
    }
    if lane.kind != Kind::Callback {
        close_expired(conn, &mut listed, Micros(now)).await?;
    }
    let progress = Progress {
        now: Micros(now),
        rows: listed.len(),
        bytes: listed.iter().map(|listed| listed.size).sum(),
        more,
        crowded: !claims.is_empty() || !ahead.is_empty(),
        avoided,
    };
    Ok((listed, progress, claims))
}

/// Locks those of the rows that are still due, in the lane's order, and then reads its brief claims.
async fn lock_due(
    conn: &mut MySqlConnection,
    lane: &Lane,
    seen: Vec<RowId>,
    inline_bytes: usize,
    instance: u64,
) -> Result<(Vec<Listed>, Stretches)> {
    let Some(seen) = matching(seen) else { return Ok(Default::default()) };
    let sql = format!(
        "SELECT id, copy, {columns} FROM {BY_ID} WHERE {seen} AND lane = {number}
        AND lane_at <= {NOW_MICROS} AND {claimable} FOR UPDATE SKIP LOCKED; {claims}",
        claimable = claimable(instance),
        columns = details(inline_bytes),
        number = lane.number(),
        claims = Stretches::select(lane),
    );
    let mut found = fetch(conn, sql).await?;
    let messages = found.partition_point(|row| row.len() != Stretches::WIDTH);
    let claims = Stretches::read(&found.split_off(messages))?;
    let mut listed = found.iter().map(Listed::read).collect::<Result<Vec<_>>>()?;
    listed.sort_unstable_by_key(|listed| listed.position);
    Ok((listed, claims))
}

/// Locks the first rows that meet `condition`, and reads `columns` after their `id` and `copy`.
pub(super) async fn take_finished(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
    columns: &str,
    condition: &str,
) -> Result<(Vec<MySqlRow>, Progress)> {
    let sql = format!(
        "SELECT {STOP_AT_END} id, copy, size, lane_at {entries} AND {condition}
        ORDER BY lane_at, id LIMIT {limit}",
        entries = lane.entries(window.from),
        limit = window.rows,
    );
    let mut seen = Vec::new();
    for row in fetch(conn, sql).await? {
        seen.push((RowId::read(&row)?, get::<u32>(&row, 2)? as usize, Micros(get(&row, 3)?)));
    }
    // The binary log repeats the payload of each row that is written.
    let full = window.trim(&mut seen, |(_, size, _)| *size);
    let last = seen.last().filter(|_| full);
    let progress = Progress {
        rows: seen.len(),
        bytes: seen.iter().map(|(_, size, _)| size).sum(),
        more: last.map(|(row, _, at)| Position { at: *at, id: row.id }.next()),
        ..Progress::default()
    };
    let rest = format!("AND lane = {} AND {condition} FOR UPDATE SKIP LOCKED", lane.number());
    let locked = rows::read(conn, columns, seen.into_iter().map(|(row, ..)| row), &rest).await?;
    Ok((locked, progress))
}

async fn move_aside(conn: &mut MySqlConnection, lane: &Lane, from: Position) -> Result<()> {
    let sql = format!(
        "SELECT id, copy FROM (SELECT id, copy, {LINGERING} AS lingering {entries}
        ORDER BY lane_at, id LIMIT {LINGERING_WINDOW}) head WHERE lingering",
        entries = lane.entries(from),
    );
    let seen = ids(&fetch(conn, sql).await?)?;
    let locked = lock(conn, seen, LINGERING).await?;
    // A running row in no group was not claimed by a queue, so there is no owner to wait for.
    let set = format!(
        "status = IF(group_id = 0, 0, 1), stage = IF(group_id = 0, stage, {})",
        Kind::Running
    );
    update(conn, &set, locked).await
}
