//! Bringing a database to the current schema, from nothing or from schema 1.
//!
//! Each step can be repeated, and the version is recorded last. So a migration can be killed and run
//! again, or be run by several instances at once.

use sqlx::MySqlConnection;

use super::{INIT_SQL, VERSION};
use crate::store::Result;
use crate::store::sql::{execute, fetch};

const ATTEMPTS: u32 = 5;
const DUPLICATE_COLUMN: u16 = 1060;

/// The tables and columns that schema 2 adds to tables of schema 1, in the order of `init.sql`.
/// Each is a table, a column, and the column's definition. New tables come from `init.sql` itself.
const NEW_COLUMNS: &[(&str, &str, &str)] = &[];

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
    execute(conn, format!("INSERT IGNORE INTO mq_schema (version) VALUES ({VERSION})")).await?;
    Ok(())
}

async fn has_column(conn: &mut MySqlConnection, table: &str, column: &str) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM information_schema.columns
        WHERE table_schema = DATABASE() AND table_name = '{table}' AND column_name = '{column}'"
    );
    Ok(!fetch(conn, sql).await?.is_empty())
}
