//! The sender's record of each message that was forwarded with receipts.

use std::time::{Duration, SystemTime};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::TopicGroup;
use super::outcomes::Outcomes;
use crate::store::sql::{
    NOW, execute, fetch, get, list, literal, optional_micros, optional_text, optional_time, text,
};
use crate::store::{GroupId, Result, Store};
use crate::time::Micros;

pub(super) const BY_MESSAGE: &str = "mq_journey FORCE INDEX (PRIMARY)";

/// The numbers are those of the `state` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Waiting = 0,
    Sent = 1,
    Consumed = 2,
    Dead = 3,
    Closed = 4,
}

/// One row of `mq_journey`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Forwarded {
    pub(crate) id: u64,
    pub(super) group: GroupId,
    pub(crate) state: State,
    pub(crate) token: u64,
    pub(crate) resend: u32,
    pub(crate) republished: u32,
    pub(crate) confirmed_at: Option<SystemTime>,
    pub(crate) consumed_at: Option<SystemTime>,
    pub(crate) reason: Option<String>,
    pub(super) announce_on: Option<String>,
    pub(super) outcomes: Outcomes,
    /// The attempts that the forwarder's dead-letter callback gets.
    pub(super) callbacks: u8,
    /// It is dead or consumed, and its message's status may have yet to follow.
    pub(super) unsynced: bool,
}

/// What the first publish of a message records.
#[derive(Clone, Debug)]
pub(crate) struct ForwardPlan {
    pub(crate) topic_group: TopicGroup,
    pub(crate) announce_on: Option<String>,
    pub(crate) callbacks: u8,
}

impl Forwarded {
    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
        use State::{Closed, Consumed, Dead, Sent, Waiting};
        let state =
            [Waiting, Sent, Consumed, Dead].get(usize::from(get::<u8>(row, "state")?)).copied();
        Ok(Self {
            id: get(row, "message_id")?,
            group: GroupId(get(row, "group_id")?),
            state: state.unwrap_or(Closed),
            token: get(row, "token")?,
            resend: get(row, "resend")?,
            republished: get(row, "republished")?,
            confirmed_at: optional_time(row, "confirmed_us")?,
            consumed_at: optional_time(row, "consumed_us")?,
            reason: optional_text(row, "reason")?,
            announce_on: optional_text(row, "announce_on")?,
            outcomes: serde_json::from_str(&text(row, "outcomes")?).unwrap_or_default(),
            callbacks: get(row, "callbacks")?,
            unsynced: get(row, "unsynced")?,
        })
    }

    /// A statement that changes its row.
    pub(super) fn update(&self, assignments: &str) -> String {
        let (id, GroupId(group)) = (self.id, self.group);
        format!(
            "UPDATE {BY_MESSAGE} SET {assignments} WHERE message_id = {id} AND group_id = {group};"
        )
    }

    /// Its message was made dead or closed, so only an operator can have made it pending again.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.state, State::Dead | State::Closed) && !self.unsynced
    }

    /// The assignments that start it anew, under a number that revives it at its consumers.
    pub(super) fn resent(&self) -> String {
        format!(
            "state = 0, resend = {}, republished = 0, overdue_at = NULL, confirmed_at = NULL, reason = NULL",
            self.outcomes.next_resend(self.resend)
        )
    }
}

pub(super) fn select(from: &str) -> String {
    format!(
        "SELECT message_id, group_id, state, token, resend, republished, reason, announce_on, outcomes, callbacks,
            {} AS confirmed_us, {} AS consumed_us, state IN (2, 3) AND overdue_at IS NOT NULL AS unsynced
        FROM {from}",
        optional_micros("confirmed_at"),
        optional_micros("consumed_at"),
    )
}

/// `from` is a table and everything after it.
pub(super) async fn read_forwarded(
    conn: &mut MySqlConnection,
    from: String,
) -> Result<Vec<Forwarded>> {
    fetch(conn, select(&from)).await?.iter().map(Forwarded::read).collect()
}

/// The messages that tell of these journeys' outcomes, for those that ask for one.
pub(super) fn announcements<'a>(
    records: impl IntoIterator<Item = &'a Forwarded>,
    write: &impl Fn(&Forwarded) -> Vec<u8>,
) -> Vec<(String, Vec<u8>)> {
    records
        .into_iter()
        .filter_map(|record| Some((record.announce_on.clone()?, write(record))))
        .collect()
}

