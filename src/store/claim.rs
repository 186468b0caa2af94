//! The compare-and-swap from pending to running.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::MySqlConnection;

use super::brief::{self, Owner};
use super::failures::LAST_ERROR;
use super::flow::begin_with_permits;
use super::groups::PAUSED;
use super::rows::{self, BY_ID, Purpose, matching};
use super::sql::{NOW, NOW_MICROS, execute, fetch, get, join, literal, text};
use super::take::take;
use super::{
    Content, Counts, GroupId, GroupRef, Kind, Lane, Limits, Progress, Result, Row, RowId, Started,
    Store, Terms, Window,
};
use crate::time::Micros;

/// Who claims, and how.
#[derive(Debug)]
pub(crate) struct Claimant {
    pub(crate) group: GroupRef,
    pub(crate) owner: u64,
    pub(crate) token: u64,
    /// The rows will run for long, so they leave their lane at once.
    pub(crate) slow: bool,
    /// Its handlers settle through `message.begin()`, which needs the fence in the row.
    pub(crate) transactional: bool,
    pub(crate) limits: Limits,
    /// How many messages its handlers could start at once.
    pub(crate) idle: usize,
    /// For a rate limit: how soon the messages will start if at all, and what earlier claims did.
    pub(crate) starts_within: Duration,
    pub(crate) started: Vec<Started>,
}

#[derive(Debug)]
pub(crate) enum Claimed {
    Won(Vec<Row>, Progress),
    /// The group is paused or removed, or the topic's new messages are not for it alone.
    Refused,
    /// A limit allows nothing now. `reported` says that [`Claimant::started`] was recorded.
    Limited {
        wait: Duration,
        reported: bool,
    },
}

/// A committed message whose content is already in memory.
#[derive(Debug)]
pub(crate) struct Offer {
    pub(crate) id: u64,
    /// What the send wrote as its token. A failover can give the id to another message.
    pub(crate) nonce: u64,
    pub(crate) content: Content,
}

impl Claimant {
    fn owner(&self) -> Owner {
        Owner { token: self.token, instance: self.owner, group: self.group.id }
    }

    fn assignments(&self, kind: Kind) -> String {
        let (Self { owner, token, .. }, GroupId(group)) = (self, self.group.id);
        let fence = format!("owner = {owner}, token = {token}");
        match kind {
            Kind::Callback => format!("{fence}, stage = {}", Kind::Running),
            // A global concurrency counts the lane that these go to.
            _ if self.slow || self.limits.concurrency.is_some() => self.owner().assignments(),
            _ => format!("{fence}, status = 1, group_id = {group}, updated_at = {NOW}"),
        }
    }
}

impl Offer {
    fn row(&self) -> RowId {
        RowId { copy: 0, id: self.id }
    }
}

/// The group is not paused or removed and, for new messages, is the topic's only one. It is evaluated
/// after the rows were seen committed, so no group that came before them is missed.
fn may_claim(group: &GroupRef, kind: Kind) -> String {
    let quantifier = if kind == Kind::New { "MIN" } else { "MAX" };
    let (ours, topic) = (group.row(), literal(&*group.topic));
    format!(
        "(SELECT {quantifier}({ours} AND NOT {PAUSED}) FROM mq_group g WHERE g.topic = {topic} AND g.removed = 0)"
    )
}

impl Store {
    /// Claims the due rows of a lane, oldest first.
    pub(crate) async fn claim(
        &self,
        lane: &Lane,
        window: Window,
        by: &Claimant,
    ) -> Result<Claimed> {
        self.work.run(|conn| Box::pin(claim(conn, lane, window, by))).await
    }

    /// Claims new messages by id, in one round trip. Returns those that nobody else had taken,
    /// and the database's time.
    pub(crate) async fn claim_offers(
        &self,
        offers: Vec<Offer>,
        by: &Claimant,
    ) -> Result<(Vec<Row>, Micros)> {
        let (mut due, now) =
            self.work.run(|conn| Box::pin(claim_offers(conn, &offers, by))).await?;
        // Newest first: of two offers with one id, the later is the one that survived a failover.
        let claimed = offers.into_iter().rev().filter_map(|offer| {
            let sent_at = due.remove(&offer.id)?;
            Some(Row {
                id: offer.row(),
                group: by.group.id,
                counts: Counts::default(),
                created_at: sent_at,
                execute_at: sent_at,
                terms: Terms::default(),
                content: offer.content,
                apart: None,
                untouched: false,
                reason: None,
            })
        });
        let mut claimed: Vec<Row> = claimed.collect();
        claimed.reverse();
        Ok((claimed, now))
    }
}

