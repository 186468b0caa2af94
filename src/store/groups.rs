//! The consumer groups of each topic.

use std::time::Duration;

use sqlx::MySqlConnection;

use super::Store;
use super::sql::{execute, fetch, get, list, literal, text};
use crate::config::DEFAULT_RETENTION;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId(pub(super) u32);

impl GroupId {
    /// Of a row that is not assigned yet, and of the lanes that belong to a whole topic.
    pub(crate) const NONE: Self = Self(0);
}

impl Store {
    /// Registers groups, all at once. Returns every group that the topic then has, oldest first.
    pub(crate) async fn declare(
        &self,
        topic: &str,
        names: &[String],
        retention: Option<Duration>,
    ) -> sqlx::Result<Vec<(GroupId, String)>> {
        self.work.insist(|conn| Box::pin(declare(conn, topic, names, retention))).await
    }
}

async fn declare(
    conn: &mut MySqlConnection,
    topic: &str,
    names: &[String],
    retention: Option<Duration>,
) -> sqlx::Result<Vec<(GroupId, String)>> {
    let topic_sql = literal(topic);
    let retention_ms = retention.unwrap_or(DEFAULT_RETENTION).as_millis();
    let known = named(conn, topic).await?;
    // Only the missing ones, because an ignored insert still uses up an id.
    let mut missing: Vec<&String> = names.iter().collect();
    missing.retain(|name| !known.iter().any(|(_, known)| known == *name));
    missing.sort_unstable();

    if !missing.is_empty() {
        let mut sql = String::from("BEGIN;");
        // Checked first, because routing keeps that row locked for much of the time.
        if known.is_empty() {
            sql += &format!("INSERT IGNORE INTO mq_topic (topic) VALUES ({topic_sql});");
        }
        let row = |name: &String| format!("({topic_sql}, {}, {retention_ms})", literal(name));
        let rows = list(missing.into_iter().map(row));
        sql += &format!(
            "INSERT IGNORE INTO mq_group (topic, name, retention_ms) VALUES {rows}; COMMIT"
        );
        execute(conn, sql).await?;
    }
    if retention.is_some() && !names.is_empty() {
        let names = list(names.iter().map(literal));
        let sql = format!(
            "UPDATE mq_group SET retention_ms = {retention_ms} WHERE topic = {topic_sql} AND name IN ({names})"
        );
        execute(conn, sql).await?;
    }
    named(conn, topic).await
}

async fn named(conn: &mut MySqlConnection, topic: &str) -> sqlx::Result<Vec<(GroupId, String)>> {
    let topic = literal(topic);
    let sql = format!("SELECT id, name FROM mq_group WHERE topic = {topic} ORDER BY id");
    let rows = fetch(conn, sql).await?;
    rows.iter().map(|row| Ok((GroupId(get(row, 0)?), text(row, 1)?))).collect()
}

/// The topic's groups as committed now, oldest first.
pub(super) async fn of_topic(
    conn: &mut MySqlConnection,
    topic: &str,
) -> sqlx::Result<Vec<GroupId>> {
    Ok(named(conn, topic).await?.into_iter().map(|(id, _)| id).collect())
}