impl Store {
    /// Runs before the publish, because a receipt can arrive before the confirm is recorded.
    /// A journey that had ended starts anew.
    pub(crate) async fn record_forwarded(
        &self,
        plan: &ForwardPlan,
        ids: &[u64],
    ) -> Result<Vec<Forwarded>> {
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        let (ids, topic) = (&ids, &plan.announce_on.as_ref().map_or("NULL".into(), literal));
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let (group, token) = (plan.topic_group.id(conn).await?.0, uuid::Uuid::new_v4());
                let token = token.as_u64_pair().1;
                let values = format!("{group}, {token}, {topic}, {}", plan.callbacks);
                let rows = list(ids.iter().map(|id| format!("({id}, {values})")));
                let from = format!("{BY_MESSAGE} WHERE message_id IN ({}) AND group_id = {group}", list(ids));
                let sql = format!(
                    "INSERT IGNORE INTO mq_journey (message_id, group_id, token, announce_on, callbacks)
                    VALUES {rows}; {}",
                    select(&from),
                );
                let records: Vec<_> = fetch(conn, sql).await?.iter().map(Forwarded::read).collect::<Result<_>>()?;
                if !records.iter().any(Forwarded::has_ended) {
                    return Ok(records);
                }
                execute(conn, "BEGIN").await?;
                let mut ended = read_forwarded(conn, format!("{from} FOR UPDATE")).await?;
                ended.retain(Forwarded::has_ended);
                self.execute_all(conn, ended.iter().map(|it| it.update(&it.resent())).collect()).await?;
                let records = read_forwarded(conn, from).await?;
                execute(conn, "COMMIT").await.map(|_| records)
            })
        });
        work.await
    }

    /// The broker has confirmed these journeys of one group. A receipt is due within `timeout`.
    pub(crate) async fn confirm(
        &self,
        records: &[&Forwarded],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let Some(first) = records.first() else { return Ok(()) };
        let due =
            timeout.map(|span| format!("{NOW} + INTERVAL {} MICROSECOND", Micros::span(span)));
        let sql = format!(
            "UPDATE {BY_MESSAGE} SET state = 1, overdue_at = {due},
                confirmed_at = COALESCE(confirmed_at, {NOW})
            WHERE message_id IN ({ids}) AND group_id = {group} AND state < 2",
            due = due.as_deref().unwrap_or("NULL"),
            ids = list(records.iter().map(|record| record.id)),
            group = first.group.0,
        );
        self.work.insist(|conn| Box::pin(execute(conn, sql.clone()))).await.map(drop)
    }

    pub(crate) async fn forwarded(
        &self,
        topic_group: &TopicGroup,
        id: u64,
    ) -> Result<Option<Forwarded>> {
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                let group = topic_group.id(conn).await?.0;
                read_forwarded(
                    conn,
                    format!("{BY_MESSAGE} WHERE message_id = {id} AND group_id = {group}"),
                )
                .await
            })
        });
        Ok(work.await?.pop())
    }

    /// The ids of the journeys that ended dead after their confirm, lowest first.
    pub(crate) async fn dead_journeys(
        &self,
        topic_group: &TopicGroup,
        after: u64,
        limit: usize,
    ) -> Result<Vec<u64>> {
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                // The index has those whose message has followed in the order of their ids.
                let dead = format!(
                    "SELECT message_id FROM mq_journey j FORCE INDEX (by_state)
                    WHERE group_id = {} AND state = 3 AND message_id > {after}",
                    topic_group.id(conn).await?.0,
                );
                let sql = format!(
                    "({dead} AND overdue_at IS NULL AND (SELECT status FROM mq_message m FORCE INDEX (PRIMARY)
                        WHERE m.id = j.message_id AND m.group_id = j.group_id LIMIT 1) = 3
                        ORDER BY message_id LIMIT {limit})
                    UNION ALL ({dead} AND overdue_at IS NOT NULL) ORDER BY message_id LIMIT {limit}"
                );
                fetch(conn, sql).await?.iter().map(|row| get(row, 0)).collect()
            })
        });
        work.await
    }
}
