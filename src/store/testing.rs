//! The statements behind the test helpers. They read whole tables, which in a test are small.

use std::time::Duration;

use sqlx::mysql::{MySqlConnectOptions, MySqlRow};
use sqlx::{ConnectOptions, Connection, MySqlConnection};

use super::error::within;
use super::failures::{LAST_ERROR, closed_as};
use super::groups::PAUSED;
use super::payloads::PAYLOAD;
use super::rows::BY_ID;
use super::sql::{
    CALLER_DEADLINE as DEADLINE, EPOCH, NOW, execute, fetch, get, list, literal, micros,
    optional_text, text,
};
use super::state::has_status;
use super::workflow::RUN_FAILURE;
use super::{GroupId, Result, SortedBy, State, Store, Transition};
use crate::records::Status;
use crate::time::Micros;

const DROP_ATTEMPTS: u32 = 20;

#[derive(Debug)]
pub(crate) struct StoredMessage {
    pub(crate) id: u64,
    pub(crate) payload: Vec<u8>,
    pub(crate) headers: Option<String>,
    pub(crate) dedup_key: Option<String>,
    pub(crate) ordering_key: Option<String>,
    pub(crate) tenant: Option<String>,
    pub(crate) superseded: bool,
    pub(crate) created_at: Micros,
    pub(crate) execute_at: Micros,
}

/// The messages of some groups, at one instant.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Census {
    /// A description of each that is due or running.
    pub(crate) busy: Vec<String>,
    pub(crate) pending: u64,
    pub(crate) done: u64,
    pub(crate) dead: u64,
    pub(crate) closed: u64,
    pub(crate) errors: Vec<String>,
}

/// `name` is one that we made up.
pub(crate) async fn create_database(server: &MySqlConnectOptions, name: &str) -> Result<()> {
    within(DEADLINE, async {
        let mut conn = server.connect().await?;
        execute(&mut conn, format!("CREATE DATABASE {name}")).await?;
        conn.close().await
    })
    .await
}

/// Ends the database's connections first, since a transaction left open would block the drop.
pub(crate) async fn drop_database(server: &MySqlConnectOptions, name: &str) -> Result<()> {
    within(DEADLINE, async {
        let (mut conn, mut attempt) = (server.connect().await?, 1);
        let connected =
            format!("SELECT id FROM information_schema.processlist WHERE db = '{name}'");
        loop {
            for row in fetch(&mut conn, &connected).await? {
                // It may have ended by itself.
                let _ = execute(&mut conn, format!("KILL {}", get::<u64>(&row, 0)?)).await;
            }
            let sql = format!("SET lock_wait_timeout = 1; DROP DATABASE IF EXISTS {name}");
            match execute(&mut conn, sql).await {
                Err(error) if error.is_conflict() && attempt < DROP_ATTEMPTS => attempt += 1,
                result => return result.and(conn.close().await.map_err(super::Error::Sql)),
            }
        }
    })
    .await
}

/// The topic's messages that `conn` sees, each once however many groups have a copy, and no duplicate.
pub(crate) async fn stored(conn: &mut MySqlConnection, topic: &str) -> Result<Vec<StoredMessage>> {
    let sql = format!(
        "SELECT id, {PAYLOAD} AS bytes, CAST(headers AS BINARY) AS header_bytes, dedup_key, ordering_key, tenant,
            {} AS created_us, {} AS due_us, {} AS superseded
        FROM {BY_ID} WHERE topic = {} AND NOT {} ORDER BY id, group_id",
        micros("created_at"),
        micros("execute_at"),
        closed_as("superseded"),
        literal(topic),
        closed_as("duplicate"),
    );
    let read = |row: &MySqlRow| {
        Ok(StoredMessage {
            id: get(row, "id")?,
            payload: get(row, "bytes")?,
            headers: optional_text(row, "header_bytes")?,
            dedup_key: optional_text(row, "dedup_key")?,
            ordering_key: optional_text(row, "ordering_key")?,
            tenant: optional_text(row, "tenant")?,
            superseded: get(row, "superseded")?,
            created_at: Micros(get(row, "created_us")?),
            execute_at: Micros(get(row, "due_us")?),
        })
    };
    let mut messages = fetch(conn, sql).await?.iter().map(read).collect::<Result<Vec<_>>>()?;
    messages.dedup_by_key(|message| message.id);
    Ok(messages)
}

impl Store {
    pub(crate) async fn committed(&self, topic: &str) -> Result<Vec<StoredMessage>> {
        self.admin.insist(|conn| Box::pin(stored(conn, topic))).await
    }

