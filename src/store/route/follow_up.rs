//! What a message that has ended still owes: its [`debts`], and its ordering key to the next in line.
//!
//! A settle passes the key on itself when there is a next message. Every other ending leaves the row in
//! [`State::FollowUp`], for the holder of the topic's lock.

use std::collections::HashMap;

use sqlx::MySqlConnection;

use super::order::{self, KEYS_PER_STATEMENT, Key};
use super::{Routed, debts};
use crate::Priority;
use crate::store::claim::successors;
use crate::store::claim::take::take_ended;
use crate::store::lane::{INDEX_ORDER, ONE_ROW};
use crate::store::rows::{self, BY_ID, matching};
use crate::store::sql::{execute, fetch, get, literal, micros, text};
use crate::store::state::{keeps_order, key_hash};
use crate::store::topic_lock::try_begin_with_lock;
use crate::store::{
    Claimant, Error, Lane, Progress, Result, Row, RowId, State, Store, Transition, Window,
};
use crate::time::Micros;

/// A key whose holder has finished.
struct Passing {
    holder: RowId,
    key: Key,
    next: Successor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Successor {
    /// This transaction has it locked, and makes it ready. It fell due at this time.
    Ready(RowId, Micros),
    /// This transaction has it locked, and claims it.
    Claimed(RowId),
    /// Someone else has it locked, so the key stays where it is.
    Locked,
    Nobody,
}

impl Store {
    /// `None` if another instance has the topic's ordering keys.
    pub(crate) async fn follow_up(&self, lane: &Lane, window: Window) -> Result<Option<Routed>> {
        self.work.run(|conn| Box::pin(follow_up(conn, lane, window))).await
    }

    /// Checks one batch of keys after `from`, and passes on those whose holder was deleted by hand.
    /// Returns where to go on, or `None` at the end.
    pub(crate) async fn sweep_keys(&self, from: Option<&Key>) -> Result<Option<Key>> {
        self.work.run(|conn| Box::pin(sweep(conn, from))).await
    }
}

async fn follow_up(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
) -> Result<Option<Routed>> {
    let Some(now) = try_begin_with_lock(conn, &lane.topic).await? else { return Ok(None) };
    let (mut ended, progress) = take_ended(conn, lane, window, Micros(i64::MAX)).await?;
    let (passings, _) = find_successors(conn, ended.clone(), &[]).await?;
    pass_or_free(conn, &passings).await?;
    let mut routed = Routed::default();
    for Passing { holder, key, next } in passings {
        match next {
            Successor::Ready(_, due) => routed.note_ready(key.group, Priority::Normal, due),
            Successor::Locked => ended.retain(|row| *row != holder),
            Successor::Claimed(_) | Successor::Nobody => {}
        }
    }
    debts::pay(conn, &lane.topic, ended.clone()).await?;
    routed.progress = Progress { now, rows: ended.len(), ..progress };
    rows::update(conn, &Transition::FollowedUp.sql(), ended).await?;
    execute(conn, "COMMIT").await?;
    Ok(Some(routed))
}

/// What a settle does with the keys of its done messages.
pub(crate) struct PassedOn {
    /// The holders that have a successor, with the due time of that one unless it is claimed.
    pub(crate) holders: HashMap<RowId, Option<Micros>>,
    pub(crate) claimed: Vec<Row>,
    /// The statements that do it.
    pub(crate) sql: String,
}

/// The groups of the `claimants` get their successors claimed, and the others get them ready.
pub(crate) async fn pass_keys_on(
    conn: &mut MySqlConnection,
    holders: Vec<RowId>,
    claimants: &[Claimant],
) -> Result<PassedOn> {
    let passed = |passing: &Passing| match passing.next {
        Successor::Ready(_, due) => Some((passing.holder, Some(due))),
        Successor::Claimed(_) => Some((passing.holder, None)),
        Successor::Locked | Successor::Nobody => None,
    };
    let (passings, mut claimed) = find_successors(conn, holders, claimants).await?;
    let sql = promotions(&passings) + &successors::claim_sql(conn, &mut claimed, claimants).await?;
    Ok(PassedOn { holders: passings.iter().filter_map(passed).collect(), claimed, sql })
}

/// For each of these locked holders, locks the lowest id in its key's line, if there is one.
async fn find_successors(
    conn: &mut MySqlConnection,
    holders: Vec<RowId>,
    claimants: &[Claimant],
) -> Result<(Vec<Passing>, Vec<Row>)> {
    let Some(holders) = matching(holders) else { return Ok(Default::default()) };
    // A holder that is still `Blocked` is in a brief claim.
    let holds = format!("(holds_key = 1 OR state = {})", State::Blocked);
    let passing = format!("{holders} AND {holds} AND NOT {}", keeps_order());
    let holders = format!("mq_message h FORCE INDEX (PRIMARY) WHERE {passing}");
    lock_successors(conn, &holders, claimants).await
}

/// `holders` is a table `h` with the columns of `mq_message` that name a row and a key. Also returns
/// the successors that the `claimants` can have.
async fn lock_successors(
    conn: &mut MySqlConnection,
    holders: &str,
    claimants: &[Claimant],
) -> Result<(Vec<Passing>, Vec<Row>)> {
    let sql = format!(
        "SELECT h.id, h.copy, h.group_id, h.ordering_key, (
            SELECT CONCAT('[', m.id, ',', m.copy + {ONE_ROW}, ']')
            FROM mq_message m FORCE INDEX (by_lane)
            WHERE m.topic = h.topic AND m.state = {blocked} AND m.group_id = h.group_id
                AND m.sort_key = {hash} AND m.id <> h.id AND m.ordering_key = h.ordering_key
            {INDEX_ORDER}, m.id LIMIT 1) AS successor
        FROM {holders}",
        blocked = State::Blocked,
        hash = key_hash("h.ordering_key"),
    );
    let mut found = Vec::new();
    for row in fetch(conn, sql).await? {
        let next = get::<Option<&[u8]>>(&row, "successor")?.map(serde_json::from_slice).transpose();
        let next = next.map_err(Error::unexpected)?.map(|(id, copy)| RowId { copy, id });
        found.push((RowId::read(&row)?, Key::read(&row)?, next));
    }

