//! The router's part: it takes the keys of committed messages whose senders did not, and closes the
//! duplicates and the superseded.

use std::collections::{BTreeMap, HashMap, HashSet};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::holders::{self, Hold, KEYS_PER_STATEMENT};
use super::rules::{Candidate, Decision, Holder, Unstarted, decide};
use super::{key_rows, take_over};
use crate::records::FailureKind;
use crate::store::message::Listed;
use crate::store::rows::{self, BY_ID};
use crate::store::sql::{
    PROBE, datetime, execute, fetch, get, join, list, literal, micros, optional_micros, text,
    with_json,
};
use crate::store::state::{EXPIRED, UNSTARTED};
use crate::store::{GroupId, Marks, Result, RowId, Transition, failures};
use crate::time::Micros;

/// What became of the rows that had to be admitted. Those that it does not name were admitted for all.
#[derive(Debug, Default)]
pub(crate) struct Admission {
    pub(crate) closed: HashSet<RowId>,
    /// These are left for another pass, mostly because an open transaction has their key.
    pub(crate) waiting: HashSet<RowId>,
    /// These go to only some groups.
    pub(crate) only_for: HashMap<RowId, Vec<GroupId>>,
}

/// Decides about those of these locked rows that need it, and brings their marks and due times up to
/// date. `cut` is a `sort_key` that may have further rows.
pub(in crate::store) async fn admit(
    conn: &mut MySqlConnection,
    topic: &str,
    listed: Vec<&mut Listed>,
    groups: &[GroupId],
    cut: Option<Micros>,
) -> Result<Admission> {
    let mut listed: HashMap<RowId, _> = (listed.into_iter().map(|it| (it.row.id, &mut it.row)))
        .filter(|(_, row)| row.group == GroupId::NONE && !row.content.marks.has(Marks::ADMITTED))
        .filter(|(_, row)| row.content.dedup_key.as_ref().is_some_and(|key| !key.is_empty()))
        .collect();
    let candidates = candidates(conn, listed.keys().copied().collect()).await?;
    let by_key = Vec::from_iter(candidates.chunk_by(|a, b| a.key == b.key));
    let holders = lock_holders(conn, topic, by_key.iter().map(|it| &*it[0].key).collect()).await?;
    let is_cut = |it: &Candidate| listed.get(&it.row).map(|row| row.sort_key) == cut;
    let decisions = (by_key.iter().zip(&holders))
        .map(|(all, holder)| decide(all, holder.as_ref(), groups, is_cut(&all[0])));
    let mut decisions: Vec<Decision> = decisions.collect();

    let takers = decisions.iter().zip(&holders).filter(|(decision, _)| decision.takes_key);
    let takers = takers.filter_map(|(decision, holder)| {
        Some((decision.admitted.as_ref()?, holder.as_ref().map(|holder| holder.id)))
    });
    let taken = take(conn, topic, &Vec::from_iter(takers)).await?;
    decisions.retain(|it| {
        !it.takes_key || it.admitted.as_ref().is_some_and(|it| taken.contains(&it.row.id))
    });
    write(conn, &decisions).await?;

    let mut admission = Admission::default();
    for Decision { admitted, only_for, closed, .. } in decisions {
        admission.closed.extend(closed.iter().map(|(row, ..)| *row));
        if let Some(admitted) = admitted
            && let Some(row) = listed.remove(&admitted.row)
        {
            row.content.marks = admitted.marks;
            row.execute_at = admitted.due_by.map_or(row.execute_at, |by| by.min(row.execute_at));
            admission.only_for.extend(only_for.map(|groups| (row.id, groups)));
        }
    }
    admission.waiting = listed.into_keys().filter(|row| !admission.closed.contains(row)).collect();
    Ok(admission)
}

fn due_by_column() -> String {
    optional_micros("due_by") + " AS due_by"
}

fn due_by(row: &MySqlRow) -> Result<Option<Micros>> {
    Ok(get::<Option<i64>>(row, "due_by")?.map(Micros))
}

