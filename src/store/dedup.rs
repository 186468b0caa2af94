//! Deduplication keys: a send takes them, and the purge frees them.

use std::collections::{HashMap, HashSet};

use sqlx::{MySql, MySqlConnection, QueryBuilder};

use super::Result;
use super::insert::Stored;
use super::server::Server;
use super::sql::{Hex, execute, fetch, get, id_table, list, literal};

/// Keys, each with the id of its message.
type Keys = HashSet<(u64, Vec<u8>)>;

/// Takes the keys for their messages, and deletes each message whose key was taken before.
pub(super) async fn take(
    conn: &mut MySqlConnection,
    server: &Server,
    topic: &str,
    keys: &[(&[u8], usize)],
    stored: &mut [Stored],
) -> Result<()> {
    let prefix = server.past_snapshot();
    // IGNORE takes a shared lock on a duplicate, so mere duplicates do not wait for each other.
    let mut insert = QueryBuilder::<MySql>::new(format!(
        "{prefix}INSERT IGNORE INTO mq_dedup (topic, dedup_key, message_id) "
    ));
    insert.push_values(keys, |mut values, (key, index)| {
        values.push_bind(topic.as_bytes()).push_bind(*key).push_bind(stored[*index].0);
    });
    if insert.build().execute(&mut *conn).await?.rows_affected() == keys.len() as u64 {
        return Ok(());
    }

    // A locking read, because the caller's snapshot may be older than the first message.
    let mut select = QueryBuilder::<MySql>::new(format!(
        "{prefix}SELECT dedup_key, message_id FROM mq_dedup FORCE INDEX (PRIMARY) WHERE topic = "
    ));
    select.push_bind(topic.as_bytes()).push(" AND dedup_key IN (");
    let mut listed = select.separated(",");
    for (key, _) in keys {
        listed.push_bind(*key);
    }
    select.push(") LOCK IN SHARE MODE");
    let mut firsts: HashMap<Vec<u8>, u64> = HashMap::new();
    for row in select.build().fetch_all(&mut *conn).await? {
        firsts.insert(get(&row, 0)?, get(&row, 1)?);
    }

    let mut duplicates = Vec::new();
    for (key, index) in keys {
        let first = *firsts.get(*key).ok_or(sqlx::Error::RowNotFound)?;
        if first != stored[*index].0 {
            duplicates.push(stored[*index].0);
            stored[*index] = (first, true);
        }
    }
    // Deleted and not rolled back to a savepoint, which could leave locks that block others.
    let sql = format!(
        "{}DELETE m FROM {}
        STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY) ON m.id = j.id AND m.copy = 0",
        server.past_safe_updates(),
        id_table(duplicates)
    );
    execute(conn, sql).await.map(drop)
}

/// Returns the keys that it locked, and the messages whose key someone else has locked: a sender
/// that met it as a duplicate, or the purge of another group's copy.
pub(super) async fn lock(
    conn: &mut MySqlConnection,
    topic: &str,
    keys: Vec<&[u8]>,
) -> Result<(Keys, HashSet<u64>)> {
    if keys.is_empty() {
        return Ok(Default::default());
    }
    let sql = format!(
        "SELECT message_id, dedup_key FROM mq_dedup FORCE INDEX (PRIMARY)
        WHERE topic = {} AND dedup_key IN ({})",
        literal(topic),
        list(keys.into_iter().map(literal)),
    );
    let locked = read(conn, format!("{sql} FOR UPDATE SKIP LOCKED")).await?;
    let busy = read(conn, sql).await?.difference(&locked).map(|(id, _)| *id).collect();
    Ok((locked, busy))
}

async fn read(conn: &mut MySqlConnection, sql: String) -> Result<Keys> {
    fetch(conn, sql).await?.iter().map(|row| Ok((get(row, 0)?, get(row, 1)?))).collect()
}

pub(super) async fn delete(conn: &mut MySqlConnection, topic: &str, keys: Keys) -> Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    let sql = format!(
        "DELETE d FROM JSON_TABLE('[{keys}]', '$[*]' COLUMNS (hex VARBINARY(512) PATH '$')) j
        STRAIGHT_JOIN mq_dedup d FORCE INDEX (PRIMARY) ON d.topic = {topic} AND d.dedup_key = UNHEX(j.hex)",
        keys = list(keys.iter().map(|(_, key)| format!("\"{}\"", Hex(key)))),
        topic = literal(topic),
    );
    execute(conn, sql).await.map(drop)
}