    let columns = match claimants {
        [] => format!("{} AS due", micros("execute_at")),
        _ => successors::columns(claimants),
    };
    let (nexts, blocked) =
        (found.iter().filter_map(|it| it.2).collect(), format!("state = {}", State::Blocked));
    let locked = rows::lock_and_read(conn, None, nexts, &columns, &blocked).await?.rows;
    let (claimed, mut fates) = (successors::read(&locked)?, HashMap::new());
    for row in &locked {
        let id = RowId::read(row)?;
        fates.insert(id, Successor::Ready(id, Micros(get(row, "due")?)));
    }
    fates.extend(claimed.iter().map(|row| (row.id, Successor::Claimed(row.id))));
    let fate = |next| fates.get(&next).copied().unwrap_or(Successor::Locked);
    let passings = found.into_iter().map(|(holder, key, next)| Passing {
        holder,
        key,
        next: next.map_or(Successor::Nobody, fate),
    });
    Ok((passings.collect(), claimed))
}

/// The statements that give each key to its successor, and make those ready that are not claimed.
fn promotions(passings: &[Passing]) -> String {
    let (mut holders, mut ready) = (Vec::new(), Vec::new());
    for Passing { key, next, .. } in passings {
        if let Successor::Ready(row, _) | Successor::Claimed(row) = *next {
            holders.push((key, row.id));
            ready.extend(matches!(next, Successor::Ready(..)).then_some(row));
        }
    }
    if holders.is_empty() {
        return String::new();
    }
    let update = |ids| format!("UPDATE {BY_ID} SET {} WHERE {ids};", Transition::Ready.sql());
    let ready = matching(ready).map(update).unwrap_or_default();
    format!("{ready} {};", order::holders_sql(holders.into_iter()))
}

/// Needs the topic's lock.
async fn pass_or_free(conn: &mut MySqlConnection, passings: &[Passing]) -> Result<()> {
    for passings in passings.chunks(KEYS_PER_STATEMENT) {
        let unwanted = passings.iter().filter(|passing| passing.next == Successor::Nobody);
        let free = order::free_sql(unwanted.map(|passing| &passing.key));
        execute(conn, promotions(passings) + &free).await?;
    }
    Ok(())
}

/// A condition for the keys `o` whose holder is gone. One that may be in a brief claim is not.
fn orphaned() -> String {
    format!(
        "NOT EXISTS (SELECT 1 FROM mq_message m FORCE INDEX (PRIMARY)
        WHERE m.id = o.message_id AND m.group_id = o.group_id AND (m.holds_key = 1 OR (m.state = {blocked} AND EXISTS (
            SELECT 1 FROM mq_claim c WHERE c.topic = m.topic AND c.state = m.state AND c.group_id = m.group_id
                AND m.id BETWEEN c.least_id AND c.most_id))))",
        blocked = State::Blocked,
    )
}

async fn sweep(conn: &mut MySqlConnection, from: Option<&Key>) -> Result<Option<Key>> {
    let after = from.map_or("TRUE".to_owned(), |Key { group, bytes }| {
        let (group, key) = (group.0, literal(bytes));
        format!("group_id > {group} OR (group_id = {group} AND ordering_key > {key})")
    });
    let orphaned = orphaned();
    let sql = format!(
        "SELECT group_id, ordering_key, (SELECT topic FROM mq_group g WHERE g.id = o.group_id AND {orphaned}) AS topic
        FROM mq_order o WHERE {after} ORDER BY group_id, ordering_key LIMIT {KEYS_PER_STATEMENT}"
    );
    let found = fetch(conn, sql).await?;
    let mut orphans: HashMap<String, Vec<Key>> = HashMap::new();
    for row in &found {
        let topic = text(row, "topic")?;
        if !topic.is_empty() {
            orphans.entry(topic).or_default().push(Key::read(row)?);
        }
    }
    for (topic, keys) in orphans {
        if try_begin_with_lock(conn, &topic).await?.is_some() {
            // Checked again under the lock, because another instance may have swept them since.
            // The id is 0 so that a named holder which is still in line gets its key back first.
            let holders = format!(
                "(SELECT CAST(0 AS UNSIGNED) AS id, 0 AS copy, {topic} AS topic, group_id, ordering_key
                FROM mq_order o WHERE ({keys}) AND {orphaned}) h",
                topic = literal(topic),
                keys = order::condition(&keys),
            );
            let (passings, _) = lock_successors(conn, &holders, &[]).await?;
            pass_or_free(conn, &passings).await?;
            execute(conn, "COMMIT").await?;
        }
    }
    let last = found.last().filter(|_| found.len() == KEYS_PER_STATEMENT);
    last.map(Key::read).transpose()
}
