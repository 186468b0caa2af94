//! The compare-and-swap from pending to running. There are three ways to claim:
//!
//! - A [hand-off](handoff) updates rows by id, whose content the sender has left in memory.
//! - An ordinary claim updates the first due rows of a lane.
//! - A [brief] claim lists those rows in `mq_claim` instead, if they will be settled soon.
//!
//! A settle makes the last two as well, of [successors].

pub(super) mod brief;
pub(super) mod claimant;
pub(super) mod handoff;
pub(super) mod limits;
pub(super) mod rate;
pub(super) mod runs;
pub(super) mod successors;
pub(super) mod take;

use std::time::Duration;

use sqlx::MySqlConnection;

use super::rows::{BY_ID, matching};
use super::sql::execute;
use super::state::tenant_hash;
use super::tenants::allowance::Terms;
use super::tenants::{suspect, turns};
use super::{Lane, Result, Row, State, Store, failures, message, settings};
use claimant::Claimant;
use limits::Grant;
use take::{Progress, Taken, Window, take_due};

#[derive(Debug)]
pub(crate) enum Claimed {
    Won(Vec<Row>, Progress),
    /// The group is paused, removed or changed, or the topic's new messages are not for it alone.
    Refused,
    /// A limit allows nothing now. `reported` says that the starts of earlier claims were recorded.
    Limited {
        wait: Duration,
        reported: bool,
    },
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
        let (guard, mut permits) = (by.guard(lane.state), None);
        if by.settings.limits.group.any() && lane.state != State::Callback {
            match limits::begin(conn, by, &guard, window.rows).await? {
                Grant::Permits(granted) => window.rows = permits.insert(granted).rows,
                Grant::Wait { wait, reported } => return Ok(Claimed::Limited { wait, reported }),
                Grant::Refused => return Ok(Claimed::Refused),
            }
        }
        let begin = if permits.is_some() { "" } else { "BEGIN;" };
        let Some((taken, terms)) = take(conn, (begin, &guard), lane, window, by).await? else {
            return execute(conn, "COMMIT").await.map(|_| Claimed::Refused);
        };
        let Taken { listed, mut progress, no_tokens, free_slot } = taken;
        let mut rows = message::load(conn, listed).await?;
        if lane.state == State::Callback {
            let histories =
                failures::histories(conn, rows.iter().map(|row| row.id).collect()).await?;
            rows.iter_mut()
                .for_each(|row| row.reason = histories.get(&row.id).map(|it| it.reason()));
        }

        let brief = by.settles_soon && no_tokens && !terms.counted && brief::pays(&rows);
        progress.crowded |= brief;
        for row in &mut rows {
            (row.brief, row.counted, row.start_within) = (brief, terms.counted, terms.start_within);
        }
        let claim = match matching(rows.iter().map(|row| row.id)) {
            None => String::new(),
            Some(_) if brief => {
                format!("/* mq:claim */ {};", by.owner().insert(lane, free_slot, &rows, &guard))
            }
            Some(ids) => {
                let mut set = by.owner().assignments();
                if terms.counted && !matches!(lane.state, State::Queued(_)) {
                    set += &format!(", sort_key = {}", tenant_hash("tenant"));
                }
                format!("/* mq:claim */ UPDATE {BY_ID} SET {set} WHERE {ids} AND {guard};")
            }
        };
        // The rows are locked, so the guard passes for all or for none.
        let record = terms.record + &permits.map_or(String::new(), |it| it.spend(rows.len(), by));
        let won = if record.is_empty() {
            execute(conn, claim + "COMMIT").await? > 0 || rows.is_empty()
        } else {
            let won = rows.is_empty() || execute(conn, claim + "DO 0").await? > 0;
            execute(conn, if won { record + "COMMIT" } else { "ROLLBACK".into() }).await?;
            won
        };
        Ok(if won { Claimed::Won(rows, progress) } else { Claimed::Refused })
    }
}

/// Locks the rows to claim. `None` if the group has to read its settings again first.
async fn take(
    conn: &mut MySqlConnection,
    (begin, guard): (&str, &str),
    lane: &Lane,
    window: Window,
    by: &Claimant,
) -> Result<Option<(Taken, Terms)>> {
    if let State::Queued(priority) = lane.state {
        return turns::take(conn, (begin, guard), (lane, priority), window, by).await;
    }
    let mut taken = take_due(conn, begin, lane, window, by.instance).await?;
    let has_tenant = taken.listed.iter().any(|listed| listed.row.content.tenant.is_some());
    let terms = match lane.state {
        State::New(_) | State::Ready(_) if has_tenant => {
            return settings::make_fair(conn, [by.group.id]).await.map(|()| None);
        }
        // The group became fair after this lane was picked.
        State::New(_) | State::Ready(_) if by.settings.fair => return Ok(None),
        State::Suspect | State::Isolated if by.settings.fair => {
            suspect::admit(conn, &mut taken, by).await?
        }
        _ => Terms::default(),
    };
    Ok(Some((taken, terms)))
}
