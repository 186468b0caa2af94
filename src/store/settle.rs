//! Ending claims. Every write here is fenced by the claim's token.

use std::collections::{BTreeMap, HashMap, HashSet};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::backfill::HOLDS_PURGE;
use super::claim::brief::Brief;
use super::claim::{runs, successors};
use super::outcome::{Outcome, Rewrite, Settle, Settled};
use super::route::follow_up::{PassedOn, pass_keys_on};
use super::rows::{self, BY_ID, matching};
use super::sql::{NOW, NOW_MICROS, fetch, fetch_each, get, list, with_json};
use super::state::{CLAIMED, NO_TOKEN, has_status};
use super::upkeep::purge;
use super::{
    Claimant, Counts, Error, Fence, GroupId, Marks, OrderingKey, Result, RowId, Store, Transition,
    failures, tenants,
};
use crate::StopReason;
use crate::chunks::split;
use crate::records::Status;
use crate::time::Micros;

/// The tokens of claimed rows. A row that has none may be in a brief claim.
type Tokens = HashMap<RowId, Option<u64>>;

fn tokens(found: &[MySqlRow]) -> Result<Tokens> {
    found.iter().map(|row| Ok((RowId::read(row)?, get(row, "token")?))).collect()
}

/// The rows that an operator has cancelled, of some that were read with their `marks`.
fn cancelled(found: &[MySqlRow]) -> Result<HashSet<RowId>> {
    let marked =
        |row: &&MySqlRow| get(row, "marks").is_ok_and(|it| Marks(it).has(Marks::CANCELLED));
    found.iter().filter(marked).map(RowId::read).collect()
}

impl Store {
    /// Also claims, for the `claimants`, the next messages of the ordering keys that it passes on.
    pub(crate) async fn settle(&self, all: &[Settle], claimants: &[Claimant]) -> Result<Settled> {
        self.work.run(|conn| Box::pin(self.settle_on(conn, all, claimants))).await
    }

