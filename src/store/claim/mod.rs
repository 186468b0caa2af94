//! The compare-and-swap from pending to running. There are three ways to claim:
//!
//! - A [hand-off](handoff) updates rows by id, whose content the sender has left in memory.
//! - An ordinary claim updates the first due rows of a lane.
//! - A [brief] claim lists those rows in `mq_claim` instead, if they will be settled soon.

pub(super) mod brief;
pub(super) mod handoff;
pub(super) mod limits;
pub(super) mod rate;
pub(super) mod take;

use std::time::Duration;

use sqlx::MySqlConnection;

use super::groups::PAUSED;
use super::rows::{BY_ID, matching};
use super::sql::{execute, literal};
use super::{GroupRef, Lane, Result, Row, State, Store, failures, message};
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

/// The group is not paused or removed and, for new messages, is the topic's only one. It is evaluated
/// after the rows were seen committed, so no group that came before them is missed.
fn may_claim(group: &GroupRef, state: State) -> String {
    let ours = group.row();
    let topic = format!("g.topic = {}", literal(&*group.topic));
    only_active(&ours, if state.is_new() { &topic } else { &ours })
}

/// Of the rows `g` of `mq_group` that are `among`, `ours` is the only one, and is not paused.
fn only_active(ours: &str, among: &str) -> String {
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

    fn owner(&self, by: &Claimant) -> Owner {
        Owner { instance: self.instance, token: by.token, group: by.group.id }
    }
}
