//! Deduplication keys: a send takes them, and the purge frees them.

use std::collections::{HashMap, HashSet};

use sqlx::{MySql, MySqlConnection, QueryBuilder};

use crate::store::sql::{Hex, execute, fetch, get, id_table, list, literal, uncommitted};
use crate::store::{Error, Result, Store};

/// A message's id, and whether that message was there before.
pub(crate) type Stored = (u64, bool);
/// Keys, each with the id of its message.
type Keys = HashSet<(u64, Vec<u8>)>;

/// Takes the keys for their messages, and deletes each message whose key was taken before.
pub(crate) async fn take(
    conn: &mut MySqlConnection,
    store: &Store,
    topic: &str,
    keys: &[(&[u8], usize)],
    stored: &mut [Stored],
) -> Result<()> {
    let prefix = store.server.past_snapshot();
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

    // On a connection of ours. The caller's snapshot may be older than the first message, and a locking
    // read there could lock the gap before a key. The caller's locks keep these rows as they are.
    let sql = uncommitted(&select(topic, keys.iter().map(|(key, _)| *key)));
    let found = store.work.insist(|ours| Box::pin(read(ours, sql.clone()))).await?;
    let firsts: HashMap<Vec<u8>, u64> = found.into_iter().map(|(id, key)| (key, id)).collect();

    let mut duplicates = Vec::new();
    for (key, index) in keys {
        let first = *firsts
            .get(*key)
            .ok_or(Error::unexpected("the transaction is in another database than the queue"))?;
        if first != stored[*index].0 {
            duplicates.push(stored[*index].0);
            stored[*index] = (first, true);
        }
    }
    // Deleted and not rolled back to a savepoint, which could leave locks that block others.
    let sql = format!(
        "{}DELETE m FROM {}
        STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY) ON m.id = j.id AND m.copy = 0",
        store.server.past_safe_updates(),
        id_table(duplicates)
    );
    execute(conn, sql).await.map(drop)
}

/// Returns the keys that it locked, and the messages whose key someone else has locked: a sender
/// that met it as a duplicate, or the purge of another group's copy.
pub(crate) async fn lock(
    conn: &mut MySqlConnection,
    topic: &str,
    keys: Vec<&[u8]>,
) -> Result<(Keys, HashSet<u64>)> {
    if keys.is_empty() {
        return Ok(Default::default());
    }
    let sql = select(topic, keys);
    let locked = read(conn, format!("{sql} FOR UPDATE SKIP LOCKED")).await?;
    let busy = read(conn, sql).await?.difference(&locked).map(|(id, _)| *id).collect();
    Ok((locked, busy))
}

fn select<'a>(topic: &str, keys: impl IntoIterator<Item = &'a [u8]>) -> String {
    format!(
        "SELECT message_id, dedup_key FROM mq_dedup FORCE INDEX (PRIMARY)
        WHERE topic = {} AND dedup_key IN ({})",
        literal(topic),
        list(keys.into_iter().map(literal)),
    )
}

async fn read(conn: &mut MySqlConnection, sql: String) -> Result<Keys> {
    fetch(conn, sql)
        .await?
        .iter()
        .map(|row| Ok((get(row, "message_id")?, get(row, "dedup_key")?)))
        .collect()
}

pub(crate) async fn delete(conn: &mut MySqlConnection, topic: &str, keys: Keys) -> Result<()> {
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
