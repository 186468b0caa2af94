//! Claiming the next message of an ordering key, in the settle of the one before it.
//!
//! The settle has those rows locked anyway, so this halves the commits of a busy key. As from a lane,
//! the claim is a [brief] one if the rows allow that.

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::brief;
use super::claimant::Claimant;
use crate::store::message::Listed;
use crate::store::rows::{BY_ID, matching};
use crate::store::sql::{NOW, fetch, get, join};
use crate::store::state::UNTRIED;
use crate::store::{GroupId, Lane, Result, Row, RowId, State, Transition};

/// A larger message is left for a claim from the lane, which counts its bytes.
const MOST_BYTES: usize = 8 << 10;
/// Two settles can run at once, so each looks for a free slot of `mq_claim` from one of this many
/// starts. If they still choose the same, the later makes its rows ready instead.
const SLOT_SPREAD: usize = 64;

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

/// Those of the locked rows that can be claimed. Each is marked `brief` if it is fit for a brief claim.
pub(in crate::store) fn read(locked: &[MySqlRow]) -> Result<Vec<Row>> {
    let claimable = locked.iter().filter(|row| get(row, "claimable").unwrap_or(false));
    claimable
        .map(|row| Ok(Row { brief: get(row, "no_token")?, ..Listed::read(row)?.row }))
        .collect()
}

/// The statements that claim these rows. A group that was paused or changed since they were locked gets
/// them ready instead. The result is for [`keep_claimed`].
pub(in crate::store) async fn claim_sql(
    conn: &mut MySqlConnection,
    rows: &mut [Row],
    claimants: &[Claimant],
) -> Result<String> {
    let mut sql = String::new();
    // In one order, so that two settles that choose the same slots in two groups cannot deadlock.
    rows.sort_by_key(|row| row.group);
    for rows in rows.chunk_by_mut(|a, b| a.group == b.group) {
        let Some(by) = claimants.iter().find(|by| by.group.id == rows[0].group) else { continue };
        let Some(ids) = matching(rows.iter().map(|row| row.id)) else { continue };
        let brief = by.settles_soon && rows.iter().all(|row| row.brief) && brief::pays(rows);
        rows.iter_mut().for_each(|row| row.brief = brief);
        sql += &match brief {
            true => briefly(conn, rows, &ids, by).await?,
            false => ordinarily(rows[0].id, &ids, by),
        };
    }
    Ok(sql)
}

fn ordinarily(first: RowId, ids: &str, by: &Claimant) -> String {
    // The rows are locked, so the guard passes for all or for none.
    format!(
        "UPDATE {BY_ID} SET {ready} WHERE {ids} AND {guard} IS NOT TRUE;
        UPDATE {BY_ID} SET {claim} WHERE {ids} AND state = {blocked};
        SELECT group_id FROM {BY_ID} WHERE id = {id} AND copy = {copy} AND token = {token};",
        ready = Transition::Ready.sql(),
        guard = by.guard(State::Blocked),
        claim = by.owner().assignments_by(Transition::ClaimSuccessor),
        blocked = State::Blocked,
        id = first.id,
        copy = first.copy,
        token = by.token,
    )
}

async fn briefly(
    conn: &mut MySqlConnection,
    rows: &[Row],
    ids: &str,
    by: &Claimant,
) -> Result<String> {
    let lane = Lane::new(&by.group.topic, by.group.id, State::Blocked);
    let ours = format!("mq_claim WHERE {} AND owner = {}", lane.brief_claims(), by.instance);
    let used = fetch(conn, format!("SELECT slot FROM {ours}")).await?;
    let used = used.iter().map(|row| get(row, "slot")).collect::<Result<Vec<u32>>>()?;
    let mut slots = ((by.token % SLOT_SPREAD as u64) as u32..).step_by(SLOT_SPREAD);
    let slot = slots.find(|slot| !used.contains(slot)).unwrap_or(0);
    let won = format!("SELECT group_id FROM {ours} AND slot = {slot} AND token = {}", by.token);
    Ok(format!(
        "{insert} ON DUPLICATE KEY UPDATE slot = slot;
        UPDATE {BY_ID} SET {ready} WHERE {ids} AND ({won}) IS NULL; {won};",
        insert = by.owner().insert(&lane, slot, rows, &by.guard(State::Blocked)),
        ready = Transition::Ready.sql(),
    ))
}

/// Leaves the rows that [`claim_sql`] has claimed. The scan finds the others.
pub(in crate::store) fn keep_claimed(rows: &mut Vec<Row>, result: &[MySqlRow]) -> Result<()> {
    let groups = result.iter().map(|row| get(row, "group_id").map(GroupId));
    let groups = groups.collect::<Result<Vec<_>>>()?;
    rows.retain(|row| groups.contains(&row.group));
    Ok(())
}
