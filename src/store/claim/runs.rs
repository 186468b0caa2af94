//! Runs: several messages of one ordering key under one claim.
//!
//! A run is the `Running` rows of one key and token, in the order of their ids. They have the key's hash
//! as their `sort_key`, so the index keeps them together. The last holds the key, so a handler's
//! transaction can mark any first part of the run done without touching that.
//!
//! Any other ending goes through [`collapse`], which leaves one message of the run to be settled.

use std::collections::{HashMap, HashSet};

use sqlx::MySqlConnection;

use super::brief::Owner;
use super::claimant::Claimant;
use crate::chunks::fitting;
use crate::records::Status;
use crate::store::lane::STOP_AT_END;
use crate::store::message::{self, Listed};
use crate::store::route::order::{Key, set_holders};
use crate::store::rows::{self, BY_ID, matching};
use crate::store::sql::{NOW, execute, fetch, fetch_and_last, get, join, literal};
use crate::store::state::key_hash;
use crate::store::{
    Fence, Lane, Marks, OrderingKey, Position, Result, Row, RowId, RunPart, Settle,
};
use crate::store::{State, Store, Transition, Window, failures};

/// Keeps a statement of the longest keys within the smallest packet.
const KEYS_PER_STATEMENT: usize = 200;
const BACK_IN_LINE: &str =
    "went back in line, since an earlier message of its run was not done (not counted)";

/// A claimed message that holds its ordering key.
#[derive(Debug)]
pub(crate) struct Head {
    pub(crate) fence: Fence,
    pub(crate) key: Vec<u8>,
    pub(crate) tenant: Option<Vec<u8>>,
}

impl Store {
    /// Claims for each head the messages next in line for its key, each under its head's token.
    ///
    /// A run ends before a message that has to be looked at alone: one that has expired, has another
    /// tenant, or has been in `suspect` crashes.
    pub(crate) async fn extend_runs(
        &self,
        heads: &[Head],
        (window, suspect): (Window, u8),
        by: &Claimant,
    ) -> Result<Vec<Vec<Row>>> {
        self.work
            .run(|conn| {
                Box::pin(async move {
                    let runs = take_followers(conn, heads, (window, suspect), by).await?;
                    claim_followers(conn, heads, &runs, by).await?;
                    execute(conn, "/* mq:run */ COMMIT").await.map(|_| runs)
                })
            })
            .await
    }
}

async fn take_followers(
    conn: &mut MySqlConnection,
    heads: &[Head],
    (window, suspect): (Window, u8),
    by: &Claimant,
) -> Result<Vec<Vec<Row>>> {
    let (lane, share) = (
        Lane::new(&by.group.topic, by.group.id, State::Blocked),
        window.rows.div_ceil(heads.len().max(1)),
    );
    let sql = format!(
        "BEGIN; SELECT id, copy, token FROM {BY_ID} WHERE {ids} AND state = {running} AND holds_key = 1
        FOR UPDATE SKIP LOCKED; SELECT {guard} <=> 1",
        ids = matching(heads.iter().map(|head| head.fence.row)).unwrap_or("FALSE".into()),
        running = State::Running,
        guard = by.guard(State::Blocked),
    );
    let (locked, allowed) = fetch_and_last::<bool>(conn, sql).await?;
    let fence = |row| Ok(Fence { row: RowId::read(row)?, token: get(row, "token")? });
    let held = locked.iter().map(fence).collect::<Result<HashSet<_>>>()?;
    let held = heads.iter().enumerate().filter(|(_, head)| allowed && held.contains(&head.fence));

    let mut lines = vec![Vec::new(); heads.len()];
    for heads in Vec::from_iter(held).chunks(KEYS_PER_STATEMENT) {
        let select = |(n, head): &(usize, &Head)| {
            format!(
                "(SELECT {STOP_AT_END} {n} AS n, id, copy {} AND sort_key = {} ORDER BY sort_key, id LIMIT {share})",
                lane.entries(Position::HEAD),
                key_hash(&literal(&head.key)),
            )
        };
        for row in fetch(conn, join(heads.iter().map(select), " UNION ALL ")).await? {
            let line = lines.get_mut(get::<u64>(&row, "n")? as usize);
            line.into_iter().zip([RowId::read(&row)?]).for_each(|(line, row)| line.push(row));
        }
    }
    let fit = format!(
        "{} AND crash_count < {suspect} AND execute_at <= {NOW} AND (expires_at IS NULL OR expires_at > {NOW})",
        lane.condition()
    );
    let columns = Listed::columns(window.bytes / window.rows.max(1));
    let mut locked = HashMap::new();
    for row in rows::lock_and_read(conn, None, lines.concat(), &columns, &fit).await?.rows {
        locked.insert(RowId::read(&row)?, Listed::read(&row)?);
    }

    for (head, line) in heads.iter().zip(&mut lines) {
        line.sort_unstable_by_key(|row| row.id);
        // Two keys can have one hash.
        line.retain(|row| locked.get(row).is_none_or(|it| has_key(&it.row, head)));
    }
    let mut followers = Vec::new();
    for (head, line) in heads.iter().zip(lines) {
        // A lower id has come into the line late, and the ids of a run must ascend.
        let follows =
            |it: &Listed| it.row.id.id > head.fence.row.id && it.row.content.tenant == head.tenant;
        followers.extend(line.iter().map_while(|row| locked.remove(row).filter(follows)));
    }
    followers.truncate(fitting(followers.iter().map(|it| it.size), window.bytes).min(window.rows));
    let mut followers = message::load(conn, followers).await?.into_iter().peekable();
    let run = |head| std::iter::from_fn(|| followers.next_if(|row| has_key(row, head))).collect();
    Ok(heads.iter().map(run).collect())
}