    async fn settle_on(
        &self,
        conn: &mut MySqlConnection,
        all: &[Settle],
        claimants: &[Claimant],
    ) -> Result<Settled> {
        let held = format!("AND ({CLAIMED} OR {NO_TOKEN})");
        let token = format!("IF({NO_TOKEN}, NULL, token) AS token");
        let claims = || all.chunk_by(|a, b| a.fence.token == b.fence.token).map(|claim| &claim[0]);
        let all_done = all.iter().all(|it| it.outcome == Outcome::Done);
        let marks = if all_done { "" } else { ", marks" };
        let sql = format!(
            "BEGIN; SELECT id, copy, {token}{marks} FROM {BY_ID} WHERE {ids} {held} FOR UPDATE SKIP LOCKED;
            SELECT id FROM mq_group g WHERE retention_ms = 0 AND id IN ({groups}) AND NOT {HOLDS_PURGE};
            SELECT {NOW_MICROS}",
            ids = matching(all.iter().map(|it| it.fence.row)).unwrap_or("FALSE".into()),
            groups = list(claims().map(|it| it.group.0).chain([0]).collect::<HashSet<_>>()),
        );
        let [locked, unkept, now] = fetch_each(conn, sql).await?;
        let now = Micros(get(now.first().ok_or(Error::unexpected("the server gave no time"))?, 0)?);
        let cancelled = if all_done { HashSet::new() } else { cancelled(&locked)? };
        let locked = tokens(&locked)?;
        // Brief claims are read after the lock, since none can end while a row of it is locked unwritten.
        // They are read before the skipped rows, which have their token once their claim has ended.
        let mut brief = Vec::new();
        if all.iter().any(|it| !matches!(locked.get(&it.fence.row), Some(Some(_)))) {
            brief = Brief::with_tokens(conn, claims().map(|it| it.fence.token).collect()).await?;
        }
        let unkept =
            unkept.iter().map(|row| get(row, "id").map(GroupId)).collect::<Result<Vec<_>>>()?;
        let holds = |tokens: &Tokens, fence: Fence| match tokens.get(&fence.row) {
            Some(None) => brief.iter().any(|claim| claim.owner.token == fence.token),
            token => token == Some(&Some(fence.token)),
        };
        let (mut ours, skipped): (Vec<&Settle>, Vec<&Settle>) =
            all.iter().partition(|it| holds(&locked, it.fence));
        let ids: Vec<RowId> = skipped.iter().map(|it| it.fence.row).collect();
        let unlocked = tokens(&rows::read(conn, &token, ids, &held).await?)?;
        let skipped = skipped.iter().map(|it| (it.fence, holds(&unlocked, it.fence)));
        let in_runs = runs::collapse(conn, &ours).await?;
        ours.retain(|it| !in_runs.contains_key(&it.fence));
        let skipped = skipped.chain(in_runs).collect();

        let runs_again =
            |it: &&Settle| matches!(&it.outcome, Outcome::Other(it) if it.transition.is_pending());
        let (closing, ours): (Vec<&Settle>, Vec<&Settle>) =
            ours.into_iter().partition(|it| cancelled.contains(&it.fence.row) && runs_again(it));
        rows::update(conn, &Transition::CLOSE.sql(), closing.iter().map(|it| it.fence.row)).await?;
        let done: Vec<&Settle> =
            ours.iter().copied().filter(|it| it.outcome == Outcome::Done).collect();
        let holders = done.iter().filter(|it| it.ordered).map(|it| it.fence.row).collect();
        let PassedOn { holders: passed_on, mut claimed, sql: promotions } =
            pass_keys_on(conn, holders, claimants).await?;
        // A successor that still has its key must show that before any other write of it.
        let of_successors = |fence: &Fence| {
            brief.iter().any(|it| it.of_successors && it.owner.token == fence.token)
        };
        let successors = ours.iter().map(|it| it.fence).filter(of_successors).map(|it| it.row);
        let keeping = Vec::from_iter(successors.filter(|row| !passed_on.contains_key(row)));
        rows::update(conn, "holds_key = 1", keeping).await?;
        self.rewrite(conn, &ours, now).await?;
        let holds = ours.iter().filter_map(|it| Some((it.group, it.hold.as_ref()?)));
        let holds = holds.map(|(group, (tenant, delay))| (group, &**tenant, *delay)).collect();
        tenants::hold(conn, holds).await?;
        let mut sql = format!("/* mq:settle */ {promotions}");
        for ((token, group, key, owes), mut ids) in by_statement(&done, &locked, &passed_on) {
            if unkept.contains(&group) && !owes {
                ids = purge::delete(conn, group, Status::Done, ids).await?;
            }
            if let Some(ids) = matching(ids) {
                let set = Transition::end(Status::Done, key).sql();
                let claim = token.map(|token| format!(", token = {token}, group_id = {}", group.0));
                sql +=
                    &format!("UPDATE {BY_ID} SET {set}{} WHERE {ids};", claim.unwrap_or_default());
            }
        }
        // Last, and with the commit, because another settle may need the same claim.
        for claim in &brief {
            let its = ours.iter().filter(|it| it.fence.token == claim.owner.token);
            sql +=
                &claim.count_off(its.filter(|it| locked.get(&it.fence.row) == Some(&None)).count());
        }
        successors::keep_claimed(&mut claimed, &fetch(conn, sql + "COMMIT").await?)?;
        Ok(Settled { now, skipped, passed_on, successors: claimed })
    }

