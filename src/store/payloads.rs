//! Large payloads, which the library stores in `mq_payload`.
//!
//! In `mq_message` the binary log would repeat one with every update, and each group would copy it.

use std::collections::HashSet;

use sqlx::{MySql, MySqlConnection, QueryBuilder};

use super::sql::{execute, fetch_ids, id_table, list};
use super::{Content, Result};

/// Up to this size a payload stays in its row, where people look for it.
const LARGEST_IN_ROW: usize = 8 << 10;

/// Of a row of `mq_message`, wherever it is. A payload that was written in by hand comes first.
pub(super) const PAYLOAD: &str = "IF(apart IS NULL OR LENGTH(payload) > 0, payload,
    COALESCE((SELECT p.bytes FROM mq_payload p WHERE p.message_id = id), payload))";

/// The size of a payload that belongs apart.
pub(super) fn apart(content: &Content) -> Option<u32> {
    u32::try_from(content.payload.len()).ok().filter(|_| content.payload.len() > LARGEST_IN_ROW)
}

pub(super) async fn insert(conn: &mut MySqlConnection, payloads: &[(u64, &[u8])]) -> Result<()> {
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
pub(super) async fn lock(conn: &mut MySqlConnection, ids: &[u64]) -> Result<HashSet<u64>> {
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
pub(super) async fn delete(conn: &mut MySqlConnection, ids: &[u64]) -> Result<()> {
    if !ids.is_empty() {
        let sql = format!(
            "DELETE p FROM {} STRAIGHT_JOIN mq_payload p FORCE INDEX (PRIMARY) ON p.message_id = j.id",
            id_table(ids)
        );
        execute(conn, sql).await?;
    }
    Ok(())
}