    /// `groups` says of each whether its dead-letter callbacks will be run.
    pub(crate) async fn census(&self, groups: &[(GroupId, bool)]) -> Result<Census> {
        let all = list(groups.iter().map(|(group, _)| group.0).chain([0]));
        let calling =
            list(groups.iter().filter(|(_, calls)| *calls).map(|(group, _)| group.0).chain([0]));
        // One statement, so that a message cannot slip from a place not yet read to one already read.
        let sql = format!(
            "SELECT m.id, m.topic, g.name, status, IF({pending} OR {dead}, {LAST_ERROR}, {RUN_FAILURE}) AS error_text, CASE
                WHEN state = {running} THEN 'is running'
                WHEN state = {follow_up} THEN 'has yet to be followed up'
                WHEN state IN ({new}) THEN 'has yet to be routed'
                WHEN state = {calling_back} THEN 'is in its callback'
                WHEN state = {blocked} AND m.id = (SELECT message_id FROM mq_order o
                    WHERE o.group_id = m.group_id AND o.ordering_key = m.ordering_key) THEN 'is running'
                WHEN execute_at > {NOW} OR {PAUSED} THEN NULL
                WHEN {pending} AND state <> {blocked} THEN 'is due'
                WHEN state = {callback} AND g.id IN ({calling}) THEN 'is in its callback' END AS busy
            FROM mq_group g JOIN mq_message m ON m.topic = g.topic AND m.group_id IN (0, g.id)
            WHERE g.id IN ({all}) ORDER BY m.id, g.id",
            pending = has_status(&[Status::Pending]),
            dead = has_status(&[Status::Dead]),
            running = State::Running,
            follow_up = State::FollowUp,
            new = list([State::NewKeyed, State::NewOrdered]),
            blocked = State::Blocked,
            callback = State::Callback,
            calling_back = State::CallbackRunning,
        );
        let mut census = Census::default();
        for (topic, _) in
            self.backfills().await?.iter().filter(|it| groups.iter().any(|of| of.0 == it.1))
        {
            census.busy.push(format!("the history of {topic:?} is being copied"));
        }
        for row in self.query(sql).await? {
            match Status::from_column(get(&row, "status")?) {
                Status::Pending => census.pending += 1,
                Status::Done => census.done += 1,
                Status::Dead => census.dead += 1,
                Status::Closed => census.closed += 1,
                Status::Running => {}
            }
            census.errors.extend(optional_text(&row, "error_text")?);
            if let Some(state) = optional_text(&row, "busy")? {
                let (id, topic, group) =
                    (get::<u64>(&row, "id")?, text(&row, "topic")?, text(&row, "name")?);
                census.busy.push(format!("message {id} of {topic:?} {state} in group {group:?}"));
            }
        }
        Ok(census)
    }

    pub(crate) async fn topics_without_a_group(&self) -> Result<Vec<String>> {
        let sql = format!(
            "SELECT DISTINCT topic FROM mq_message WHERE {}
            AND topic NOT IN (SELECT topic FROM mq_group WHERE removed = 0 GROUP BY topic HAVING MIN(name) <> '')
            ORDER BY topic",
            has_status(&[Status::Pending])
        );
        let rows = self.query(sql).await?;
        rows.iter().map(|row| text(row, 0)).collect()
    }

    /// Those already due move too, or later ones would overtake them.
    pub(crate) async fn bring_forward(&self, by: Duration) -> Result<()> {
        let by = Micros::span(by);
        let earlier =
            |column: &str| format!("GREATEST({EPOCH}, {column} - INTERVAL {by} MICROSECOND)");
        let waits = |state: &State| {
            state.sorted_by() == SortedBy::DueTime
                && ![State::Running, State::CallbackRunning].contains(state)
        };
        let sql = format!(
            "UPDATE {BY_ID} SET expires_at = {expiry}, due_by = {due_by} WHERE {pending};
            UPDATE {BY_ID} SET execute_at = {execute_at} WHERE state IN ({by_key});
            UPDATE {BY_ID} SET {due} WHERE state IN ({waiting})",
            expiry = earlier("expires_at"),
            due_by = earlier("due_by"),
            execute_at = earlier("execute_at"),
            by_key = list([State::NewKeyed, State::NewOrdered, State::Blocked]),
            pending = has_status(&[Status::Pending]),
            due = Transition::Reschedule.sql_due(&earlier("execute_at")),
            waiting = list(State::ALL.into_iter().filter(waits)),
        );
        let sql = format!("{sql}; {}", super::workflow::bring_forward(earlier));
        self.admin.insist(|conn| Box::pin(execute(conn, sql.clone()))).await.map(drop)
    }
}
