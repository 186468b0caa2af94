//! Ending claims. Every write here is fenced by the claim's token.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::brief::{self, Holder, UNWRITTEN};
use super::handover::{Successor, promote_after};
use super::rows::{self, BY_ID, matching};
use super::sql::{NOW, NOW_MICROS, execute, fetch_and_last, get, with_json};
use super::{Counts, GroupId, Kind, RowId, Store, failures};
use crate::limits::split;
use crate::time::Micros;

/// A handler or a dead-letter callback has the row.
pub(super) const CLAIMED: &str = "(status = 1 OR (status = 3 AND stage = 5))";
pub(super) const MARK_DONE: &str = "status = 2, updated_at = UTC_TIMESTAMP(6)";

/// Stands for the token of a row that may be in a brief claim. No claim has one this large.
const NO_TOKEN: u64 = u64::MAX;

/// The right to write one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fence {
    pub(crate) row: RowId,
    pub(crate) token: u64,
}

impl Fence {
    /// From the first three columns.
    pub(super) fn read(row: &MySqlRow) -> sqlx::Result<Self> {
        Ok(Self { row: RowId::read(row)?, token: get(row, 2)? })
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Change {
    Done,
    /// Done, and holding an ordering key.
    DoneInOrder,
    Rewrite(Rewrite),
}

#[derive(Clone, Debug)]
pub(crate) struct Rewrite {
    pub(crate) next: Next,
    pub(crate) counts: Counts,
    /// `None` keeps the due time, and with it the message's place.
    pub(crate) delay: Option<Duration>,
    pub(crate) failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Pending,
    Suspect,
    Dead,
    /// Dead, and giving up its ordering key.
    DeadMovingOn,
    Closed,
}

#[derive(Debug)]
pub(crate) struct Settled {
    pub(crate) now: Micros,
    /// For each claim, what was written, if anything.
    pub(crate) written: Vec<Option<Change>>,
    /// The holders that passed their key on, with the due time of the message that got it.
    pub(crate) passed_on: HashMap<RowId, Micros>,
    /// Still claimed, but locked by someone else. Any other claim was lost.
    pub(crate) locked: HashSet<Fence>,
}

impl Store {
    /// `decide` gives the change for each of `fences`, by index, once its row is locked.
    pub(crate) async fn settle(
        &self,
        fences: &[Fence],
        decide: impl Fn(usize) -> Change + Send,
    ) -> sqlx::Result<Settled> {
        let max_bytes = self.server.batch_bytes();
        self.work.run(|conn| Box::pin(settle(conn, fences, decide, max_bytes))).await
    }

    /// Those of the claims that someone has taken away.
    pub(crate) async fn lost_claims(&self, claims: &[Fence]) -> sqlx::Result<HashSet<Fence>> {
        let mut lost = HashSet::new();
        for claims in claims.chunks(2000) {
            let ids: Vec<RowId> = claims.iter().map(|claim| claim.row).collect();
            // An unwritten row is still in its brief claim.
            let written = format!("AND NOT {UNWRITTEN}");
            let found = self.work.run(|conn| Box::pin(rows::read(conn, "token", ids, &written)));
            let current = fences(&found.await?)?;
            let present: HashSet<RowId> = current.iter().map(|fence| fence.row).collect();
            // A row that is gone was purged after its handler committed.
            let taken = |claim: &&Fence| present.contains(&claim.row) && !current.contains(claim);
            lost.extend(claims.iter().filter(taken));
        }
        Ok(lost)
    }
}

fn fences(rows: &[MySqlRow]) -> sqlx::Result<HashSet<Fence>> {
    rows.iter().map(Fence::read).collect()
}

async fn settle(
    conn: &mut MySqlConnection,
    claims: &[Fence],
    decide: impl Fn(usize) -> Change,
    max_bytes: usize,
) -> sqlx::Result<Settled> {
    let all = matching(claims.iter().map(|fence| fence.row)).unwrap_or("FALSE".into());
    let token = format!("IF(status = 0, {NO_TOKEN}, token)");
    let held = format!("AND ({CLAIMED} OR {UNWRITTEN})");
    let sql = format!(
        "BEGIN; SELECT id, copy, {token} FROM {BY_ID} WHERE {all} {held} FOR UPDATE SKIP LOCKED;
        SELECT {NOW_MICROS}"
    );
    let (found, now) = fetch_and_last(conn, sql).await?;
    let found = fences(&found)?;
    // Read after the lock, because a brief claim cannot end while a row of it is locked unwritten.
    let brief = match claims.iter().all(|fence| found.contains(fence)) {
        true => Vec::new(),
        false => brief::of(conn, claims).await?,
    };
    let by_token: HashMap<u64, Holder> =
        brief.iter().map(|brief| (brief.holder.token, brief.holder)).collect();
    let in_brief_claim = |found: &HashSet<Fence>, fence: &Fence| {
        by_token
            .get(&fence.token)
            .copied()
            .filter(|_| found.contains(&Fence { token: NO_TOKEN, ..*fence }))
    };
    let holds = |found: &HashSet<Fence>, fence: &Fence| {
        in_brief_claim(found, fence).is_some() || found.contains(fence)
    };
    let written = claims.iter().enumerate();
    let written: Vec<_> =
        written.map(|(index, fence)| holds(&found, fence).then(|| decide(index))).collect();

    let (mut rewrites, mut skipped, mut holders) = (Vec::new(), Vec::new(), Vec::new());
    // By the group that a brief claim has yet to write.
    let mut done: HashMap<Option<GroupId>, Vec<RowId>> = HashMap::new();
    let mut unwritten: HashMap<Holder, Vec<RowId>> = HashMap::new();
    let mut counts: HashMap<Holder, usize> = HashMap::new();
    for (fence, change) in claims.iter().zip(&written) {
        let holder = in_brief_claim(&found, fence);
        holder.into_iter().for_each(|holder| *counts.entry(holder).or_default() += 1);
        match change {
            None => skipped.push(*fence),
            Some(Change::Done) => {
                done.entry(holder.map(|holder| holder.group)).or_default().push(fence.row)
            }
            Some(Change::DoneInOrder) => holders.push(fence.row),
            Some(Change::Rewrite(rewrite)) => {
                rewrites.push((fence.row, rewrite));
                holder
                    .into_iter()
                    .for_each(|holder| unwritten.entry(holder).or_default().push(fence.row));
            }
        }
    }
    let still =
        fences(&rows::read(conn, &token, skipped.iter().map(|fence| fence.row), &held).await?)?;
    let locked = skipped.into_iter().filter(|fence| holds(&still, fence)).collect();
    for (holder, rows) in unwritten {
        rows::update(conn, &holder.assignments(), rows).await?;
    }

    // JSON can take six bytes for one.
    let size = |(_, rewrite): &(RowId, &Rewrite)| {
        128 + 6 * rewrite.failure.as_ref().map_or(0, String::len)
    };
    for part in split(&rewrites, size, max_bytes, |count| count) {
        rewrite(conn, &rewrites[part]).await?;
    }
    let mut passed_on = HashMap::new();
    for passing in promote_after(conn, holders.clone()).await? {
        if let Successor::Promoted(_, due) = passing.next {
            passed_on.insert(passing.holder, due);
        }
    }
    let (passed, kept): (Vec<_>, Vec<_>) =
        holders.into_iter().partition(|row| passed_on.contains_key(row));
    rows::update(conn, &format!("{MARK_DONE}, holds_key = 0"), passed).await?;
    done.entry(None).or_default().extend(kept);
    let updates = done.into_iter().filter_map(|(group, rows)| {
        let assign = group.map(|group| format!(", group_id = {}", group.0)).unwrap_or_default();
        Some(format!("UPDATE {BY_ID} SET {MARK_DONE}{assign} WHERE {};", matching(rows)?))
    });
    // Last, and with the commit, because another settle may need the same claim.
    let counts =
        brief.iter().filter_map(|brief| Some(brief.count_off(*counts.get(&brief.holder)?)));
    execute(conn, updates.chain(counts).collect::<String>() + "COMMIT").await?;
    Ok(Settled { now: Micros(now), written, passed_on, locked })
}

async fn rewrite(conn: &mut MySqlConnection, rewrites: &[(RowId, &Rewrite)]) -> sqlx::Result<()> {
    let sql = format!(
        "UPDATE JSON_TABLE(?, '$[*]' COLUMNS (
            id BIGINT UNSIGNED PATH '$[0]', copy INT UNSIGNED PATH '$[1]', status INT PATH '$[2]',
            stage INT PATH '$[3]', retries INT UNSIGNED PATH '$[4]', crashes INT PATH '$[5]',
            callbacks INT PATH '$[6]', delay_us BIGINT PATH '$[7]', failed INT PATH '$[8]',
            error VARCHAR(2100) CHARACTER SET utf8mb4 PATH '$[9]')) j
        STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY) ON m.id = j.id AND m.copy = j.copy
        SET m.status = j.status, m.stage = j.stage, m.retry_count = j.retries, m.token = 0,
            m.crash_count = j.crashes, m.callbacks_left = j.callbacks, m.updated_at = {NOW},
            m.execute_at = IF(j.delay_us < 0, m.execute_at, {NOW} + INTERVAL j.delay_us MICROSECOND),
            m.failures = IF(j.failed, {failures}, m.failures)",
        failures = failures::with("m.failures", "j.error"),
    );
    let values = rewrites.iter().map(|(row, rewrite)| {
        let (status, stage) = match rewrite.next {
            Next::Pending => (0, Kind::Ready),
            Next::Suspect => (0, Kind::Suspect),
            Next::Closed => (4, Kind::Ready),
            Next::Dead => (3, Kind::Ready),
            Next::DeadMovingOn => (3, Kind::Handover),
        };
        let counts = rewrite.counts;
        (
            row.id,
            row.copy,
            status,
            stage as u8,
            counts.retries,
            counts.crashes,
            counts.callbacks_left,
            rewrite.delay.map_or(-1, Micros::span),
            u8::from(rewrite.failure.is_some()),
            rewrite.failure.as_deref().unwrap_or_default(),
        )
    });
    let values: Vec<_> = values.collect();
    with_json(conn, sql, values).await.map(drop)
}
