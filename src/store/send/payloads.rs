//! Large payloads, which a send or the router stores in `mq_payload`.
//!
//! In `mq_message` the binary log would repeat one with every update, and each group would copy it.

use std::collections::HashSet;

use sqlx::{MySql, MySqlConnection, QueryBuilder};

use crate::store::rows::{BY_ID, matching};
use crate::store::sql::{execute, fetch_ids, id_table, list};
use crate::store::{Result, RowId};

/// Up to this size a payload stays in its row, where people look for it.
const LARGEST_IN_ROW: usize = 8 << 10;

/// An expression for the payload of a row of `mq_message`, in whichever table it is. If an operator has
/// written one into the row, that wins.
pub(crate) const PAYLOAD: &str = "IF(apart IS NULL OR LENGTH(payload) > 0, payload,
    COALESCE((SELECT p.bytes FROM mq_payload p WHERE p.message_id = id), payload))";

/// The size of a payload that belongs apart.
pub(crate) fn apart(bytes: usize) -> Option<u32> {
    u32::try_from(bytes).ok().filter(|_| bytes > LARGEST_IN_ROW)
}

/// Moves the large payloads that plain SQL has left in these locked rows.
pub(crate) async fn move_apart(conn: &mut MySqlConnection, rows: Vec<RowId>) -> Result<()> {
    let Some(rows) = matching(rows) else { return Ok(()) };
    let large = format!("{rows} AND LENGTH(payload) > {LARGEST_IN_ROW}");
    let sql = format!(
        "INSERT INTO mq_payload (message_id, bytes) SELECT id, payload FROM {BY_ID} WHERE {large}
            ON DUPLICATE KEY UPDATE bytes = VALUES(bytes);
        UPDATE {BY_ID} SET apart = LENGTH(payload), payload = '' WHERE {large}"
    );
    execute(conn, sql).await.map(drop)
}

pub(crate) async fn insert(conn: &mut MySqlConnection, payloads: &[(u64, &[u8])]) -> Result<()> {
    let mut query = QueryBuilder::<MySql>::new("INSERT INTO mq_payload (message_id, bytes) ");
    query.push_values(payloads, |mut values, (id, bytes)| {
        values.push_bind(*id).push_bind(*bytes);
    });
    // A message that was deleted by hand leaves its payload, and its id may come again.
    query.push(" ON DUPLICATE KEY UPDATE bytes = VALUES(bytes)");
    Ok(query.build().execute(conn).await.map(drop)?)
}

/// Locks the payloads of these messages, and returns the ids of those that someone else has locked.
/// Two purges, each of one group's copy, would otherwise both leave the payload to the other.
pub(crate) async fn lock(conn: &mut MySqlConnection, ids: &[u64]) -> Result<HashSet<u64>> {
    if ids.is_empty() {
        return Ok(HashSet::new());
    }
    let sql = format!(
        "SELECT message_id FROM mq_payload FORCE INDEX (PRIMARY) WHERE message_id IN ({})",
        list(ids)
    );
    let locked = fetch_ids(conn, format!("{sql} FOR UPDATE SKIP LOCKED")).await?;
    Ok(&fetch_ids(conn, sql).await? - &locked)
}

/// Deletes these locked payloads, whose messages have no row left.
pub(crate) async fn delete(conn: &mut MySqlConnection, ids: &[u64]) -> Result<()> {
    if !ids.is_empty() {
        let sql = format!(
            "DELETE p FROM {} STRAIGHT_JOIN mq_payload p FORCE INDEX (PRIMARY) ON p.message_id = j.id",
            id_table(ids)
        );
        execute(conn, sql).await?;
    }
    Ok(())
}
