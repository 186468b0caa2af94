//! A walk's next rows in the order of their ids.
//!
//! The primary key has that order, but also every row that does not match. The lanes have fewer
//! such rows, but must be read whole and sorted. A walk follows the primary key until the rows that
//! it has passed over have cost as much as that sort, so it never does much worse than the better way.

use super::columns::{IN_LISTED_LANE, lane_table};
use super::walk::{Costs, Order, STEP_ROWS, Seen, Walk};
use crate::records::Cursor;
use crate::store::rows::BY_ID;
use crate::store::sql::get;
use crate::store::{Lane, Result, Store};

/// About this many index entries cost as much to read as one row that is sent to us.
const ENTRIES_PER_ROW: usize = 16;
/// Lanes with no more entries than this are always sorted.
const FEW_ENTRIES: usize = 8000;

impl Store {
    pub(super) async fn next_by_id(&self, walk: &mut Walk, wanted: usize) -> Result<Vec<Seen>> {
        walk.stride = walk.stride.min(STEP_ROWS).max(wanted + 1);
        let (beyond, direction) =
            if walk.order == Order::LowestId { (">", "ASC") } else { ("<", "DESC") };
        let rest = walk.cursor.map_or("TRUE".into(), |Cursor { id, copy, .. }| {
            format!("(id {beyond} {id} OR (id = {id} AND copy {beyond} {copy}))")
        });
        let first = format!("ORDER BY id {direction}, copy {direction} LIMIT {}", walk.stride);
        let columns = walk.columns();

        let sorted = match &walk.lanes {
            Some(lanes) if self.sort_pays(lanes, &mut walk.costs).await? => Some(entries(lanes)),
            _ => None,
        };
        let sql = match &sorted {
            // One statement is one snapshot, so a row that changes lanes is in exactly one of them.
            Some(entries) => format!(
                "SELECT {columns} FROM (SELECT id AS next_id, copy AS next_copy {entries} WHERE {rest} {first}) n
                STRAIGHT_JOIN {BY_ID} ON id = next_id AND copy = next_copy"
            ),
            None => {
                let only = walk.id.map_or("TRUE".into(), |id| format!("id = {id}"));
                format!("SELECT {columns} FROM {BY_ID} WHERE {rest} AND {only} {first}")
            }
        };
        let rows = self.query(sql).await?;
        let mut seen = rows.iter().map(|row| walk.read(row)).collect::<Result<Vec<_>>>()?;
        walk.sort(&mut seen);
        let misses = seen.iter().filter(|(_, found)| found.is_none()).count();
        walk.costs.passed_over = if sorted.is_some() { 0 } else { walk.costs.passed_over + misses };
        Ok(seen)
    }

    async fn sort_pays(&self, lanes: &[Lane], costs: &mut Costs) -> Result<bool> {
        let affordable = FEW_ENTRIES + costs.passed_over * ENTRIES_PER_ROW;
        if costs.entries == costs.counted_to && costs.counted_to <= affordable {
            let (entries, cap) = (entries(lanes), 2 * affordable);
            let sql = format!("SELECT COUNT(*) FROM (SELECT 1 {entries} LIMIT {cap}) c");
            let count = self.query(sql).await?.first().map_or(Ok(0), |row| get::<u64>(row, 0))?;
            (costs.entries, costs.counted_to) = (count as usize, cap);
        }
        Ok(costs.entries <= affordable)
    }
}

/// `FROM` for every index entry of the lanes.
fn entries(lanes: &[Lane]) -> String {
    format!(
        "FROM {} STRAIGHT_JOIN mq_message m FORCE INDEX (by_lane)
        ON {IN_LISTED_LANE}",
        lane_table(lanes)
    )
}