/// The due time of each message that was won, and the database's time.
type Won = (HashMap<u64, Micros>, Micros);

async fn claim_offers(conn: &mut MySqlConnection, offers: &[Offer], by: &Claimant) -> Result<Won> {
    let sends = offers.chunk_by(|a, b| a.nonce == b.nonce).filter_map(|send| {
        Some(format!("({} AND token = {})", matching(send.iter().map(Offer::row))?, send[0].nonce))
    });
    let Some(all) = matching(offers.iter().map(Offer::row)) else {
        return Ok(Won::default());
    };
    let sql = format!(
        "UPDATE {BY_ID} SET {set} WHERE ({sends}) AND status = 0 AND lane = {new} AND execute_at <= {NOW} AND {allowed};
        SELECT id, lane_at, {NOW_MICROS} FROM {BY_ID} WHERE {all} AND token = {token}",
        set = by.assignments(Kind::New),
        sends = join(sends, " OR "),
        new = Kind::New,
        allowed = may_claim(&by.group, Kind::New),
        token = by.token,
    );
    let mut won = Won::default();
    for row in fetch(conn, sql).await? {
        won.0.insert(get(&row, 0)?, Micros(get(&row, 1)?));
        won.1 = Micros(get(&row, 2)?);
    }
    Ok(won)
}

async fn claim(
    conn: &mut MySqlConnection,
    lane: &Lane,
    mut window: Window,
    by: &Claimant,
) -> Result<Claimed> {
    let mut permits = None;
    if by.limits.any() && lane.kind != Kind::Callback {
        match begin_with_permits(conn, by, window.rows).await? {
            Ok(granted) => window.rows = permits.insert(granted).rows,
            Err(refusal) => return Ok(refusal),
        }
    }
    let (listed, mut progress, claims) =
        take(conn, lane, window, permits.is_some(), by.owner).await?;
    let mut taken = rows::load(conn, listed, Purpose::Handle).await?;
    let Some(rows) = matching(taken.iter().map(|row| row.id)) else {
        let reports = permits.filter(|_| !by.started.is_empty()).map(|it| it.spend(0, by));
        execute(conn, reports.unwrap_or_default() + "COMMIT").await?;
        return Ok(Claimed::Won(taken, progress));
    };
    if lane.kind == Kind::Callback {
        read_reasons(conn, &mut taken).await?;
    }
    let guard = may_claim(&by.group, lane.kind);
    let update = if !by.slow && !by.transactional && brief::pays(&taken) {
        progress.crowded = true;
        claims.claim(lane, &taken, by.owner(), &guard)
    } else {
        taken.iter_mut().for_each(|row| row.untouched = false);
        let status = if lane.kind == Kind::Callback { 3 } else { 0 };
        let set = by.assignments(lane.kind);
        format!("UPDATE {BY_ID} SET {set} WHERE {rows} AND status = {status} AND {guard}")
    };
    // The rows are locked, so the guard passes for all or for none.
    let won = match permits {
        None => execute(conn, format!("{update}; COMMIT")).await?,
        Some(permits) => {
            let won = execute(conn, update).await?;
            execute(conn, permits.spend(if won > 0 { taken.len() } else { 0 }, by) + "COMMIT")
                .await?;
            won
        }
    };
    Ok(if won == 0 { Claimed::Refused } else { Claimed::Won(taken, progress) })
}

async fn read_reasons(conn: &mut MySqlConnection, dead: &mut [Row]) -> Result<()> {
    let mut reasons = HashMap::new();
    let ids: Vec<RowId> = dead.iter().map(|row| row.id).collect();
    for row in rows::read(conn, LAST_ERROR, ids, "").await? {
        reasons.insert(RowId::read(&row)?, text(&row, 2)?);
    }
    for row in dead {
        row.reason = reasons.remove(&row.id);
    }
    Ok(())
}
