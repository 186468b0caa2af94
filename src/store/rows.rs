//! Reading, locking and naming rows of `mq_message`.

use std::collections::{HashMap, HashSet};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::lane::{Kind, LINGERING};
use super::sql::{
    NOW_MICROS, execute, fetch, fetch_and_last, get, join, list, micros, optional_text,
};
use super::{GroupId, Lane, Position};
use crate::limits::fitting;
use crate::time::Micros;

/// The server tests each row against every run, so many short runs cost more than a list.
const MOST_RUNS: usize = 12;
const SHORTEST_RUN: usize = 8;
/// How far past a lingering row to look for others.
const LINGERING_WINDOW: usize = 2000;

/// The primary key of one group's row of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RowId {
    pub(super) copy: u32,
    pub(crate) id: u64,
}

impl RowId {
    /// From the first two columns.
    pub(super) fn read(row: &MySqlRow) -> sqlx::Result<Self> {
        Ok(Self { id: get(row, 0)?, copy: get(row, 1)? })
    }
}

/// What the sender gave.
#[derive(Clone, Debug, Default)]
pub(crate) struct Content {
    pub(crate) payload: Vec<u8>,
    /// A JSON object.
    pub(crate) headers: Option<String>,
    pub(crate) dedup_key: Option<Vec<u8>>,
    pub(crate) ordering_key: Option<Vec<u8>>,
}

impl Content {
    /// The bytes that it takes in memory or in a statement, with an allowance for its row.
    pub(crate) fn bytes(&self) -> usize {
        let keys = [&self.dedup_key, &self.ordering_key];
        let keys: usize = keys.into_iter().flatten().map(Vec::len).sum();
        self.payload.len() + self.headers.as_ref().map_or(0, String::len) + keys + 256
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) retries: u32,
    pub(crate) crashes: u8,
    pub(crate) callbacks_left: u8,
}

impl Counts {
    pub(super) const COLUMNS: &str = "retry_count, crash_count, callbacks_left";

    pub(super) fn read(row: &MySqlRow, first: usize) -> sqlx::Result<Self> {
        Ok(Self {
            retries: get(row, first)?,
            crashes: get(row, first + 1)?,
            callbacks_left: get(row, first + 2)?,
        })
    }
}

#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) id: RowId,
    pub(crate) group: GroupId,
    pub(crate) counts: Counts,
    pub(crate) created_at: Micros,
    pub(crate) execute_at: Micros,
    pub(crate) content: Content,
    /// The newest failure. Read only for dead letters.
    pub(crate) reason: Option<String>,
}

/// How much of a lane to take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) from: Position,
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
}

impl Window {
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
}

/// A row as first read. Its payload and headers come along only if they are small.
pub(super) struct Listed {
    pub(super) row: Row,
    pub(super) size: usize,
    loaded: bool,
    running: bool,
    position: Position,
}

/// The columns after `id` and `copy` that [`Listed::read`] expects.
pub(super) fn details(inline_bytes: usize) -> String {
    format!(
        "group_id, {counts}, {created}, {due}, lane_at, status = 1, size, dedup_key,
        ordering_key, IF(size <= {inline_bytes}, payload, NULL), IF(size <= {inline_bytes}, headers, NULL)",
        counts = Counts::COLUMNS,
        created = micros("created_at"),
        due = micros("execute_at"),
    )
}

impl Listed {
    pub(super) fn read(row: &MySqlRow) -> sqlx::Result<Self> {
        let id = RowId::read(row)?;
        let payload: Option<Vec<u8>> = get(row, 13)?;
        Ok(Self {
            size: get::<u32>(row, 10)? as usize,
            loaded: payload.is_some(),
            running: get::<u8>(row, 9)? == 1,
            position: Position { at: Micros(get(row, 8)?), id: id.id },
            row: Row {
                id,
                group: GroupId(get(row, 2)?),
                counts: Counts::read(row, 3)?,
                created_at: Micros(get(row, 6)?),
                execute_at: Micros(get(row, 7)?),
                content: Content {
                    dedup_key: get(row, 11)?,
                    ordering_key: get(row, 12)?,
                    payload: payload.unwrap_or_default(),
                    headers: optional_text(row, 14)?,
                },
                reason: None,
            },
        })
    }
}

/// Begins a transaction, and locks the due rows of a lane that nobody else has locked.
pub(super) async fn begin_and_take(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
) -> sqlx::Result<(Vec<Row>, Progress)> {
    let sql = format!(
        "BEGIN; SELECT id, copy, {columns} {entries} AND lane_at <= {NOW_MICROS} AND (status <> 1 OR {LINGERING})
        ORDER BY lane_at, id LIMIT {limit} FOR UPDATE SKIP LOCKED; SELECT {NOW_MICROS}",
        columns = details(window.bytes / window.rows.max(1)),
        entries = lane.entries(window.from),
        limit = window.rows,
    );
    let (found, now) = fetch_and_last(conn, sql).await?;
    let mut listed = found.iter().map(Listed::read).collect::<sqlx::Result<Vec<_>>>()?;
    drop(found);

    let fit = fitting(listed.iter().map(|listed| listed.size), window.bytes);
    let full = fit < listed.len() || fit == window.rows;
    listed.truncate(fit);
    let more = listed.last().filter(|_| full).map(|last| last.position);
    if let Some(first) = listed.iter().find(|listed| listed.running) {
        move_aside(conn, lane, first.position).await?;
        listed.retain(|listed| !listed.running);
    }
    let progress = Progress {
        now: Micros(now),
        rows: listed.len(),
        bytes: listed.iter().map(|listed| listed.size).sum(),
        more,
    };
    Ok((load(conn, listed).await?, progress))
}

