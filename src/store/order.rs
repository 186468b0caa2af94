//! Who holds each ordering key.
//!
//! Lining messages up and freeing a key both need the lock on the topic's row in `mq_topic`, so a
//! message cannot join a line just as that line ends.

use std::collections::HashSet;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::sql::{NOW_MICROS, execute, fetch, fetch_and_last, get, join, list, literal};
use super::{GroupId, Progress, Result, Routed};
use crate::time::Micros;

/// Keeps a statement of the longest keys within the smallest packet.
pub(super) const KEYS_PER_STATEMENT: usize = 1500;

/// An ordering key within one group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub(super) group: GroupId,
    pub(super) bytes: Vec<u8>,
}

impl Key {
    /// From two columns, beginning at `first`.
    pub(super) fn read(row: &MySqlRow, first: usize) -> Result<Self> {
        let bytes: Option<Vec<u8>> = get(row, first + 1)?;
        Ok(Self { group: GroupId(get(row, first)?), bytes: bytes.unwrap_or_default() })
    }
}

/// Begins a transaction that has the topic's lock, or begins none if another instance has it.
pub(super) async fn begin_and_lock(conn: &mut MySqlConnection, topic: &str) -> Result<Routed> {
    let sql = format!(
        "BEGIN; SELECT 1 FROM mq_topic WHERE topic = {} FOR UPDATE SKIP LOCKED; SELECT {NOW_MICROS}",
        literal(topic)
    );
    let (found, now) = fetch_and_last(conn, sql).await?;
    if found.is_empty() {
        execute(conn, "COMMIT").await?;
    }
    let progress = Progress { now: Micros(now), ..Progress::default() };
    Ok(Routed { busy: found.is_empty(), ..Routed::new(progress) })
}

/// Those of the keys that have a holder.
pub(super) async fn held(conn: &mut MySqlConnection, keys: &[Key]) -> Result<HashSet<Key>> {
    let mut held = HashSet::new();
    for keys in keys.chunks(KEYS_PER_STATEMENT) {
        let sql = format!(
            "SELECT group_id, ordering_key FROM mq_order FORCE INDEX (PRIMARY) WHERE {}",
            condition(keys)
        );
        for row in fetch(conn, sql).await? {
            held.insert(Key::read(&row, 0)?);
        }
    }
    Ok(held)
}

pub(super) async fn set_holders(conn: &mut MySqlConnection, holders: &[(&Key, u64)]) -> Result<()> {
    for holders in holders.chunks(KEYS_PER_STATEMENT) {
        let row =
            |(key, id): &(&Key, u64)| format!("({},{},{id})", key.group.0, literal(&key.bytes));
        let sql = format!(
            "INSERT INTO mq_order (group_id, ordering_key, message_id) VALUES {}
            ON DUPLICATE KEY UPDATE message_id = VALUES(message_id)",
            list(holders.iter().map(row))
        );
        execute(conn, sql).await?;
    }
    Ok(())
}

pub(super) fn condition<'a>(keys: impl IntoIterator<Item = &'a Key>) -> String {
    let mut keys: Vec<&Key> = keys.into_iter().collect();
    keys.sort_unstable();
    keys.dedup();
    let groups = keys.chunk_by(|a, b| a.group == b.group).map(|keys| {
        let listed = list(keys.iter().map(|key| literal(&key.bytes)));
        format!("(group_id = {} AND ordering_key IN ({listed}))", keys[0].group.0)
    });
    join(groups, " OR ")
}

pub(super) async fn free(conn: &mut MySqlConnection, keys: &[&Key]) -> Result<()> {
    for keys in keys.chunks(KEYS_PER_STATEMENT) {
        let keys = condition(keys.iter().copied());
        execute(conn, format!("DELETE o FROM mq_order o FORCE INDEX (PRIMARY) WHERE {keys}"))
            .await?;
    }
    Ok(())
}
