//! Claiming the next message of an ordering key, in the settle of the one before it.
//!
//! This is an ordinary claim of rows that the settle has locked anyway. It halves the commits of a busy key.

use std::collections::BTreeMap;

use sqlx::mysql::MySqlRow;

use super::claimant::Claimant;
use crate::store::message::Listed;
use crate::store::rows::{BY_ID, matching};
use crate::store::sql::{NOW, get, join};
use crate::store::state::UNTRIED;
use crate::store::{GroupId, Result, Row, RowId, State, Transition};

/// A larger message is left for a claim from the lane, which counts its bytes.
const MOST_BYTES: usize = 8 << 10;

/// What [`read`] needs. A message that has a history, a deadline or a tenant needs the checks of a
/// claim from the lane.
pub(in crate::store) fn columns(claimants: &[Claimant]) -> String {
    let case = |by: &Claimant| format!("WHEN {} THEN {}", by.group.id.0, by.guard(State::Blocked));
    format!(
        "{}, (CASE group_id {} END AND {UNTRIED} AND execute_at <= {NOW} AND expires_at IS NULL
            AND tenant IS NULL AND size <= {MOST_BYTES} AND apart IS NULL) IS TRUE AS claimable",
        Listed::columns(MOST_BYTES),
        join(claimants.iter().map(case), " "),
    )
}

/// Those of the locked rows that can be claimed.
pub(in crate::store) fn read(locked: &[MySqlRow]) -> Result<Vec<Row>> {
    let claimable = locked.iter().filter(|row| get(row, "claimable").unwrap_or(false));
    claimable.map(|row| Ok(Listed::read(row)?.row)).collect()
}

/// The statements that claim these rows. A group that was paused or changed since they were locked gets
/// them ready instead. The result is for [`keep_claimed`].
pub(in crate::store) fn claim_sql(rows: &[Row], claimants: &[Claimant]) -> String {
    let mut by_group = BTreeMap::<GroupId, Vec<RowId>>::new();
    rows.iter().for_each(|row| by_group.entry(row.group).or_default().push(row.id));
    let statements = |by: &Claimant| {
        let rows = by_group.remove(&by.group.id)?;
        // The rows are locked, so the guard passes for all or for none.
        let (first, ids) = (matching(rows.first().copied())?, matching(rows)?);
        Some(format!(
            "UPDATE {BY_ID} SET {ready} WHERE {ids} AND {guard} IS NOT TRUE;
            UPDATE {BY_ID} SET {claim}, owner = {owner}, token = {token} WHERE {ids} AND state = {blocked};
            SELECT group_id FROM {BY_ID} WHERE {first} AND token = {token};",
            ready = Transition::Ready.sql(),
            guard = by.guard(State::Blocked),
            claim = Transition::ClaimSuccessor.sql(),
            owner = by.instance,
            token = by.token,
            blocked = State::Blocked,
        ))
    };
    claimants.iter().filter_map(statements).collect()
}

/// Leaves the rows that [`claim_sql`] has claimed. The scan finds the others.
pub(in crate::store) fn keep_claimed(rows: &mut Vec<Row>, result: &[MySqlRow]) -> Result<()> {
    let groups = result.iter().map(|row| get(row, "group_id").map(GroupId));
    let groups = groups.collect::<Result<Vec<_>>>()?;
    rows.retain(|row| groups.contains(&row.group));
    Ok(())
}