fn has_key(row: &Row, head: &Head) -> bool {
    row.content.ordering_key.as_ref() == Some(&head.key)
}

async fn claim_followers(
    conn: &mut MySqlConnection,
    heads: &[Head],
    runs: &[Vec<Row>],
    by: &Claimant,
) -> Result<()> {
    let (mut by_token, mut extended, mut holders) =
        (HashMap::<u64, Vec<RowId>>::new(), Vec::new(), Vec::new());
    for (head, run) in heads.iter().zip(runs) {
        let Some(last) = run.last() else { continue };
        by_token.entry(head.fence.token).or_default().extend(run.iter().map(|row| row.id));
        extended.push(head.fence.row);
        holders.push((Key { group: by.group.id, bytes: head.key.clone() }, last.id));
    }
    for (token, followers) in by_token {
        rows::update(conn, &Owner { token, ..by.owner() }.assignments(), followers).await?;
    }
    rows::update(conn, &Transition::LeadRun.sql(), extended).await?;
    give_keys(conn, &holders).await
}

async fn give_keys(conn: &mut MySqlConnection, holders: &[(Key, RowId)]) -> Result<()> {
    rows::update(conn, "holds_key = 1", holders.iter().map(|(_, row)| *row)).await?;
    set_holders(conn, &Vec::from_iter(holders.iter().map(|(key, row)| (key, row.id)))).await
}

/// Reduces the run of each of these locked claims to that one message, which then holds the key.
///
/// Returns the claims that must not be written: `true` for those that have to wait for a lock, and
/// `false` for those that have gone back in line with their run.
pub(crate) async fn collapse(
    conn: &mut MySqlConnection,
    settles: &[&Settle],
) -> Result<HashMap<Fence, bool>> {
    let parts: HashMap<Fence, RunPart> =
        settles.iter().filter_map(|it| Some((it.fence, it.run?))).collect();
    let Some(ids) = matching(parts.keys().map(|fence| fence.row)) else {
        return Ok(HashMap::new());
    };
    let sql = format!(
        "SELECT m.id, m.copy, m.group_id, m.sort_key FROM (SELECT DISTINCT topic, group_id, sort_key FROM {BY_ID}
            WHERE {ids} AND state = {running} AND sort_key = {hash}) h
        STRAIGHT_JOIN mq_message m FORCE INDEX (by_lane)
            ON m.topic = h.topic AND m.state = {running} AND m.group_id = h.group_id AND m.sort_key = h.sort_key",
        running = State::Running,
        hash = key_hash("ordering_key"),
    );
    let (seen, running) = (fetch(conn, sql).await?, format!("state = {}", State::Running));
    let columns = "group_id, sort_key, ordering_key, token, marks";
    let locked = rows::lock_and_read(conn, None, rows::ids(&seen)?, columns, &running).await?.rows;
    let locked_ids: HashSet<RowId> = rows::ids(&locked)?.into_iter().collect();
    let stretch =
        |row| -> Result<(u32, i64)> { Ok((get(row, "group_id")?, get(row, "sort_key")?)) };
    let mut incomplete = HashSet::new();
    for row in &seen {
        if !locked_ids.contains(&RowId::read(row)?) {
            incomplete.insert(stretch(row)?);
        }
    }
    let (mut runs, mut skipped) =
        (HashMap::<(Key, u64), Vec<(Fence, Marks)>>::new(), HashMap::new());
    for row in &locked {
        let fence = Fence { row: RowId::read(row)?, token: get(row, "token")? };
        if !incomplete.contains(&stretch(row)?) {
            runs.entry((Key::read(row)?, fence.token))
                .or_default()
                .push((fence, Marks(get(row, "marks")?)));
        } else if parts.contains_key(&fence) {
            skipped.insert(fence, true);
        }
    }

    let (mut updates, mut holders) = (HashMap::<String, Vec<RowId>>::new(), Vec::new());
    for ((key, _), mut run) in runs {
        run.sort_unstable_by_key(|(fence, _)| fence.row.id);
        let through = run.iter().position(|(fence, _)| parts.get(fence) == Some(&RunPart::Through));
        let (before, rest) = run.split_at(through.unwrap_or(0));
        let ((kept, _), after) = (rest[0], &rest[1..]);
        let others = before.iter().chain(after).filter(|(fence, _)| parts.contains_key(fence));
        skipped.extend(others.map(|(fence, _)| (*fence, false)));
        let Some(part) = parts.get(&kept) else { continue };

        let done = Transition::end(Status::Done, OrderingKey::Gone).sql();
        updates.entry(done).or_default().extend(before.iter().map(|(fence, _)| fence.row));
        let crashed = *part == RunPart::Front { crashed: true };
        let (cancelled, waiting): (Vec<_>, Vec<_>) =
            after.iter().partition(|(_, marks)| marks.has(Marks::CANCELLED));
        let close = Transition::end(Status::Closed, OrderingKey::Gone).sql();
        // With a history, because a handler may have seen them and a cancel would be too late.
        let back = failures::because(Transition::LeaveRun { crashed }, BACK_IN_LINE);
        for (set, members) in [(close, cancelled), (back, waiting)] {
            let ids = members.into_iter().map(|(fence, _): &(Fence, Marks)| fence.row);
            updates.entry(set).or_default().extend(ids);
        }
        holders.extend((!after.is_empty()).then_some((key, kept.row)));
    }
    for (set, ids) in updates {
        rows::update(conn, &set, ids).await?;
    }
    give_keys(conn, &holders).await.map(|()| skipped)
}