    /// Writes the outcomes other than done, with one statement for each kind of transition.
    async fn rewrite(
        &self,
        conn: &mut MySqlConnection,
        all: &[&Settle],
        now: Micros,
    ) -> Result<()> {
        let rewrites = all.iter().filter_map(|it| match &it.outcome {
            Outcome::Other(rewrite) => Some((*it, rewrite)),
            Outcome::Done => None,
        });
        let rewrites: Vec<(&Settle, &Rewrite)> = rewrites.collect();
        let noted = rewrites.iter().filter(|(_, rewrite)| !rewrite.notes.is_empty());
        let mut histories =
            failures::histories(conn, noted.map(|(it, _)| it.fence.row).collect()).await?;
        let mut statements: HashMap<Transition, Vec<_>> = HashMap::new();
        for (Settle { fence, group, .. }, Rewrite { transition, counts, delay, notes }) in rewrites
        {
            let history = histories.remove(&fence.row).map(|mut history| {
                notes.iter().for_each(|note| history.add(note, self.instance, now.to_system()));
                serde_json::to_string(&history).map_err(Error::unexpected)
            });
            let Counts { retries, crashes, callbacks_left } = *counts;
            let (row, delay) = (fence.row, delay.map_or(-1, Micros::span));
            let numbers =
                (row.id, row.copy, fence.token, group.0, retries, crashes, callbacks_left, delay);
            statements
                .entry(*transition)
                .or_default()
                .push((history.transpose()?.unwrap_or_default(), numbers));
        }
        for (transition, values) in statements {
            let due =
                format!("IF(j.delay_us < 0, execute_at, {NOW} + INTERVAL j.delay_us MICROSECOND)");
            let sql = format!(
                "/* mq:settle */ UPDATE JSON_TABLE(?, '$[*]' COLUMNS (
                    history MEDIUMTEXT CHARACTER SET utf8mb4 PATH '$[0]', row_id BIGINT UNSIGNED PATH '$[1][0]',
                    row_copy INT PATH '$[1][1]', claim BIGINT UNSIGNED PATH '$[1][2]', grp INT UNSIGNED PATH '$[1][3]',
                    retries INT UNSIGNED PATH '$[1][4]', crashes INT PATH '$[1][5]', callbacks INT PATH '$[1][6]',
                    delay_us BIGINT PATH '$[1][7]')) j
                STRAIGHT_JOIN {BY_ID} ON id = j.row_id AND copy = j.row_copy
                SET {set}, token = j.claim, group_id = j.grp, retry_count = j.retries, crash_count = j.crashes,
                    callbacks_left = j.callbacks, failures = IF(LENGTH(j.history) > 0, j.history, failures)",
                set = transition.sql_due(&due),
            );
            // Quoting JSON as a string can double it.
            for part in
                split(&values, |(json, _)| 160 + 2 * json.len(), self.server.batch_bytes(), |n| n)
            {
                with_json(conn, &sql, &values[part]).await?;
            }
        }
        Ok(())
    }

    /// Those of the claims that someone has taken away, or that an operator has cancelled.
    pub(crate) async fn revoked(&self, claims: &[Fence]) -> Result<HashMap<Fence, StopReason>> {
        let mut revoked = HashMap::new();
        // A handler goes on after its own commit has marked its row done, and the purge may delete it.
        let columns =
            format!("IF({CLAIMED} OR {}, token, 0) AS token, marks", has_status(&[Status::Done]));
        for claims in claims.chunks(2000) {
            let ids = matching(claims.iter().map(|claim| claim.row)).unwrap_or("FALSE".into());
            let sql =
                format!("SELECT id, copy, {columns} FROM {BY_ID} WHERE {ids} AND NOT {NO_TOKEN}");
            let found = self.work.run(|conn| Box::pin(fetch(conn, sql))).await?;
            let (current, cancelled) = (tokens(&found)?, cancelled(&found)?);
            for claim in claims {
                if current.get(&claim.row).is_some_and(|token| *token != Some(claim.token)) {
                    revoked.insert(*claim, StopReason::ClaimLost);
                } else if cancelled.contains(&claim.row) {
                    revoked.insert(*claim, StopReason::Cancelled);
                }
            }
        }
        Ok(revoked)
    }
}

/// Groups done rows by the statement that they need: the token that a brief claim has yet to write,
/// their group, what is left to do with an ordering key, and whether they owe anything.
fn by_statement(
    done: &[&Settle],
    tokens: &Tokens,
    passed_on: &HashMap<RowId, Option<Micros>>,
) -> BTreeMap<(Option<u64>, GroupId, OrderingKey, bool), Vec<RowId>> {
    let mut statements: BTreeMap<_, Vec<RowId>> = BTreeMap::new();
    for Settle { fence: Fence { row, token }, group, ordered, owes, .. } in done {
        let token = Some(*token).filter(|_| tokens.get(row) == Some(&None));
        let owes_key = *ordered && !passed_on.contains_key(row);
        let key = if owes_key { OrderingKey::PassOn } else { OrderingKey::Gone };
        statements.entry((token, *group, key, owes_key || *owes)).or_default().push(*row);
    }
    statements
}
