//! The statements behind the test helpers. They read whole tables, which in a test are small.

use std::time::Duration;

use sqlx::mysql::{MySqlConnectOptions, MySqlRow};
use sqlx::{ConnectOptions, Connection, MySqlConnection};

use super::error::within;
use super::failures::LAST_ERROR;
use super::groups::PAUSED;
use super::lease::DEADLINE;
use super::payloads::PAYLOAD;
use super::rows::BY_ID;
use super::sql::{EPOCH, NOW, execute, fetch, get, list, literal, micros, optional_text, text};
use super::{GroupId, Kind, Result, Store};
use crate::time::Micros;

const DROP_ATTEMPTS: u32 = 20;

#[derive(Debug)]
pub(crate) struct StoredMessage {
    pub(crate) id: u64,
    pub(crate) payload: Vec<u8>,
    pub(crate) headers: Option<String>,
    pub(crate) dedup_key: Option<String>,
    pub(crate) ordering_key: Option<String>,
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

/// The topic's messages that `conn` sees, each once however many groups have a copy.
pub(crate) async fn stored(conn: &mut MySqlConnection, topic: &str) -> Result<Vec<StoredMessage>> {
    let sql = format!(
        "SELECT id, {PAYLOAD}, CAST(headers AS BINARY), dedup_key, ordering_key, {}, {}
        FROM {BY_ID} WHERE topic = {} ORDER BY id, copy",
        micros("created_at"),
        micros("execute_at"),
        literal(topic),
    );
    let read = |row: &MySqlRow| {
        Ok(StoredMessage {
            id: get(row, 0)?,
            payload: get(row, 1)?,
            headers: optional_text(row, 2)?,
            dedup_key: optional_text(row, 3)?,
            ordering_key: optional_text(row, 4)?,
            created_at: Micros(get(row, 5)?),
            execute_at: Micros(get(row, 6)?),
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
        let all = list(groups.iter().map(|(group, _)| group.0));
        let calling =
            list(groups.iter().filter(|(_, calls)| *calls).map(|(group, _)| group.0).chain([0]));
        // One statement, so that a message cannot slip from a place not yet read to one already read.
        let sql = format!(
            "SELECT m.id, m.topic, g.name, status, IF(status IN (0, 3), {LAST_ERROR}, NULL), CASE
                WHEN status = 1 THEN 'is running'
                WHEN lane = {handover} THEN 'has its key to pass on'
                WHEN execute_at > {NOW} THEN NULL
                WHEN status = 0 AND stage <> {waiting} AND NOT {PAUSED} THEN 'is due'
                WHEN status = 3 AND callbacks_left > 0 AND g.id IN ({calling}) AND NOT {PAUSED} THEN 'is in its callback' END
            FROM mq_group g JOIN mq_message m ON m.topic = g.topic AND m.group_id IN (0, g.id)
            WHERE g.id IN ({all}) ORDER BY m.id, g.id",
            handover = Kind::Handover,
            waiting = Kind::Waiting,
        );
        let mut census = Census::default();
        for row in self.admin.insist(|conn| Box::pin(fetch(conn, sql.clone()))).await? {
            match get::<u8>(&row, 3)? {
                0 => census.pending += 1,
                2 => census.done += 1,
                3 => census.dead += 1,
                4 => census.closed += 1,
                _ => {}
            }
            census.errors.extend(optional_text(&row, 4)?);
            if let Some(state) = optional_text(&row, 5)? {
                let (id, topic, group) = (get::<u64>(&row, 0)?, text(&row, 1)?, text(&row, 2)?);
                census.busy.push(format!("message {id} of {topic:?} {state} in group {group:?}"));
            }
        }
        Ok(census)
    }

    pub(crate) async fn topics_without_a_group(&self) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT topic FROM mq_message WHERE status = 0
            AND topic NOT IN (SELECT topic FROM mq_group WHERE removed = 0) ORDER BY topic";
        let rows = self.admin.insist(|conn| Box::pin(fetch(conn, sql))).await?;
        rows.iter().map(|row| text(row, 0)).collect()
    }

    /// Those already due move too, or later ones would overtake them.
    pub(crate) async fn bring_forward(&self, by: Duration) -> Result<()> {
        let sql = format!(
            "UPDATE {BY_ID} SET execute_at = GREATEST({EPOCH}, execute_at - INTERVAL {by} MICROSECOND),
                expires_at = GREATEST({EPOCH}, expires_at - INTERVAL {by} MICROSECOND)
            WHERE status = 0 OR (status = 3 AND callbacks_left > 0)",
            by = Micros::span(by)
        );
        self.admin.insist(|conn| Box::pin(execute(conn, sql.clone()))).await.map(drop)
    }
}
