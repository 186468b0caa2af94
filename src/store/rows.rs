//! Naming, locking and updating rows of `mq_message` by their primary key.

use std::collections::HashSet;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::sql::{execute, fetch, fetch_each, get, join, list};
use super::state::NO_TOKEN;
use super::{Error, Lane, Result};

/// Without the hint a small table is scanned, and the scan waits for a sender's open row.
pub(super) const BY_ID: &str = "mq_message FORCE INDEX (PRIMARY)";
/// Consecutive ids become a `BETWEEN`. The server tests each row against all of those, so many short ones
/// cost more than a list.
const MOST_RUNS: usize = 12;
const SHORTEST_RUN: usize = 8;

/// The primary key of one group's row of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RowId {
    pub(super) copy: i32,
    pub(crate) id: u64,
}

impl RowId {
    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
        Ok(Self { id: get(row, "id")?, copy: get(row, "copy")? })
    }

    /// As the `ids` of a brief claim: JSON runs of a copy, a first id and a count.
    pub(super) fn pack(mut rows: Vec<Self>) -> String {
        rows.sort_unstable();
        let runs = rows.chunk_by(|a, b| a.copy == b.copy && b.id - a.id == 1);
        format!(
            "[{}]",
            list(runs.map(|run| format!("[{},{},{}]", run[0].copy, run[0].id, run.len())))
        )
    }

    pub(super) fn unpack(json: &[u8]) -> Result<impl Iterator<Item = Self> + use<>> {
        let runs: Vec<(i32, u64, u16)> = serde_json::from_slice(json).map_err(Error::unexpected)?;
        let ids = |(copy, first, count): (i32, u64, u16)| {
            (first..=u64::MAX).take(count.into()).map(move |id| Self { copy, id })
        };
        Ok(runs.into_iter().flat_map(ids))
    }
}

/// The right to write one claimed row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fence {
    pub(crate) row: RowId,
    pub(crate) token: u64,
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
    let Some(rows) = matching(rows) else { return Ok(Vec::new()) };
    fetch(conn, format!("SELECT id, copy, {columns} FROM {BY_ID} WHERE {rows} {rest}")).await
}

#[derive(Debug, Default)]
pub(super) struct Locked {
    /// With `id`, `copy`, the columns that were asked for, and `no_token`.
    pub(super) rows: Vec<MySqlRow>,
    /// The instance and slot of each brief claim on the lane, if one was named.
    pub(super) slots: Vec<(u64, u32)>,
    /// The rows of the brief claims that were looked into.
    pub(super) brief: HashSet<RowId>,
}

/// The one way to lock rows that the caller has not claimed. It passes over those that someone else
/// has locked, and leaves out those in a brief claim, which run although they look pending.
///
/// Naming the rows' `lane` spares it the brief claims of other lanes.
pub(super) async fn lock_and_read(
    conn: &mut MySqlConnection,
    lane: Option<&Lane>,
    rows: Vec<RowId>,
    columns: &str,
    condition: &str,
) -> Result<Locked> {
    let ids = rows.iter().map(|row| row.id);
    let (least, most) = (ids.clone().min().unwrap_or(0), ids.max().unwrap_or(0));
    let Some(rows) = matching(rows) else { return Ok(Locked::default()) };
    let lock = format!(
        "SELECT id, copy, {columns}, {NO_TOKEN} AS no_token FROM {BY_ID}
        WHERE {rows} AND {condition} FOR UPDATE SKIP LOCKED"
    );
    // Read after the lock, because a brief claim commits while it has its rows locked.
    let overlaps = format!("least_id <= {most} AND most_id >= {least}");
    let claims = format!(
        "SELECT owner, slot, IF({overlaps}, ids, '[]') AS ids FROM mq_claim WHERE {}",
        lane.map_or(overlaps.clone(), Lane::brief_claims)
    );
    let has_no_token = |row: &MySqlRow| get(row, "no_token").unwrap_or(true);
    let [mut rows, claims] = fetch_each(conn, format!("{lock}; {claims}")).await?;
    let (mut claimed, mut slots) = (HashSet::new(), Vec::new());
    for claim in &claims {
        claimed.extend(RowId::unpack(get(claim, "ids")?)?);
        slots.push((get(claim, "owner")?, get(claim, "slot")?));
    }
    if !claimed.is_empty() {
        rows.retain(|row| {
            !(has_no_token(row) && RowId::read(row).is_ok_and(|id| claimed.contains(&id)))
        });
    }
    Ok(Locked { rows, slots, brief: claimed })
}

/// As [`lock_and_read`], for a caller that needs only to know which rows it has.
pub(super) async fn lock(
    conn: &mut MySqlConnection,
    rows: Vec<RowId>,
    condition: &str,
) -> Result<HashSet<RowId>> {
    lock_and_read(conn, None, rows, "state", condition)
        .await?
        .rows
        .iter()
        .map(RowId::read)
        .collect()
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

/// A condition for exactly these rows, or `None` if there are none.
pub(super) fn matching(rows: impl IntoIterator<Item = RowId>) -> Option<String> {
    let mut rows: Vec<RowId> = rows.into_iter().collect();
    rows.sort_unstable();
    let copies = rows.chunk_by(|a, b| a.copy == b.copy).map(|rows| {
        // A range of ids would read every other group's copies too.
        let (runs, rest) = runs(rows, if rows[0].copy == 0 { MOST_RUNS } else { 0 });
        let runs = runs.iter().map(|(first, last)| format!("id BETWEEN {first} AND {last}"));
        let rest = (!rest.is_empty()).then(|| format!("id IN ({})", list(rest)));
        format!("(copy = {} AND ({}))", rows[0].copy, join(runs.chain(rest), " OR "))
    });
    (!rows.is_empty()).then(|| format!("({})", join(copies, " OR ")))
}

/// The longest runs of consecutive ids, which the server reads without a lookup each, and the rest.
fn runs(sorted: &[RowId], most: usize) -> (Vec<(u64, u64)>, Vec<u64>) {
    let mut runs: Vec<&[RowId]> = sorted.chunk_by(|a, b| b.id - a.id <= 1).collect();
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    let long = runs.iter().take(most).take_while(|run| run.len() >= SHORTEST_RUN);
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

            let (runs, mut named) = runs(&rows, MOST_RUNS);
            assert!(runs.len() <= MOST_RUNS);
            named.extend(runs.into_iter().flat_map(|(first, last)| first..=last));
            named.sort_unstable();
            assert_eq!(named, ids);
        }
    }
}