/// In the order of keys and ids, with the marks that they will have.
async fn candidates(conn: &mut MySqlConnection, ids: Vec<RowId>) -> Result<Vec<Candidate>> {
    let columns = format!(
        "dedup_key, dedup_until, marks, {EXPIRED} AS expired, {} AS sent, {}",
        micros("created_at"),
        due_by_column()
    );
    let mut candidates = Vec::new();
    for row in rows::read(conn, &columns, ids, "").await? {
        let until = text(&row, "dedup_until")?;
        let asked = Marks::DEDUP_UNTIL.into_iter().find(|(name, _)| *name == until);
        let marks = Marks(get(&row, "marks")?) | asked.unwrap_or_default().1 | Marks::ADMITTED;
        candidates.push(Candidate {
            row: RowId::read(&row)?,
            key: get(&row, "dedup_key")?,
            marks,
            sent_at: Micros(get(&row, "sent")?),
            due_by: due_by(&row)?.filter(|_| marks.has(Marks::DEBOUNCED)),
            lapsed: marks.has(Marks::FREES_KEY) && get(&row, "expired")?,
        });
    }
    candidates.sort_unstable_by(|a, b| (&a.key, a.row.id).cmp(&(&b.key, b.row.id)));
    Ok(candidates)
}

/// The holder of each key. A row that is locked here starts only after our commit, and so after the
/// commits of all the candidates.
async fn lock_holders(
    conn: &mut MySqlConnection,
    topic: &str,
    keys: Vec<&[u8]>,
) -> Result<Vec<Option<Holder>>> {
    let states =
        holders::committed(conn, &Vec::from_iter(keys.iter().map(|key| holders::ask(topic, key))))
            .await?;
    let yielding = states.iter().filter_map(|it| it.holder).filter(|it| it.1 == Hold::UntilStart);
    let ids = list(yielding.map(|(id, _)| id));
    let mut unstarted = HashMap::<u64, Vec<Unstarted>>::new();
    let mut busy = HashSet::new();
    if !ids.is_empty() {
        let sql = format!("SELECT id, copy FROM {BY_ID} WHERE id IN ({ids}) AND {UNSTARTED}");
        let seen = rows::ids(&fetch(conn, sql.clone()).await?)?;
        let columns =
            format!("group_id, marks, {} AS due, {}", micros("execute_at"), due_by_column());
        let locked = rows::lock_and_read(conn, None, seen, &columns, UNSTARTED).await?.rows;
        for row in &locked {
            unstarted.entry(get(row, "id")?).or_default().push(Unstarted {
                row: RowId::read(row)?,
                group: GroupId(get(row, "group_id")?),
                debounced: Marks(get(row, "marks")?).has(Marks::DEBOUNCED),
                due: Micros(get(row, "due")?),
                due_by: due_by(row)?,
            });
        }
        // Read again, because the router of another instance may have made copies meanwhile.
        let locked: HashSet<RowId> = rows::ids(&locked)?.into_iter().collect();
        let others = rows::ids(&fetch(conn, sql).await?)?.into_iter();
        busy.extend(others.filter(|row| !locked.contains(row)).map(|row| row.id));
    }
    let mut holder = |(id, hold)| {
        let unstarted = unstarted.remove(&id).unwrap_or_default();
        // If it has started everywhere since the first read, it has released its key.
        let started = hold == Hold::UntilStart && unstarted.is_empty() && !busy.contains(&id);
        Holder {
            id,
            hold: if started { Hold::Released } else { hold },
            unstarted,
            busy: busy.contains(&id),
        }
    };
    Ok(states.into_iter().map(|state| state.holder.map(&mut holder)).collect())
}

