//! Locking the first rows of a lane, as a claim, the router and the purge all do first.
//!
//! The index is only read, and the rows are locked by primary key. A locking read of the index would
//! keep the entries of the rows that it skips, and their settles would wait for it.

use std::collections::HashSet;

use sqlx::MySqlConnection;

use super::brief::{self, Avoided};
use crate::chunks::fitting;
use crate::store::lane::STOP_AT_END;
use crate::store::message::Listed;
use crate::store::sql::{NOW_MICROS, fetch, fetch_and_last, get};
use crate::store::{Lane, Position, Result, RowId, State, failures, rows};
use crate::time::Micros;

pub(crate) const EXPIRED_REASON: &str = "expired: it was not started by its deadline";
/// The most entries that one look takes, to get past rows that are locked or have expired.
pub(crate) const LONGEST_LOOK: usize = 2000;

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
    /// Smaller, for rows that will be written once for each of `groups`.
    pub(crate) fn shared_by(self, groups: usize) -> Self {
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
    /// Where the first brief claim that it jumped over begins.
    pub(crate) avoided: Option<Micros>,
}

pub(crate) struct Taken {
    /// In the lane's order.
    pub(in crate::store) listed: Vec<Listed>,
    pub(crate) progress: Progress,
    /// None of the rows has a token, so a brief claim may take them.
    pub(crate) no_tokens: bool,
    /// A slot of `mq_claim` that the instance does not use on this lane.
    pub(crate) free_slot: u32,
}

impl Taken {
    /// Completes its progress, once it holds what it keeps.
    pub(crate) fn count(&mut self, now: Micros) {
        let bytes = self.listed.iter().map(|listed| listed.size).sum();
        self.progress = Progress { now, rows: self.listed.len(), bytes, ..self.progress };
    }
}

/// Locks those of these rows that are still due in the lane. Also returns the rows of its brief claims.
pub(crate) async fn lock_due(
    conn: &mut MySqlConnection,
    lane: &Lane,
    ids: Vec<RowId>,
    inline_bytes: usize,
    instance: u64,
) -> Result<(Taken, HashSet<RowId>)> {
    let (in_lane, wanted) = (lane.condition(), failures::not_declined_by(instance));
    let still_due = format!("{in_lane} AND sort_key <= {NOW_MICROS} AND {wanted}");
    let locked =
        rows::lock_and_read(conn, Some(lane), ids, &Listed::columns(inline_bytes), &still_due)
            .await?;
    let taken = Taken {
        listed: locked.rows.iter().map(Listed::read).collect::<Result<_>>()?,
        progress: Progress { crowded: !locked.slots.is_empty(), ..Progress::default() },
        no_tokens: locked.rows.iter().all(|row| get(row, "no_token").unwrap_or(false)),
        // Slots are used again, so that an old snapshot cannot make `mq_claim` grow.
        free_slot: (0..).find(|slot| !locked.slots.contains(&(instance, *slot))).unwrap_or(0),
    };
    Ok((taken, locked.brief))
}

/// Locks the due rows that nobody else has, and closes those that have expired. `begin` is what to
/// run first.
pub(crate) async fn take_due(
    conn: &mut MySqlConnection,
    begin: &str,
    lane: &Lane,
    window: Window,
    instance: u64,
) -> Result<Taken> {
    let Avoided { outside, first: avoided, rows: claimed } = match window.crowded {
        true => brief::avoided(conn, lane, window.from, window.rows).await?,
        false => Default::default(),
    };
    let (mut begin, mut from, mut limit) = (begin, window.from, window.rows);
    loop {
        let sql = format!(
            "{begin} SELECT {STOP_AT_END} id, copy, sort_key {entries}{outside} AND sort_key <= {NOW_MICROS}
            ORDER BY sort_key, id LIMIT {limit}; SELECT {NOW_MICROS}",
            entries = lane.entries(from),
        );
        let (seen, now) = fetch_and_last(conn, sql).await?;
        let mut last =
            seen.last().filter(|_| seen.len() == limit).map(Position::read).transpose()?;
        let (mut ids, inline_bytes) = (rows::ids(&seen)?, window.bytes / limit.max(1));
        ids.retain(|id| !claimed.contains(id));
        let (mut taken, _) = lock_due(conn, lane, ids, inline_bytes, instance).await?;
        let listed = &mut taken.listed;
        listed.sort_unstable_by_key(Listed::position);

        let fit = fitting(listed.iter().map(|listed| listed.size), window.bytes);
        last = truncate(listed, fit).or(last);
        if lane.state != State::Callback {
            close_expired(conn, listed, Micros(now)).await?;
        }
        let more = truncate(listed, window.rows).or(last).map(Position::next);
        if let Some(next) = more.filter(|_| listed.is_empty() && limit < LONGEST_LOOK) {
            (begin, from, limit) = ("", next, (limit * 4).min(LONGEST_LOOK));
            continue;
        }
        let crowded = taken.progress.crowded || avoided.is_some() || !claimed.is_empty();
        taken.progress = Progress { more, crowded, avoided, ..taken.progress };
        taken.count(Micros(now));
        return Ok(taken);
    }
}

/// Keeps the first `count` rows. If that leaves any out, returns the position of the last one kept.
fn truncate(listed: &mut Vec<Listed>, count: usize) -> Option<Position> {
    let cut = listed.len() > count;
    listed.truncate(count);
    listed.last().filter(|_| cut).map(Listed::position)
}

/// They are closed here so that they use up no limit and get no copies.
pub(in crate::store) async fn close_expired(
    conn: &mut MySqlConnection,
    listed: &mut Vec<Listed>,
    now: Micros,
) -> Result<Vec<RowId>> {
    let is_expired = |listed: &mut Listed| listed.row.expires_at.is_some_and(|at| at <= now);
    let expired: Vec<_> = listed.extract_if(.., is_expired).map(|listed| listed.row.id).collect();
    if !expired.is_empty() {
        rows::update(conn, &failures::close(EXPIRED_REASON), expired.iter().copied()).await?;
    }
    Ok(expired)
}

/// Locks the first rows of a lane of messages that have ended, up to the time `until`.
pub(crate) async fn take_ended(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
    until: Micros,
) -> Result<(Vec<RowId>, Progress)> {
    let in_time = format!("sort_key <= {}", until.0);
    let sql = format!(
        "SELECT {STOP_AT_END} id, copy, size, sort_key {entries} AND {in_time} ORDER BY sort_key, id LIMIT {limit}",
        entries = lane.entries(window.from),
        limit = window.rows,
    );
    let seen = fetch(conn, sql).await?;
    let sizes = seen.iter().map(|row| Ok(get::<u32>(row, "size")? as usize));
    let sizes = sizes.collect::<Result<Vec<_>>>()?;
    // The binary log repeats the payload of each row that is written.
    let fit = fitting(sizes.iter().copied(), window.bytes);
    let last = seen[..fit].last().filter(|_| fit < seen.len() || fit == window.rows);
    let progress = Progress {
        rows: fit,
        bytes: sizes[..fit].iter().sum(),
        more: last.map(Position::read).transpose()?.map(Position::next),
        ..Progress::default()
    };
    let condition = format!("{} AND {in_time}", lane.condition());
    let locked = rows::lock(conn, rows::ids(&seen[..fit])?, &condition).await?;
    Ok((locked.into_iter().collect(), progress))
}
