//! Pausing, and removing groups.
//!
//! A removed group keeps its row until its messages are purged, so that whatever a crash or a late
//! router leaves behind is still found and closed.

use std::sync::Arc;

use sqlx::MySqlConnection;

use super::Audit;
use super::columns::first_batch;
use crate::records::Status;
use crate::store::declare::{Wanted, reconcile};
use crate::store::failures;
use crate::store::route::debts;
use crate::store::sql::{NOW, execute, fetch, get, literal, text};
use crate::store::topic_lock::begin_with_lock;
use crate::store::{GroupId, Lane, OrderingKey, Position, Result, State, Store, Transition, rows};

const BATCH_ROWS: usize = 1000;

impl Store {
    pub(crate) async fn set_paused(
        &self,
        topic: &str,
        group: Option<GroupId>,
        paused: bool,
        audit: &Audit,
    ) -> Result<()> {
        let topic = literal(topic);
        let sql = match group {
            Some(GroupId(id)) => format!("UPDATE mq_group SET paused = {paused} WHERE id = {id}"),
            None if paused => {
                format!("INSERT IGNORE INTO mq_paused_topic (topic) VALUES ({topic})")
            }
            None => format!("DELETE FROM mq_paused_topic WHERE topic = {topic}"),
        };
        self.audited(sql, audit).await.map(drop)
    }

    /// From this commit on, the group gets no message and makes no claim.
    pub(crate) async fn mark_removed(
        &self,
        topic: &str,
        GroupId(id): GroupId,
        audit: &mut Audit,
    ) -> Result<()> {
        let lock = begin_with_lock(topic);
        let sql = &format!(
            "{lock} UPDATE mq_group SET removed = id, changed_at = {NOW} WHERE id = {id};"
        );
        let entry = &*audit;
        let removal = self.admin.insist(|conn| {
            Box::pin(async move {
                // If only patterns are left, the backlog is kept from now on.
                reconcile(conn, sql, topic, Wanted::default()).await?;
                entry.commit(conn, 0).await
            })
        });
        audit.id = Some(removal.await?);
        Ok(())
    }

    pub(in crate::store) async fn audited(&self, sql: String, audit: &Audit) -> Result<u64> {
        let sql = &format!("BEGIN; {sql}");
        self.admin
            .insist(|conn| {
                Box::pin(async move {
                    execute(conn, sql.clone()).await?;
                    audit.commit(conn, 0).await
                })
            })
            .await
    }

    /// Closes all that a removed group had not finished, and frees its keys. Returns how many.
    pub(crate) async fn close_group(
        &self,
        topic: &str,
        group: GroupId,
        audit: Option<&Audit>,
    ) -> Result<u64> {
        let (topic, mut closed): (Arc<str>, u64) = (topic.into(), 0);
        // The blocked come before the holders in this order, so that no key is passed to them.
        let is_open = |state: &State| {
            state.is_possible(true) && ![State::Done, State::Closed].contains(state)
        };
        let open = State::ALL.into_iter().filter(is_open);
        let lanes: Vec<Lane> = open.map(|state| Lane::new(&topic, group, state)).collect();
        for lane in &lanes {
            while let count @ 1.. =
                self.admin.insist(|conn| Box::pin(close_batch(conn, lane, audit))).await?
            {
                closed += count as u64;
            }
        }
        let sql = format!("DELETE FROM mq_order WHERE group_id = {} LIMIT {BATCH_ROWS}", group.0);
        while self.admin.insist(|conn| Box::pin(execute(conn, sql.clone()))).await? > 0 {}
        self.drop_tenants(group).await.map(|()| closed)
    }

    /// Finishes removals, and forgets each group once nothing of it is left. That takes a week at
    /// least, because an instance that finds no trace of its group registers it again.
    pub(crate) async fn finish_removals(&self) -> Result<()> {
        let sql = format!(
            "SELECT id, topic, changed_at < {NOW} - INTERVAL 7 DAY AS is_old FROM mq_group WHERE removed > 0"
        );
        for row in self.work.fetch(sql).await? {
            let (group, topic): (GroupId, Arc<str>) =
                (GroupId(get(&row, "id")?), text(&row, "topic")?.into());
            self.close_group(&topic, group, None).await?;
            let ended = [State::Done, State::Closed].map(|state| Lane::new(&topic, group, state));
            if get(&row, "is_old")? && self.occupied(ended.into()).await?.is_empty() {
                let GroupId(id) = group;
                let sql = format!(
                    "DELETE FROM mq_limit WHERE group_id = {id}; DELETE FROM mq_group WHERE id = {id}"
                );
                self.query(sql).await?;
            }
        }
        Ok(())
    }
}

async fn close_batch(
    conn: &mut MySqlConnection,
    lane: &Lane,
    audit: Option<&Audit>,
) -> Result<usize> {
    let entries = lane.entries(Position::HEAD);
    let sql = format!("SELECT id, copy, size {entries} ORDER BY sort_key, id LIMIT {BATCH_ROWS}");
    let listed = first_batch(&fetch(conn, sql).await?)?;
    // Debts are paid under the topic's lock.
    execute(conn, if listed.is_empty() { "BEGIN".into() } else { begin_with_lock(&lane.topic) })
        .await?;
    let batch = Vec::from_iter(rows::lock(conn, listed, &lane.condition()).await?);
    if lane.state != State::FollowUp {
        let closed = Transition::end(Status::Closed, OrderingKey::Gone);
        let set = failures::because(closed, failures::GROUP_REMOVED);
        rows::update(conn, &set, batch.clone()).await?;
    }
    // No router serves a removed group.
    debts::pay(conn, &lane.topic, batch.clone()).await?;
    let count = batch.len();
    let paid =
        rows::read(conn, "state", batch, &format!("AND state = {}", State::FollowUp)).await?;
    rows::update(conn, &Transition::FollowedUp.sql(), rows::ids(&paid)?).await?;
    match audit {
        Some(audit) => audit.commit(conn, count).await?,
        None => execute(conn, "COMMIT").await?,
    };
    Ok(count)
}