/// Gives each message its key, which the given holder may have had. Returns the ids of those that got it.
///
/// An `INSERT` cannot pass over a key that an open transaction has, so a read that refuses to wait goes
/// first. When that fails, the keys are halved until the locked ones are found.
async fn take(
    conn: &mut MySqlConnection,
    topic: &str,
    takers: &[(&Candidate, Option<u64>)],
) -> Result<HashSet<u64>> {
    let (mut taken, topic_sql) = (HashSet::new(), literal(topic));
    let mut parts = Vec::from_iter(takers.chunks(KEYS_PER_STATEMENT / 2).rev());
    while let Some(part) = parts.pop() {
        let keys = key_rows(topic, part.iter().map(|(it, _)| &*it.key));
        let row =
            |(it, _): &(&Candidate, _)| format!("({topic_sql},{},{})", literal(&it.key), it.row.id);
        let sql = format!(
            "SELECT message_id {keys} FOR UPDATE NOWAIT;
            INSERT INTO mq_dedup (topic, dedup_key, message_id) VALUES {rows}{take_over};
            SELECT message_id {keys}",
            rows = list(part.iter().map(row)),
            take_over =
                take_over(&format!("'{}'", list(part.iter().filter_map(|(_, holder)| *holder)))),
        );
        match fetch(conn, sql).await {
            Ok(rows) => {
                for row in &rows {
                    taken.insert(get(row, "message_id")?);
                }
            }
            Err(error) if error.is_locked() => {
                // A server can be set to roll the whole transaction back.
                execute(conn, PROBE).await?;
                if part.len() > 1 {
                    parts.extend(part.chunks(part.len().div_ceil(2)).rev());
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(taken)
}

async fn write(conn: &mut MySqlConnection, decisions: &[Decision]) -> Result<()> {
    let mut closed = HashMap::<FailureKind, Vec<_>>::new();
    for (row, reason, winner) in decisions.iter().flat_map(|it| &it.closed) {
        closed.entry(*reason).or_default().push((row.id, row.copy, *winner));
    }
    for (reason, rows) in closed {
        let (kind, words) = match reason {
            FailureKind::Superseded => ("superseded", "superseded by"),
            _ => ("duplicate", "a duplicate of"),
        };
        // As admitted, so that a resend delivers it. It has no key to free.
        let sql = format!(
            "UPDATE JSON_TABLE(?, '$[*]' COLUMNS (row_id BIGINT UNSIGNED PATH '$[0]', row_copy INT PATH '$[1]',
                winner BIGINT UNSIGNED PATH '$[2]')) j
            STRAIGHT_JOIN {BY_ID} ON id = j.row_id AND copy = j.row_copy
            SET marks = marks & ~{frees} | {admitted}, {close}, failures = {failures}",
            close = Transition::CLOSE.sql(),
            frees = Marks::FREES_KEY,
            admitted = Marks::ADMITTED,
            failures = failures::only(kind, &format!("CONCAT('{words} message ', j.winner)")),
        );
        with_json(conn, sql, rows).await?;
    }

    let carried = Vec::from_iter(decisions.iter().filter_map(|it| it.carried.as_ref()));
    rows::update(conn, &set_due_by(&carried), carried.iter().map(|it| it.row)).await?;
    let mut admitted = BTreeMap::<u8, Vec<&Candidate>>::new();
    for candidate in decisions.iter().filter_map(|it| it.admitted.as_ref()) {
        admitted.entry(candidate.marks.0).or_default().push(candidate);
    }
    for (marks, all) in admitted {
        // Not LEAST, which fails on a date that does not exist.
        let set = format!(
            "marks = {marks}, {}, execute_at = IF(due_by < execute_at, due_by, execute_at), {}",
            set_due_by(&all),
            Transition::Admit.sql()
        );
        rows::update(conn, &set, all.iter().map(|it| it.row)).await?;
    }
    Ok(())
}

fn set_due_by(all: &[&Candidate]) -> String {
    let case = |it: &&Candidate| {
        Some(format!("WHEN {} THEN TIMESTAMP'{}'", it.row.id, datetime(it.due_by?)))
    };
    match join(all.iter().filter_map(case), " ") {
        cases if cases.is_empty() => "due_by = NULL".into(),
        cases => format!("due_by = CASE id {cases} END"),
    }
}
