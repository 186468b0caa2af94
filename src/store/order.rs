//! Ordering keys: who holds each, and who is next.
//!
//! Only a transaction that has locked the topic's row in `mq_topic` lines messages up or passes a
//! key on, so a message cannot join a line just as that line ends.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use sqlx::MySqlConnection;

use super::route::placements;
use super::rows::{self, BY_ID, Listed, matching};
use super::sql::{
    Hex, NOW_MICROS, execute, fetch, fetch_and_last, get, join, list, literal, micros, text,
};
use super::{GroupId, Kind, Lane, Position, Progress, Routed, RowId, Store, Window, groups};
use crate::limits::fitting;
use crate::time::Micros;

/// Keeps a statement of the longest keys within the smallest packet.
const KEYS_PER_STATEMENT: usize = 1500;

/// An ordering key within one group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    group: GroupId,
    bytes: Vec<u8>,
}

impl Store {
    /// Gives each of a topic's new ordered messages its key, or a place in line for it.
    pub(crate) async fn line_up(&self, lane: &Lane, window: Window) -> sqlx::Result<Routed> {
        self.work.run(|conn| Box::pin(self.line_up_on(conn, lane, window))).await
    }

    async fn line_up_on(
        &self,
        conn: &mut MySqlConnection,
        lane: &Lane,
        window: Window,
    ) -> sqlx::Result<Routed> {
        let routed = begin_and_lock(conn, &lane.topic).await?;
        if routed.busy {
            return Ok(routed);
        }
        let mut progress = routed.progress;
        // One snapshot from the head: if it shows a message, it shows all that committed before it.
        let sql = format!(
            "SELECT id, copy, ordering_key {entries} ORDER BY lane_at, id LIMIT {limit}",
            entries = lane.entries(Position::HEAD),
            limit = window.rows,
        );
        let seen = fetch(conn, sql).await?;
        let groups = groups::of_topic(conn, &lane.topic).await?;
        let copying = groups.len() > 1;

        let mut locked = HashMap::new();
        if let Some(ids) = matching(rows::ids(&seen)?) {
            let columns = rows::columns(if copying { window.bytes / window.rows } else { 0 });
            let sql = format!(
                "SELECT {columns} FROM {BY_ID} WHERE {ids} AND lane = {} FOR UPDATE SKIP LOCKED",
                lane.number()
            );
            for row in fetch(conn, sql).await? {
                locked.insert(RowId::read(&row)?, Listed::read(&row)?);
            }
        }
        // A message that someone else has locked holds up the later ones of its key.
        let mut held_up = HashSet::new();
        let mut listed = Vec::new();
        for row in &seen {
            let key: &[u8] = get(row, 2)?;
            match locked.remove(&RowId::read(row)?) {
                Some(row) if !held_up.contains(key) => listed.push(row),
                _ => drop(held_up.insert(key)),
            }
        }
        let fit = fitting(listed.iter().map(|listed| listed.size), window.bytes);
        let full = fit > 0 && (fit < listed.len() || seen.len() == window.rows);
        listed.truncate(fit);
        progress.rows = fit;
        progress.bytes = listed.iter().map(|listed| listed.size).sum();
        progress.more = full.then_some(Position::HEAD);
        let rows = match copying {
            true => rows::load(conn, listed).await?,
            false => listed.into_iter().map(|listed| listed.row).collect(),
        };

        let mut placements = placements(&rows, &groups);
        let keys: Vec<Key> = placements
            .iter()
            .map(|placement| Key {
                group: placement.group,
                bytes: placement.row.content.ordering_key.clone().unwrap_or_default(),
            })
            .collect();
        let mut taken = held(conn, &keys).await?;
        let mut holders = Vec::new();
        for (placement, key) in placements.iter_mut().zip(&keys) {
            if taken.insert(key.clone()) {
                holders.push((key, placement.row.id.id));
            } else {
                placement.stage = Kind::Waiting;
            }
        }
        set_holders(conn, &holders).await?;
        self.place_and_commit(conn, &lane.topic, &placements, groups, progress).await
    }

    /// Passes the keys of finished messages to the next in each line.
    pub(crate) async fn hand_over(&self, lane: &Lane, window: Window) -> sqlx::Result<Routed> {
        self.work.run(|conn| Box::pin(hand_over(conn, lane, window))).await
    }

    /// Checks one batch of keys after `from`, and passes on those whose holder was deleted by hand.
    /// Returns where to go on, or `None` at the end.
    pub(crate) async fn sweep_keys(&self, from: Option<&Key>) -> sqlx::Result<Option<Key>> {
        self.work.run(|conn| Box::pin(sweep(conn, from))).await
    }
}

