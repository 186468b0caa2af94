//! Ending claims. Every write here is fenced by the claim's token.

use std::collections::{HashMap, HashSet};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::brief::{self, Brief, Owner, UNWRITTEN};
use super::handover::{Successor, promote_after};
use super::rows::{self, BY_ID, matching};
use super::sql::{NOW_MICROS, execute, fetch_and_last, get};
use super::{GroupId, Result, Rewrite, RowId, Store};
use crate::time::Micros;

/// A handler or a dead-letter callback has the row.
const CLAIMED: &str = "(status = 1 OR (status = 3 AND stage = 5))";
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
    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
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
    ) -> Result<Settled> {
        self.work.run(|conn| Box::pin(settle(self, conn, fences, decide))).await
    }

    /// Those of the claims that someone has taken away.
    pub(crate) async fn lost_claims(&self, claims: &[Fence]) -> Result<HashSet<Fence>> {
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

fn fences(rows: &[MySqlRow]) -> Result<HashSet<Fence>> {
    rows.iter().map(Fence::read).collect()
}

/// The rows that a settle has found, and the brief claims that the unwritten ones may be in.
struct Found<'a> {
    rows: HashSet<Fence>,
    brief: &'a [Brief],
}

impl Found<'_> {
    fn brief_owner(&self, fence: &Fence) -> Option<Owner> {
        let unwritten = self.rows.contains(&Fence { token: NO_TOKEN, ..*fence });
        let mut owners = self.brief.iter().map(|brief| brief.owner);
        owners.find(|owner| unwritten && owner.token == fence.token)
    }

    fn holds(&self, fence: &Fence) -> bool {
        self.brief_owner(fence).is_some() || self.rows.contains(fence)
    }
}

/// The changes of one settle, sorted by the statements that they need.
#[derive(Default)]
struct Writes<'a> {
    /// By the group that a brief claim has yet to write.
    done: HashMap<Option<GroupId>, Vec<RowId>>,
    done_in_order: Vec<RowId>,
    rewrites: Vec<(RowId, &'a Rewrite)>,
    /// Those of the rewrites that are in a brief claim.
    unwritten: HashMap<Owner, Vec<RowId>>,
    /// How many rows leave each brief claim.
    leaving: HashMap<Owner, usize>,
}

impl<'a> Writes<'a> {
    fn add(&mut self, row: RowId, owner: Option<Owner>, change: &'a Change) {
        if let Some(owner) = owner {
            *self.leaving.entry(owner).or_default() += 1;
        }
        match change {
            Change::Done => self.done.entry(owner.map(|it| it.group)).or_default().push(row),
            Change::DoneInOrder => self.done_in_order.push(row),
            Change::Rewrite(rewrite) => {
                self.rewrites.push((row, rewrite));
                if let Some(owner) = owner {
                    self.unwritten.entry(owner).or_default().push(row);
                }
            }
        }
    }

    /// Returns the rows that passed their ordering key on.
    async fn commit(
        mut self,
        store: &Store,
        conn: &mut MySqlConnection,
        brief: &[Brief],
        now: Micros,
    ) -> Result<HashMap<RowId, Micros>> {
        for (owner, rows) in self.unwritten {
            rows::update(conn, &owner.assignments(), rows).await?;
        }
        store.rewrite(conn, &self.rewrites, now).await?;

        let mut passed_on = HashMap::new();
        for passing in promote_after(conn, self.done_in_order.clone()).await? {
            if let Successor::Promoted(_, due) = passing.next {
                passed_on.insert(passing.holder, due);
            }
        }
        let passed = passed_on.keys().copied().collect::<Vec<_>>();
        rows::update(conn, &format!("{MARK_DONE}, holds_key = 0"), passed).await?;
        self.done_in_order.retain(|row| !passed_on.contains_key(row));
        self.done.entry(None).or_default().extend(self.done_in_order);

        let updates = self.done.into_iter().filter_map(|(group, rows)| {
            let assign = group.map(|group| format!(", group_id = {}", group.0)).unwrap_or_default();
            Some(format!("UPDATE {BY_ID} SET {MARK_DONE}{assign} WHERE {};", matching(rows)?))
        });
        // Last, and with the commit, because another settle may need the same claim.
        let counts = brief
            .iter()
            .filter_map(|brief| Some(brief.count_off(*self.leaving.get(&brief.owner)?)));
        execute(conn, updates.chain(counts).collect::<String>() + "COMMIT").await?;
        Ok(passed_on)
    }
}

async fn settle(
    store: &Store,
    conn: &mut MySqlConnection,
    claims: &[Fence],
    decide: impl Fn(usize) -> Change,
) -> Result<Settled> {
    let all = matching(claims.iter().map(|fence| fence.row)).unwrap_or("FALSE".into());
    let token = format!("IF(status = 0, {NO_TOKEN}, token)");
    let held = format!("AND ({CLAIMED} OR {UNWRITTEN})");
    let sql = format!(
        "BEGIN; SELECT id, copy, {token} FROM {BY_ID} WHERE {all} {held} FOR UPDATE SKIP LOCKED;
        SELECT {NOW_MICROS}"
    );
    let (rows, now) = fetch_and_last(conn, sql).await?;
    let rows = fences(&rows)?;
    // Read after the lock, because a brief claim cannot end while a row of it is locked unwritten.
    let brief = match claims.iter().all(|fence| rows.contains(fence)) {
        true => Vec::new(),
        false => brief::of(conn, claims).await?,
    };
    let found = Found { rows, brief: &brief };
    let decided = |(index, fence)| found.holds(fence).then(|| decide(index));
    let written: Vec<Option<Change>> = claims.iter().enumerate().map(decided).collect();

    let (mut writes, mut skipped) = (Writes::default(), Vec::new());
    for (fence, change) in claims.iter().zip(&written) {
        match change {
            Some(change) => writes.add(fence.row, found.brief_owner(fence), change),
            None => skipped.push(*fence),
        }
    }
    let unlocked = rows::read(conn, &token, skipped.iter().map(|fence| fence.row), &held).await?;
    let still = Found { rows: fences(&unlocked)?, brief: &brief };
    let locked = skipped.into_iter().filter(|fence| still.holds(fence)).collect();
    let passed_on = writes.commit(store, conn, &brief, Micros(now)).await?;
    Ok(Settled { now: Micros(now), written, passed_on, locked })
}
