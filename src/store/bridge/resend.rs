//! Publishing a confirmed message again, and giving up on it.
//!
//! A journey's row is locked before its message's, and both change in one transaction.

use std::time::Duration;

use sqlx::MySqlConnection;

use super::forwarded::{BY_MESSAGE, announcements, read_forwarded};
use super::status::dead;
use super::{Forwarded, State, TopicGroup};
use crate::records::{By, Status};
use crate::store::rows::{self, BY_ID};
use crate::store::sql::{NOW, execute, fetch, string};
use crate::store::state::has_status;
use crate::store::{Audit, GroupId, Result, RowId, Store, Transition, failures};
use crate::time::Micros;

const BATCH: usize = 200;

/// Locks the group's row of a message, if it meets `condition` and nobody else has it.
async fn lock_message(
    conn: &mut MySqlConnection,
    id: u64,
    group: GroupId,
    condition: &str,
) -> Result<Vec<RowId>> {
    let sql = format!(
        "SELECT id, copy FROM {BY_ID} WHERE id = {id} AND group_id = {} AND {condition}
        FOR UPDATE SKIP LOCKED",
        group.0,
    );
    rows::ids(&fetch(conn, sql).await?)
}

async fn set(conn: &mut MySqlConnection, record: &Forwarded, assignments: &str) -> Result<()> {
    execute(conn, record.update(assignments) + "DO 0").await.map(drop)
}

impl Store {
    /// Whether any receipt is overdue, or will be within `span`.
    pub(crate) async fn receipt_due_within(
        &self,
        topic_group: &TopicGroup,
        span: Duration,
    ) -> Result<bool> {
        let work = self.work.run(|conn| {
            Box::pin(async move {
                let sql = format!(
                    "SELECT 1 FROM mq_journey FORCE INDEX (by_state) WHERE group_id = {} AND state = 1
                    AND overdue_at <= {NOW} + INTERVAL {} MICROSECOND LIMIT 1",
                    topic_group.id(conn).await?.0,
                    Micros::span(span),
                );
                Ok(!fetch(conn, sql).await?.is_empty())
            })
        });
        work.await
    }

    /// Deals with one batch of journeys whose receipt is overdue. Returns those that died, and whether
    /// there may be more.
    pub(crate) async fn chase(
        &self,
        topic_group: &TopicGroup,
        max_republishes: u32,
        announce: impl Fn(&Forwarded) -> Vec<u8> + Sync,
    ) -> Result<(Vec<Forwarded>, bool)> {
        let announce = &announce;
        let work = self.work.run(|conn| {
            Box::pin(async move {
                let from = format!(
                    "mq_journey FORCE INDEX (by_state) WHERE group_id = {} AND state = 1
                    AND overdue_at <= {NOW} ORDER BY overdue_at LIMIT {BATCH} FOR UPDATE SKIP LOCKED",
                    topic_group.id(conn).await?.0,
                );
                execute(conn, "BEGIN").await?;
                let mut overdue = read_forwarded(conn, from).await?;
                for record in &mut overdue {
                    chase(conn, record, max_republishes).await?;
                }
                let more = overdue.len() == BATCH;
                overdue.retain(|record| record.state == State::Dead);
                self.post(conn, &announcements(&overdue, announce)).await?;
                execute(conn, "COMMIT").await?;
                Ok((overdue, more))
            })
        });
        work.await
    }

    /// Makes a message pending again under a higher resend number. Returns whether it could.
    pub(crate) async fn resend_journey(
        &self,
        topic_group: &TopicGroup,
        id: u64,
        by: &By,
    ) -> Result<bool> {
        let edit = Edit {
            action: "resend",
            unless: &[State::Consumed],
            message: &format!(
                "({} OR ({} AND retry_count > 0))",
                has_status(&[Status::Done, Status::Dead, Status::Closed]),
                has_status(&[Status::Pending])
            ),
            journey: &Forwarded::resent,
            message_becomes: Transition::Resend.sql_due(NOW),
        };
        self.edit(topic_group, id, by, &edit).await
    }

    /// Closes a journey whose message the broker has confirmed. Returns whether it could.
    pub(crate) async fn close_journey(
        &self,
        topic_group: &TopicGroup,
        id: u64,
        by: &By,
    ) -> Result<bool> {
        let reason = format!("closed by {}: {}", by.who, by.why);
        let edit = Edit {
            action: "close",
            unless: &[State::Consumed, State::Closed],
            message: &has_status(&[Status::Done]),
            journey: &|_| format!("state = 4, overdue_at = NULL, reason = {}", string(&reason)),
            message_becomes: failures::close(&reason),
        };
        self.edit(topic_group, id, by, &edit).await
    }

    async fn edit(
        &self,
        topic_group: &TopicGroup,
        id: u64,
        by: &By,
        edit: &Edit<'_>,
    ) -> Result<bool> {
        let target = format!("journey of message {id} in group {:?}", topic_group.group);
        let audit = &Audit::new(by, edit.action, target);
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                let group = topic_group.id(conn).await?;
                execute(conn, "BEGIN").await?;
                let from = format!(
                    "{BY_MESSAGE} WHERE message_id = {id} AND group_id = {} FOR UPDATE",
                    group.0
                );
                let record = read_forwarded(conn, from).await?.pop();
                let record = record.filter(|record| !edit.unless.contains(&record.state));
                let message = lock_message(conn, id, group, edit.message).await?;
                let Some(record) = record.filter(|_| !message.is_empty()) else {
                    return execute(conn, "COMMIT").await.map(|_| false);
                };
                set(conn, &record, &(edit.journey)(&record)).await?;
                rows::update(conn, &edit.message_becomes, message).await?;
                audit.commit(conn, 1).await.map(|_| true)
            })
        });
        work.await
    }
}

/// An operator's change to one journey.
struct Edit<'a> {
    action: &'static str,
    unless: &'a [State],
    /// The condition that the message must meet.
    message: &'a str,
    /// The assignments to the journey.
    journey: &'a (dyn Fn(&Forwarded) -> String + Sync),
    /// And those to its message.
    message_becomes: String,
}

async fn chase(
    conn: &mut MySqlConnection,
    record: &mut Forwarded,
    max_republishes: u32,
) -> Result<()> {
    let message = lock_message(conn, record.id, record.group, &has_status(&[Status::Done])).await?;
    if message.is_empty() {
        // The forwarder or an operator has it, so no verdict is due yet.
        return set(conn, record, &format!("overdue_at = {NOW} + INTERVAL 2 SECOND")).await;
    }
    if record.republished < max_republishes {
        rows::update(conn, &Transition::Resend.sql_due(NOW), message).await?;
        return set(conn, record, "state = 0, overdue_at = NULL, republished = republished + 1")
            .await;
    }
    let reason =
        format!("no receipt came for any of {} publishes", u64::from(record.republished) + 1);
    set(conn, record, &format!("state = 3, overdue_at = NULL, reason = {}", string(&reason)))
        .await?;
    (record.state, record.reason) = (State::Dead, Some(reason));
    rows::update(conn, &dead(record), message).await
}