/// Begins a transaction that has the topic's lock, or begins none if another instance has it.
async fn begin_and_lock(conn: &mut MySqlConnection, topic: &str) -> sqlx::Result<Routed> {
    let sql = format!(
        "BEGIN; SELECT 1 FROM mq_topic WHERE topic = {} FOR UPDATE SKIP LOCKED; SELECT {NOW_MICROS}",
        literal(topic)
    );
    let (found, now) = fetch_and_last(conn, sql).await?;
    if found.is_empty() {
        execute(conn, "COMMIT").await?;
    }
    let progress = Progress { now: Micros(now), rows: 0, bytes: 0, more: None };
    Ok(Routed { busy: found.is_empty(), ..Routed::new(progress) })
}

async fn hand_over(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
) -> sqlx::Result<Routed> {
    let mut routed = begin_and_lock(conn, &lane.topic).await?;
    if routed.busy {
        return Ok(routed);
    }
    let sql = format!(
        "SELECT id, copy, group_id, ordering_key, size, lane_at {entries}
        ORDER BY lane_at, id LIMIT {limit} FOR UPDATE SKIP LOCKED",
        entries = lane.entries(window.from),
        limit = window.rows,
    );
    let (mut ids, mut keys, mut sizes, mut places) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for row in fetch(conn, sql).await? {
        let id = RowId::read(&row)?;
        keys.push(Key {
            group: GroupId(get(&row, 2)?),
            bytes: get::<Option<Vec<u8>>>(&row, 3)?.unwrap_or_default(),
        });
        sizes.push(get::<u32>(&row, 4)? as usize);
        places.push(Position { at: Micros(get(&row, 5)?), id: id.id });
        ids.push(id);
    }
    let fit = fitting(sizes.iter().copied(), window.bytes);
    let passed = pass_on(conn, &lane.topic, &keys[..fit], &mut routed).await?;
    let finished: Vec<RowId> =
        ids.iter().zip(passed).filter_map(|(id, passed)| passed.then_some(*id)).collect();
    routed.progress.rows = finished.len();
    routed.progress.bytes = sizes[..fit].iter().sum();
    if !finished.is_empty() && (fit < ids.len() || fit == window.rows) {
        routed.progress.more = Some(places[fit - 1]);
    }
    rows::update(conn, "holds_key = 0", finished).await?;
    execute(conn, "COMMIT").await?;
    Ok(routed)
}

/// Gives each key to the lowest id in its line, or frees it. A key stays where it is, and is
/// reported as `false`, while someone else has that next message locked.
async fn pass_on(
    conn: &mut MySqlConnection,
    topic: &str,
    keys: &[Key],
    routed: &mut Routed,
) -> sqlx::Result<Vec<bool>> {
    let nexts = next_in_line(conn, topic, keys).await?;
    let waiting = format!("status = 0 AND stage = {}", Kind::Waiting);
    let ids: Vec<RowId> = nexts.iter().flatten().map(|(id, _)| *id).collect();
    let locked = rows::lock(conn, ids, &waiting).await?;

    let (mut passed, mut holders, mut freed) = (Vec::new(), Vec::new(), Vec::new());
    for (key, next) in keys.iter().zip(nexts) {
        passed.push(next.is_none_or(|(id, _)| locked.contains(&id)));
        match next {
            Some((id, due)) if locked.contains(&id) => {
                holders.push((key, id.id));
                routed.note_ready(key.group, due);
            }
            Some(_) => {}
            None => freed.push(key),
        }
    }
    rows::update(conn, &format!("stage = {}, holds_key = 1", Kind::Ready), locked).await?;
    set_holders(conn, &holders).await?;
    for keys in freed.chunks(KEYS_PER_STATEMENT) {
        let keys = condition(keys.iter().copied());
        execute(conn, format!("DELETE o FROM mq_order o FORCE INDEX (PRIMARY) WHERE {keys}"))
            .await?;
    }
    Ok(passed)
}

async fn next_in_line(
    conn: &mut MySqlConnection,
    topic: &str,
    keys: &[Key],
) -> sqlx::Result<Vec<Option<(RowId, Micros)>>> {
    let mut nexts = vec![None; keys.len()];
    if keys.is_empty() {
        return Ok(nexts);
    }
    let sql = format!(
        "SELECT j.n, (
            SELECT JSON_ARRAY(m.id, m.copy, {due}) FROM mq_message m FORCE INDEX (by_lane)
            WHERE m.topic = {topic} AND m.lane = j.group_id * 16 + {waiting}
                AND m.lane_at = CRC32(UNHEX(j.hex)) AND m.ordering_key = UNHEX(j.hex)
            ORDER BY m.topic, m.lane, m.lane_at, m.id LIMIT 1)
        FROM JSON_TABLE('[{keys}]', '$[*]' COLUMNS (
            n FOR ORDINALITY, group_id INT UNSIGNED PATH '$[0]', hex VARBINARY(512) PATH '$[1]')) j",
        due = micros("m.execute_at"),
        topic = literal(topic),
        waiting = Kind::Waiting,
        keys = list(keys.iter().map(|key| format!("[{},\"{}\"]", key.group.0, Hex(&key.bytes)))),
    );
    for row in fetch(conn, sql).await? {
        let place = nexts.get_mut((get::<u64>(&row, 0)? as usize).wrapping_sub(1));
        if let (Some(place), Some(json)) = (place, get::<Option<&[u8]>>(&row, 1)?) {
            let (id, copy, due) =
                serde_json::from_slice(json).map_err(|error| sqlx::Error::Decode(error.into()))?;
            *place = Some((RowId { copy, id }, Micros(due)));
        }
    }
    Ok(nexts)
}