/// Fetches the payloads and headers that were too large to come along.
pub(super) async fn load(
    conn: &mut MySqlConnection,
    listed: Vec<Listed>,
) -> sqlx::Result<Vec<Row>> {
    let large = listed.iter().filter(|listed| !listed.loaded);
    let mut bodies = HashMap::new();
    for row in read(conn, "payload, headers", large.map(|listed| listed.row.id), "").await? {
        bodies.insert(RowId::read(&row)?, (get(&row, 2)?, optional_text(&row, 3)?));
    }
    let fill = |Listed { mut row, .. }| {
        if let Some(body) = bodies.remove(&row.id) {
            (row.content.payload, row.content.headers) = body;
        }
        row
    };
    Ok(listed.into_iter().map(fill).collect())
}

async fn move_aside(conn: &mut MySqlConnection, lane: &Lane, from: Position) -> sqlx::Result<()> {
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

pub(super) fn ids(rows: &[MySqlRow]) -> sqlx::Result<Vec<RowId>> {
    rows.iter().map(RowId::read).collect()
}

/// Reads `id`, `copy` and more columns by primary key. `rest` goes on after the `WHERE` condition.
pub(super) async fn read(
    conn: &mut MySqlConnection,
    columns: &str,
    rows: impl IntoIterator<Item = RowId>,
    rest: &str,
) -> sqlx::Result<Vec<MySqlRow>> {
    match matching(rows) {
        Some(rows) => {
            fetch(conn, format!("SELECT id, copy, {columns} FROM {BY_ID} WHERE {rows} {rest}"))
                .await
        }
        None => Ok(Vec::new()),
    }
}

/// Locks those of the rows that meet `condition` and that nobody else has locked.
pub(super) async fn lock(
    conn: &mut MySqlConnection,
    rows: impl IntoIterator<Item = RowId>,
    condition: &str,
) -> sqlx::Result<HashSet<RowId>> {
    let rest = format!("AND {condition} FOR UPDATE SKIP LOCKED");
    let locked = read(conn, "status", rows, &rest).await?;
    locked.iter().map(RowId::read).collect()
}

/// Updates rows that this transaction has locked.
pub(super) async fn update(
    conn: &mut MySqlConnection,
    set: &str,
    rows: impl IntoIterator<Item = RowId>,
) -> sqlx::Result<()> {
    if let Some(rows) = matching(rows) {
        execute(conn, format!("UPDATE {BY_ID} SET {set} WHERE {rows}")).await?;
    }
    Ok(())
}

/// Without the hint a small table is scanned, and the scan waits for a sender's open row.
pub(super) const BY_ID: &str = "mq_message FORCE INDEX (PRIMARY)";

/// A condition for exactly these rows, or `None` if there are none.
pub(super) fn matching(rows: impl IntoIterator<Item = RowId>) -> Option<String> {
    let mut rows: Vec<RowId> = rows.into_iter().collect();
    rows.sort_unstable();
    let copies = rows.chunk_by(|a, b| a.copy == b.copy).map(|rows| {
        let (runs, rest) = runs(rows);
        let runs = runs.iter().map(|(first, last)| format!("id BETWEEN {first} AND {last}"));
        let rest = (!rest.is_empty()).then(|| format!("id IN ({})", list(rest)));
        format!("(copy = {} AND ({}))", rows[0].copy, join(runs.chain(rest), " OR "))
    });
    (!rows.is_empty()).then(|| format!("({})", join(copies, " OR ")))
}

/// The longest runs of consecutive ids, which the server reads without a lookup each, and the rest.
fn runs(sorted: &[RowId]) -> (Vec<(u64, u64)>, Vec<u64>) {
    let mut runs: Vec<&[RowId]> = sorted.chunk_by(|a, b| b.id - a.id <= 1).collect();
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    let long = runs.iter().take(MOST_RUNS).take_while(|run| run.len() >= SHORTEST_RUN);
    let (long, short) = runs.split_at(long.count());
    (
        long.iter().map(|run| (run[0].id, run[run.len() - 1].id)).collect(),
        short.iter().copied().flatten().map(|row| row.id).collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_and_the_rest_name_exactly_the_given_ids() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let density = rng.f64().powf(0.1);
            let ids: Vec<u64> = (0..rng.u64(0..2000)).filter(|_| rng.f64() < density).collect();
            let rows: Vec<RowId> = ids.iter().map(|&id| RowId { copy: 0, id }).collect();

            let (runs, mut named) = runs(&rows);
            assert!(runs.len() <= MOST_RUNS);
            named.extend(runs.into_iter().flat_map(|(first, last)| first..=last));
            named.sort_unstable();
            assert_eq!(named, ids);
        }
    }
}
