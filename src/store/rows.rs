//! Reading, locking and naming rows of `mq_message`.

use std::collections::{HashMap, HashSet};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::brief::UNTOUCHED;
use super::payloads::PAYLOAD;
use super::sql::{EPOCH, execute, fetch, get, join, list, micros, optional_text};
use super::{GroupId, Position, Result};
use crate::Priority;
use crate::time::Micros;

/// The server tests each row against every run, so many short runs cost more than a list.
const MOST_RUNS: usize = 12;
const SHORTEST_RUN: usize = 8;

/// The primary key of one group's row of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RowId {
    pub(super) copy: u32,
    pub(crate) id: u64,
}

impl RowId {
    /// From the first two columns.
    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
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
    pub(super) fn is_labelled(&self) -> bool {
        self.dedup_key.is_some() || self.ordering_key.is_some() || self.headers.is_some()
    }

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

    pub(super) fn read(row: &MySqlRow, first: usize) -> Result<Self> {
        Ok(Self {
            retries: get(row, first)?,
            crashes: get(row, first + 1)?,
            callbacks_left: get(row, first + 2)?,
        })
    }
}

/// What the sender asked for, beside the due time.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) priority: Priority,
    pub(crate) expires_at: Option<Micros>,
}

#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) id: RowId,
    pub(crate) group: GroupId,
    pub(crate) counts: Counts,
    pub(crate) created_at: Micros,
    pub(crate) execute_at: Micros,
    pub(crate) terms: Terms,
    pub(crate) content: Content,
    /// The size of its payload, if that is stored apart.
    pub(crate) apart: Option<u32>,
    /// Fit for a brief claim. After a claim, it says that the claim is one.
    pub(crate) untouched: bool,
    /// The newest failure. Read only for dead letters.
    pub(crate) reason: Option<String>,
}

/// A row as first read. Its payload and headers come along only if they are small.
pub(super) struct Listed {
    pub(super) row: Row,
    pub(super) size: usize,
    loaded: bool,
    pub(super) running: bool,
    pub(super) position: Position,
}

/// The columns after `id` and `copy` that [`Listed::read`] expects.
pub(super) fn details(inline_bytes: usize) -> String {
    format!(
        "group_id, {counts}, {created}, {due}, lane_at, status = 1, size, dedup_key,
        ordering_key, IF(size <= {inline_bytes} AND apart IS NULL, payload, NULL), IF(size <= {inline_bytes}, headers, NULL),
        priority, TIMESTAMPDIFF(MICROSECOND, {EPOCH}, expires_at), {UNTOUCHED}, apart",
        counts = Counts::COLUMNS,
        created = micros("created_at"),
        due = micros("execute_at"),
    )
}

impl Listed {
    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
        let id = RowId::read(row)?;
        let payload: Option<Vec<u8>> = get(row, 13)?;
        Ok(Self {
            size: get::<u32>(row, 10)? as usize,
            loaded: payload.is_some(),
            running: get::<u8>(row, 9)? == 1,
            position: Position::read(row, 8, 0)?,
            row: Row {
                id,
                group: GroupId(get(row, 2)?),
                counts: Counts::read(row, 3)?,
                created_at: Micros(get(row, 6)?),
                execute_at: Micros(get(row, 7)?),
                terms: Terms {
                    priority: Priority::from_column(get(row, 15)?),
                    expires_at: get::<Option<i64>>(row, 16)?.map(Micros),
                },
                content: Content {
                    dedup_key: get(row, 11)?,
                    ordering_key: get(row, 12)?,
                    payload: payload.unwrap_or_default(),
                    headers: optional_text(row, 14)?,
                },
                apart: get(row, 18)?,
                untouched: get::<u8>(row, 17)? == 1,
                reason: None,
            },
        })
    }
}

/// Why rows are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Handle,
    /// Copies share a payload that is stored apart.
    Copy,
}

/// Fetches the payloads and headers that were too large to come along.
pub(super) async fn load(
    conn: &mut MySqlConnection,
    listed: Vec<Listed>,
    purpose: Purpose,
) -> Result<Vec<Row>> {
    let large = listed.iter().filter(|listed| !listed.loaded);
    let mut bodies = HashMap::new();
    let columns =
        format!("{}, headers", if purpose == Purpose::Handle { PAYLOAD } else { "payload" });
    for row in read(conn, &columns, large.map(|listed| listed.row.id), "").await? {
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

pub(super) fn ids(rows: &[MySqlRow]) -> Result<Vec<RowId>> {
    rows.iter().map(RowId::read).collect()
}

/// Reads `id`, `copy` and more columns by primary key. `rest` goes on after the `WHERE` condition.
pub(super) async fn read(
    conn: &mut MySqlConnection,
    columns: &str,
    rows: impl IntoIterator<Item = RowId>,
    rest: &str,
) -> Result<Vec<MySqlRow>> {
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
) -> Result<HashSet<RowId>> {
    let rest = format!("AND {condition} FOR UPDATE SKIP LOCKED");
    let locked = read(conn, "status", rows, &rest).await?;
    locked.iter().map(RowId::read).collect()
}

/// Updates rows that this transaction has locked.
pub(super) async fn update(
    conn: &mut MySqlConnection,
    set: &str,
    rows: impl IntoIterator<Item = RowId>,
) -> Result<()> {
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
