//! The compare-and-swap from pending to running. There are three ways to claim:
//!
//! - A hand-off updates rows by id, whose content the sender has left in memory.
//! - An ordinary claim updates the first due rows of a lane.
//! - A [brief] claim lists those rows in `mq_claim` instead, if they will be settled soon.

pub(super) mod brief;
pub(super) mod limits;
pub(super) mod rate;
pub(super) mod take;

use std::collections::HashMap;
use std::time::Duration;

use sqlx::MySqlConnection;

use super::groups::PAUSED;
use super::rows::{BY_ID, matching};
use super::sql::{NOW_MICROS, execute, fetch, get, join, literal};
use super::{Content, GroupRef, Lane, Result, Row, RowId, State, Store, failures, message};
use crate::Priority;
use crate::time::Micros;
use brief::Owner;
use limits::{Grant, Request};
use take::{Progress, Taken, Window, take_due};

/// Who claims, and how.
#[derive(Debug)]
pub(crate) struct Claimant {
    pub(crate) group: GroupRef,
    pub(crate) token: u64,
    /// Its handlers are quick, and do not settle through `message.begin()`.
    pub(crate) settles_soon: bool,
    pub(crate) limits: Request,
}

#[derive(Debug)]
pub(crate) enum Claimed {
    Won(Vec<Row>, Progress),
    /// The group is paused or removed, or the topic's new messages are not for it alone.
    Refused,
    /// A limit allows nothing now. `reported` says that [`Request::started`] was recorded.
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

impl Offer {
    fn row(&self) -> RowId {
        RowId { copy: 0, id: self.id }
    }
}

/// The group is not paused or removed and, for new messages, is the topic's only one. It is evaluated
/// after the rows were seen committed, so no group that came before them is missed.
fn may_claim(group: &GroupRef, state: State) -> String {
    let (ours, topic) = (group.row(), literal(&*group.topic));
    let among = if state.is_new() { format!("g.topic = {topic}") } else { ours.clone() };
    format!("(SELECT MIN({ours} AND NOT {PAUSED}) FROM mq_group g WHERE {among} AND g.removed = 0)")
}

impl Store {
    /// Claims the due rows of a lane, oldest first.
    pub(crate) async fn claim(
        &self,
        lane: &Lane,
        window: Window,
        by: &Claimant,
    ) -> Result<Claimed> {
        self.work.run(|conn| Box::pin(self.claim_on(conn, lane, window, by))).await
    }

    async fn claim_on(
        &self,
        conn: &mut MySqlConnection,
        lane: &Lane,
        mut window: Window,
        by: &Claimant,
    ) -> Result<Claimed> {
        let mut permits = None;
        if by.limits.limits.any() {
            match limits::begin(conn, &by.group, &by.limits, window.rows).await? {
                Grant::Permits(granted) => window.rows = permits.insert(granted).rows,
                Grant::Wait { wait, reported } => return Ok(Claimed::Limited { wait, reported }),
                Grant::NoSuchGroup => return Ok(Claimed::Refused),
            }
        }
        let begin = if permits.is_some() { "" } else { "BEGIN;" };
        let Taken { listed, mut progress, no_tokens, free_slot } =
            take_due(conn, begin, lane, window, self.instance).await?;
        let mut rows = message::load(conn, listed).await?;
        if lane.state == State::Callback {
            let histories =
                failures::histories(conn, rows.iter().map(|row| row.id).collect()).await?;
            rows.iter_mut()
                .for_each(|row| row.reason = histories.get(&row.id).map(|it| it.reason()));
        }

        let (owner, guard) = (self.owner(by), may_claim(&by.group, lane.state));
        let claim = match matching(rows.iter().map(|row| row.id)) {
            None => String::new(),
            Some(_) if by.settles_soon && no_tokens && brief::pays(&rows) => {
                progress.crowded = true;
                rows.iter_mut().for_each(|row| row.brief = true);
                format!("/* mq:claim */ {};", owner.insert(lane, free_slot, &rows, &guard))
            }
            Some(ids) => {
                let set = owner.assignments();
                format!("/* mq:claim */ UPDATE {BY_ID} SET {set} WHERE {ids} AND {guard};")
            }
        };
        // The rows are locked, so the guard passes for all or for none.
        let won = match permits {
            None => execute(conn, claim + "COMMIT").await? > 0,
            Some(permits) => {
                let won = !claim.is_empty() && execute(conn, claim + "DO 0").await? > 0;
                let used = if won { rows.len() } else { 0 };
                execute(conn, permits.spend(used, by.token, &by.limits) + "COMMIT").await?;
                won
            }
        };
        Ok(if won || rows.is_empty() { Claimed::Won(rows, progress) } else { Claimed::Refused })
    }

    /// Claims new messages by id, in one round trip. Returns those that nobody else had taken,
    /// and the database's time.
    pub(crate) async fn claim_offers(
        &self,
        offers: Vec<Offer>,
        by: &Claimant,
    ) -> Result<(Vec<Row>, Micros)> {
        let Some(all) = matching(offers.iter().map(Offer::row)) else {
            return Ok(Default::default());
        };
        let sends = offers.chunk_by(|a, b| a.nonce == b.nonce).filter_map(|send| {
            Some(format!(
                "({} AND token = {})",
                matching(send.iter().map(Offer::row))?,
                send[0].nonce
            ))
        });
        let new = State::New(Priority::Normal);
        let sql = format!(
            "/* mq:claim */ UPDATE {BY_ID} SET {set}
            WHERE ({sends}) AND state = {new} AND sort_key <= {NOW_MICROS} AND {guard};
            SELECT id, sort_key, {NOW_MICROS} AS now FROM {BY_ID} WHERE {all} AND token = {token}",
            set = self.owner(by).assignments(),
            sends = join(sends, " OR "),
            guard = may_claim(&by.group, new),
            token = by.token,
        );
        let (mut due, mut now) = (HashMap::<u64, i64>::new(), Micros::default());
        for row in self.work.run(|conn| Box::pin(fetch(conn, sql))).await? {
            due.insert(get(&row, "id")?, get(&row, "sort_key")?);
            now = Micros(get(&row, "now")?);
        }
        // Newest first: of two offers with one id, the later is the one that survived a failover.
        let claimed = offers.into_iter().rev().filter_map(|offer| {
            let sent_at = Micros(due.remove(&offer.id)?);
            let (id, content) = (offer.row(), offer.content);
            Some(Row { id, created_at: sent_at, execute_at: sent_at, content, ..Row::default() })
        });
        let mut claimed: Vec<Row> = claimed.collect();
        claimed.reverse();
        Ok((claimed, now))
    }

    fn owner(&self, by: &Claimant) -> Owner {
        Owner { instance: self.instance, token: by.token, group: by.group.id }
    }
}
