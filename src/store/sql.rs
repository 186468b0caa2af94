//! Pieces of SQL, and running them.
//!
//! Statements whose length varies go as text, which keeps prepared statements few and lets several
//! share a round trip. Only numbers and [`Hex`] are ever written into that text.

use std::collections::HashSet;
use std::fmt::{self, Display, Write};

use chrono::{DateTime, NaiveDateTime};
use futures_util::TryStreamExt;
use sqlx::mysql::MySqlRow;
use sqlx::{AssertSqlSafe, Decode, Executor, MySql, MySqlConnection, Row};

use super::{Error, Result};
use crate::time::Micros;

pub(super) const NOW: &str = "UTC_TIMESTAMP(6)";
pub(super) const EPOCH: &str = "TIMESTAMP'1970-01-01 00:00:00'";
pub(super) const NOW_MICROS: &str =
    "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP'1970-01-01 00:00:00', UTC_TIMESTAMP(6))";

/// Bytes as hexadecimal digits, which mean the same in every `sql_mode` and character set.
pub(super) struct Hex<B>(pub(super) B);

impl<B: AsRef<[u8]>> Display for Hex<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digit = |byte: &u8| write!(f, "{byte:02x}");
        self.0.as_ref().iter().try_for_each(digit)
    }
}

pub(super) fn literal(bytes: impl AsRef<[u8]>) -> String {
    format!("X'{}'", Hex(bytes))
}

/// Users' text as a string, where a literal would be bytes.
pub(super) fn string(text: &str) -> String {
    format!("CONVERT({} USING utf8mb4)", literal(text))
}

pub(super) fn join(items: impl IntoIterator<Item = impl Display>, between: &str) -> String {
    let mut joined = String::new();
    for item in items {
        let gap = if joined.is_empty() { "" } else { between };
        let _ = write!(joined, "{gap}{item}");
    }
    joined
}

pub(super) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    join(items, ",")
}

/// A table `j` of these ids. Joined first, it finds rows by key, where `id IN` can wait for a sender.
pub(super) fn id_table(ids: impl IntoIterator<Item = impl Display>) -> String {
    format!("JSON_TABLE('[{}]', '$[*]' COLUMNS (id BIGINT UNSIGNED PATH '$')) j", list(ids))
}

/// A DATETIME column as [`Micros`]. A zero date, which a lax `sql_mode` lets in, counts as 1970.
pub(super) fn micros(column: &str) -> String {
    format!("COALESCE(TIMESTAMPDIFF(MICROSECOND, {EPOCH}, {column}), 0)")
}

pub(super) fn datetime(at: Micros) -> NaiveDateTime {
    let time = DateTime::from_timestamp_micros(at.0);
    time.unwrap_or_default().naive_utc()
}

/// Runs one or more statements, and returns how many rows they matched in all.
pub(super) async fn execute(conn: &mut MySqlConnection, sql: impl Into<String>) -> Result<u64> {
    let result = conn.execute(AssertSqlSafe(sql.into())).await?;
    Ok(result.rows_affected())
}

/// Runs one or more statements, and returns all their rows.
pub(super) async fn fetch(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
) -> Result<Vec<MySqlRow>> {
    conn.fetch(AssertSqlSafe(sql.into())).try_collect().await.map_err(Error::Sql)
}

/// The first column of each row.
pub(super) async fn fetch_ids(conn: &mut MySqlConnection, sql: String) -> Result<HashSet<u64>> {
    fetch(conn, sql).await?.iter().map(|row| get(row, 0)).collect()
}

/// Runs statements that end in a one-row `SELECT`, and returns that value and the rows before it.
pub(super) async fn fetch_and_last<T: for<'r> Decode<'r, MySql>>(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
) -> Result<(Vec<MySqlRow>, T)> {
    let mut rows = fetch(conn, sql).await?;
    let last = rows.pop().ok_or(sqlx::Error::RowNotFound)?;
    Ok((rows, get(&last, 0)?))
}

/// A prepared statement with one text parameter, which is JSON for `JSON_TABLE`.
pub(super) async fn with_json(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
    json: impl serde::Serialize,
) -> Result<Vec<MySqlRow>> {
    let json = serde_json::to_string(&json).map_err(Error::unexpected)?;
    let query = sqlx::query(AssertSqlSafe(sql.into())).bind(json);
    Ok(query.fetch_all(conn).await?)
}

/// Unchecked, because the servers disagree on the signedness and width of expressions.
pub(super) fn get<'r, T: Decode<'r, MySql>>(row: &'r MySqlRow, index: usize) -> Result<T> {
    Ok(row.try_get_unchecked(index)?)
}

/// A column as text, even if a foreign writer put other bytes there.
pub(super) fn text(row: &MySqlRow, index: usize) -> Result<String> {
    Ok(optional_text(row, index)?.unwrap_or_default())
}

pub(super) fn optional_text(row: &MySqlRow, index: usize) -> Result<Option<String>> {
    let bytes: Option<&[u8]> = get(row, index)?;
    Ok(bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
}
