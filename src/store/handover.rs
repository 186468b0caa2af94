//! Passing an ordering key from a finished message to the next in line.
//!
//! A settle does this itself when there is a next message. Every other ending leaves the row in the
//! [`Kind::Handover`] lane, for the holder of the topic's lock.

use std::collections::HashMap;

use sqlx::MySqlConnection;

use super::lane::ONE_ROW;
use super::order::{self, KEYS_PER_STATEMENT, Key, begin_and_lock};
use super::rows::{self, matching};
use super::sql::{execute, fetch, get, literal, micros, text};
use super::take::take_finished;
use super::{Kind, Lane, Progress, Result, Routed, RowId, Store, Window};
use crate::Priority;
use crate::time::Micros;

const ORPHANED: &str = "NOT EXISTS (SELECT 1 FROM mq_message m FORCE INDEX (PRIMARY)
    WHERE m.id = o.message_id AND m.group_id = o.group_id AND m.holds_key = 1)";

/// A key whose holder has finished.
pub(super) struct Passing {
    pub(super) holder: RowId,
    key: Key,
    pub(super) next: Successor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Successor {
    /// It has the key now, and fell due at this time.
    Promoted(RowId, Micros),
    /// Someone else has it locked, so the key stays where it is.
    Locked,
    Nobody,
}

impl Store {
    pub(crate) async fn hand_over(&self, lane: &Lane, window: Window) -> Result<Routed> {
        self.work.run(|conn| Box::pin(hand_over(conn, lane, window))).await
    }

    /// Checks one batch of keys after `from`, and passes on those whose holder was deleted by hand.
    /// Returns where to go on, or `None` at the end.
    pub(crate) async fn sweep_keys(&self, from: Option<&Key>) -> Result<Option<Key>> {
        self.work.run(|conn| Box::pin(sweep(conn, from))).await
    }
}

async fn hand_over(conn: &mut MySqlConnection, lane: &Lane, window: Window) -> Result<Routed> {
    let mut routed = begin_and_lock(conn, &lane.topic).await?;
    if routed.busy {
        return Ok(routed);
    }
    let (found, progress) = take_finished(conn, lane, window, "status", "TRUE").await?;
    let mut passings = promote_after(conn, rows::ids(&found)?).await?;
    free_unwanted(conn, &passings).await?;
    passings.retain(|passing| passing.next != Successor::Locked);
    for passing in &passings {
        if let Successor::Promoted(_, due) = passing.next {
            routed.note_ready(passing.key.group, Priority::Normal, due);
        }
    }
    routed.progress = Progress { now: routed.progress.now, rows: passings.len(), ..progress };

    let finished: Vec<RowId> = passings.iter().map(|passing| passing.holder).collect();
    rows::update(conn, "holds_key = 0", finished).await?;
    execute(conn, "COMMIT").await?;
    Ok(routed)
}

/// Gives the key of each of these locked holders to the lowest id in its line, if there is one.
pub(super) async fn promote_after(
    conn: &mut MySqlConnection,
    holders: Vec<RowId>,
) -> Result<Vec<Passing>> {
    let Some(holders) = matching(holders) else {
        return Ok(Vec::new());
    };
    promote(conn, &format!("mq_message h FORCE INDEX (PRIMARY) WHERE {holders} AND holds_key = 1"))
        .await
}

/// `holders` is a table `h` with the columns of `mq_message` that name a row and a key.
async fn promote(conn: &mut MySqlConnection, holders: &str) -> Result<Vec<Passing>> {
    let sql = format!(
        "SELECT h.id, h.copy, h.group_id, h.ordering_key, (
            SELECT CONCAT('[', m.id, ',', m.copy, ',', {due} + {ONE_ROW}, ']')
            FROM mq_message m FORCE INDEX (by_lane)
            WHERE m.topic = h.topic AND m.lane = h.group_id * 16 + {waiting}
                AND m.lane_at = CRC32(h.ordering_key) AND m.ordering_key = h.ordering_key
            ORDER BY m.topic, m.lane, m.lane_at, m.id LIMIT 1)
        FROM {holders}",
        due = micros("m.execute_at"),
        waiting = Kind::Waiting,
    );
    let (mut passings, mut nexts) = (Vec::new(), Vec::new());
    for row in fetch(conn, sql).await? {
        let next = get::<Option<&[u8]>>(&row, 4)?.map(serde_json::from_slice).transpose();
        let next = match next.map_err(super::Error::unexpected)? {
            Some((id, copy, due)) => {
                nexts.push(RowId { copy, id });
                Successor::Promoted(RowId { copy, id }, Micros(due))
            }
            None => Successor::Nobody,
        };
        passings.push(Passing { holder: RowId::read(&row)?, key: Key::read(&row, 2)?, next });
    }

    let locked =
        rows::lock(conn, nexts, &format!("status = 0 AND stage = {}", Kind::Waiting)).await?;
    let mut promoted = Vec::new();
    for Passing { key, next, .. } in &mut passings {
        match *next {
            Successor::Promoted(row, _) if locked.contains(&row) => promoted.push((&*key, row.id)),
            Successor::Promoted(..) => *next = Successor::Locked,
            _ => {}
        }
    }
    rows::update(conn, &format!("stage = {}, holds_key = 1", Kind::Ready), locked).await?;
    order::set_holders(conn, &promoted).await?;
    Ok(passings)
}

/// Needs the topic's lock.
async fn free_unwanted(conn: &mut MySqlConnection, passings: &[Passing]) -> Result<()> {
    let unwanted = passings.iter().filter(|passing| passing.next == Successor::Nobody);
    let keys: Vec<&Key> = unwanted.map(|passing| &passing.key).collect();
    order::free(conn, &keys).await
}

async fn sweep(conn: &mut MySqlConnection, from: Option<&Key>) -> Result<Option<Key>> {
    let after = from.map_or("TRUE".to_owned(), |Key { group, bytes }| {
        let (group, key) = (group.0, literal(bytes));
        format!("group_id > {group} OR (group_id = {group} AND ordering_key > {key})")
    });
    let sql = format!(
        "SELECT group_id, ordering_key, (SELECT topic FROM mq_group g WHERE g.id = o.group_id AND {ORPHANED})
        FROM mq_order o WHERE {after} ORDER BY group_id, ordering_key LIMIT {KEYS_PER_STATEMENT}"
    );
    let found = fetch(conn, sql).await?;
    let mut orphans: HashMap<String, Vec<Key>> = HashMap::new();
    for row in &found {
        let topic = text(row, 2)?;
        if !topic.is_empty() {
            orphans.entry(topic).or_default().push(Key::read(row, 0)?);
        }
    }
    for (topic, keys) in orphans {
        if !begin_and_lock(conn, &topic).await?.busy {
            // Checked again under the lock, because another instance may have swept them since.
            let holders = format!(
                "(SELECT message_id AS id, 0 AS copy, {topic} AS topic, group_id, ordering_key
                FROM mq_order o WHERE ({keys}) AND {ORPHANED}) h",
                topic = literal(topic),
                keys = order::condition(&keys),
            );
            let passings = promote(conn, &holders).await?;
            free_unwanted(conn, &passings).await?;
            execute(conn, "COMMIT").await?;
        }
    }
    let last = found.last().filter(|_| found.len() == KEYS_PER_STATEMENT);
    last.map(|row| Key::read(row, 0)).transpose()
}
