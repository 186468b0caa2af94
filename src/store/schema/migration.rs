//! Bringing a database to the current schema, from nothing or from schema 1.
//!
//! Each step can be repeated, and the version is recorded last. So a migration can be killed and run
//! again, or be run by several instances at once.

use sqlx::MySqlConnection;

use super::{INIT_SQL, VERSION};
use crate::store::sql::{execute, fetch};
use crate::store::{Kind, Result, failures};

const ATTEMPTS: u32 = 5;
const DUPLICATE_COLUMN: u16 = 1060;

/// The tables and columns that schema 2 adds to tables of schema 1, in the order of `init.sql`.
/// Each is a table, a column, and the column's definition. New tables come from `init.sql` itself.
const NEW_COLUMNS: &[(&str, &str, &str)] = &[
    (
        "mq_journey",
        "outcomes",
        "MEDIUMTEXT NULL COMMENT 'JSON array: what each consumer has reported'",
    ),
    (
        "mq_journey",
        "callbacks",
        "TINYINT UNSIGNED NOT NULL DEFAULT 0 COMMENT 'attempts for the dead-letter callback'",
    ),
    (
        "mq_limit",
        "starts",
        "MEDIUMTEXT NULL COMMENT 'JSON array of the last period: time, count, token', DROP full_at",
    ),
    ("mq_instance", "timeout_ms", "BIGINT UNSIGNED NULL COMMENT 'its stuck_timeout'"),
];

pub(super) async fn apply(conn: &mut MySqlConnection) -> Result<()> {
    for _ in 1..ATTEMPTS {
        match apply_once(conn).await {
            // Instances that start together can meet in the server's data dictionary.
            Err(error) if error.is_conflict() => {}
            result => return result,
        }
    }
    apply_once(conn).await
}

async fn apply_once(conn: &mut MySqlConnection) -> Result<()> {
    let tables = INIT_SQL.rsplit_once("\nINSERT ").map_or(INIT_SQL, |(tables, _)| tables);
    execute(conn, format!("SET autocommit = 1; {tables} DO 0")).await?;
    for (table, column, definition) in NEW_COLUMNS {
        if !has_column(conn, table, column).await? {
            match execute(conn, format!("ALTER TABLE {table} ADD {column} {definition}")).await {
                Err(error) if error.number() != Some(DUPLICATE_COLUMN) => return Err(error),
                _ => {}
            }
        }
    }
    // A new database has no rows to change, and creating it needs no UPDATE privilege.
    if !fetch(conn, "SELECT 1 FROM mq_schema WHERE version = 1").await?.is_empty() {
        end_messages_of_ended_journeys(conn).await?;
    }
    execute(conn, format!("INSERT IGNORE INTO mq_schema (version) VALUES ({VERSION})")).await?;
    Ok(())
}

/// Schema 1 left a forwarded message done when its journey became dead or closed. Those two have the
/// same numbers in both tables.
async fn end_messages_of_ended_journeys(conn: &mut MySqlConnection) -> Result<()> {
    let sql = format!(
        "SET sql_safe_updates = 0, sql_big_selects = 1;
        UPDATE mq_group g
        STRAIGHT_JOIN mq_journey j FORCE INDEX (by_state) ON j.group_id = g.id AND j.state IN (3, 4)
        STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY) ON m.id = j.message_id AND m.group_id = j.group_id
        SET m.status = j.state, m.stage = {moving_on}, m.token = 0, m.failures = {failures}
        WHERE m.status = 2",
        moving_on = Kind::Handover,
        failures = failures::with("m.failures", "COALESCE(j.reason, '')"),
    );
    execute(conn, sql).await.map(drop)
}

async fn has_column(conn: &mut MySqlConnection, table: &str, column: &str) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM information_schema.columns
        WHERE table_schema = DATABASE() AND table_name = '{table}' AND column_name = '{column}'"
    );
    Ok(!fetch(conn, sql).await?.is_empty())
}