/// Those of the keys that have a holder.
async fn held(conn: &mut MySqlConnection, keys: &[Key]) -> sqlx::Result<HashSet<Key>> {
    let mut held = HashSet::new();
    for keys in keys.chunks(KEYS_PER_STATEMENT) {
        let sql = format!(
            "SELECT group_id, ordering_key FROM mq_order FORCE INDEX (PRIMARY) WHERE {}",
            condition(keys)
        );
        for row in fetch(conn, sql).await? {
            held.insert(Key { group: GroupId(get(&row, 0)?), bytes: get(&row, 1)? });
        }
    }
    Ok(held)
}

async fn set_holders(conn: &mut MySqlConnection, holders: &[(&Key, u64)]) -> sqlx::Result<()> {
    for holders in holders.chunks(KEYS_PER_STATEMENT) {
        let row =
            |(key, id): &(&Key, u64)| format!("({},{},{id})", key.group.0, literal(&key.bytes));
        let sql = format!(
            "REPLACE INTO mq_order (group_id, ordering_key, message_id) VALUES {}",
            list(holders.iter().map(row))
        );
        execute(conn, sql).await?;
    }
    Ok(())
}

fn condition<'a>(keys: impl IntoIterator<Item = &'a Key>) -> String {
    let mut keys: Vec<&Key> = keys.into_iter().collect();
    keys.sort_unstable();
    keys.dedup();
    let groups = keys.chunk_by(|a, b| a.group == b.group).map(|keys| {
        let listed = list(keys.iter().map(|key| literal(&key.bytes)));
        format!("(group_id = {} AND ordering_key IN ({listed}))", keys[0].group.0)
    });
    join(groups, " OR ")
}

const ORPHANED: &str = "NOT EXISTS (SELECT 1 FROM mq_message m FORCE INDEX (PRIMARY)
    WHERE m.id = o.message_id AND m.group_id = o.group_id AND m.holds_key = 1)";

async fn sweep(conn: &mut MySqlConnection, from: Option<&Key>) -> sqlx::Result<Option<Key>> {
    let after = from.map_or("TRUE".to_owned(), |Key { group, bytes }| {
        let (group, key) = (group.0, literal(bytes));
        format!("group_id > {group} OR (group_id = {group} AND ordering_key > {key})")
    });
    let sql = format!(
        "SELECT group_id, ordering_key, (SELECT topic FROM mq_group g WHERE g.id = o.group_id AND {ORPHANED})
        FROM mq_order o WHERE {after} ORDER BY group_id, ordering_key LIMIT {KEYS_PER_STATEMENT}"
    );
    let found = fetch(conn, sql).await?;
    let mut orphans: HashMap<Arc<str>, Vec<Key>> = HashMap::new();
    let mut last = None;
    for row in &found {
        let key = Key { group: GroupId(get(row, 0)?), bytes: get(row, 1)? };
        let topic = text(row, 2)?;
        if !topic.is_empty() {
            orphans.entry(topic.into()).or_default().push(key.clone());
        }
        last = Some(key);
    }
    for (topic, keys) in orphans {
        let mut routed = begin_and_lock(conn, &topic).await?;
        if !routed.busy {
            // Again under the lock, because another instance may have swept them since.
            let keys = condition(&keys);
            let sql = format!(
                "SELECT group_id, ordering_key FROM mq_order o WHERE ({keys}) AND {ORPHANED}"
            );
            let read = |row| Ok(Key { group: GroupId(get(row, 0)?), bytes: get(row, 1)? });
            let keys = fetch(conn, sql).await?;
            let keys = keys.iter().map(read).collect::<sqlx::Result<Vec<_>>>()?;
            pass_on(conn, &topic, &keys, &mut routed).await?;
            execute(conn, "COMMIT").await?;
        }
    }
    Ok(last.filter(|_| found.len() == KEYS_PER_STATEMENT))
}
