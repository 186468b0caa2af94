//! Pieces of SQL, and running them.
//!
//! Statements whose length varies go as text, which keeps prepared statements few and lets several
//! share a round trip. Only numbers and [`Hex`] are ever written into that text.
//!
//! For Vitess, `now` and `next` are quoted, and a `DELETE` puts a lone table with an index hint in parentheses.

use std::collections::HashSet;
use std::fmt::{self, Display, Write};
use std::time::{Duration, SystemTime};

use chrono::{DateTime, NaiveDateTime};
use futures_util::TryStreamExt;
use sqlx::mysql::MySqlRow;
use sqlx::{AssertSqlSafe, ColumnIndex, Decode, Either, Executor, MySql, MySqlConnection, Row};

use crate::store::{Error, Result};
use crate::time::Micros;

pub(crate) const NOW: &str = "UTC_TIMESTAMP(6)";
pub(crate) const EPOCH: &str = "TIMESTAMP'1970-01-01 00:00:00'";
pub(crate) const NOW_MICROS: &str =
    "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP'1970-01-01 00:00:00', UTC_TIMESTAMP(6))";

/// Vitess refuses a result of more rows, unless it is set to allow them.
pub(crate) const MOST_ROWS: usize = 10_000;

/// For each statement on the caller's connection. Longer than InnoDB's default wait for a lock.
pub(crate) const CALLER_DEADLINE: Duration = Duration::from_secs(60);
/// After a deadlock the server has rolled back, but sqlx does not know and later statements would
/// autocommit. Outside a transaction a savepoint does not outlive its statement, so this fails.
pub(crate) const PROBE: &str = "SAVEPOINT mq_probe; RELEASE SAVEPOINT mq_probe";

/// Statements that run `select` so that it also sees rows that are not committed.
///
/// The level is the session's, because Vitess has none for one transaction. An error closes the connection.
pub(crate) fn uncommitted(select: &str) -> String {
    const LEVEL: &str = "SET SESSION TRANSACTION ISOLATION LEVEL";
    format!("{LEVEL} READ UNCOMMITTED; {select}; {LEVEL} READ COMMITTED")
}

/// Bytes as hexadecimal digits, which mean the same in every `sql_mode` and character set.
pub(crate) struct Hex<B>(pub(crate) B);

impl<B: AsRef<[u8]>> Display for Hex<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digit = |byte: &u8| write!(f, "{byte:02x}");
        self.0.as_ref().iter().try_for_each(digit)
    }
}

/// Each number of rows is another prepared statement on the caller's connection, so there are few.
pub(crate) fn shape(rows: usize) -> usize {
    match rows {
        0..=16 => rows,
        _ => 1 << rows.min(256).ilog2(),
    }
}

pub(crate) fn literal(bytes: impl AsRef<[u8]>) -> String {
    format!("X'{}'", Hex(bytes))
}

/// Users' text as a string, where a literal would be bytes.
pub(crate) fn string(text: &str) -> String {
    format!("CONVERT({} USING utf8mb4)", literal(text))
}

pub(crate) fn join(items: impl IntoIterator<Item = impl Display>, between: &str) -> String {
    let mut joined = String::new();
    for item in items {
        let gap = if joined.is_empty() { "" } else { between };
        let _ = write!(joined, "{gap}{item}");
    }
    joined
}

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    join(items, ",")
}

/// A table `j` of these ids. Joined first, it finds rows by key, where `id IN` can wait for a sender.
pub(crate) fn id_table(ids: impl IntoIterator<Item = impl Display>) -> String {
    format!("JSON_TABLE('[{}]', '$[*]' COLUMNS (id BIGINT UNSIGNED PATH '$')) j", list(ids))
}

/// A DATETIME column as [`Micros`]. A zero date, which a lax `sql_mode` lets in, counts as 1970.
pub(crate) fn micros(column: &str) -> String {
    format!("COALESCE({}, 0)", optional_micros(column))
}

/// The same for a column that may be NULL, which stays NULL.
pub(crate) fn optional_micros(column: &str) -> String {
    format!("TIMESTAMPDIFF(MICROSECOND, {EPOCH}, {column})")
}

pub(crate) fn datetime(at: Micros) -> NaiveDateTime {
    let time = DateTime::from_timestamp_micros(at.0);
    time.unwrap_or_default().naive_utc()
}

/// Runs one or more statements, and returns how many rows they matched in all.
pub(crate) async fn execute(conn: &mut MySqlConnection, sql: impl Into<String>) -> Result<u64> {
    let result = conn.execute(AssertSqlSafe(sql.into())).await?;
    Ok(result.rows_affected())
}

/// Runs one or more statements, and returns all their rows.
pub(crate) async fn fetch(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
) -> Result<Vec<MySqlRow>> {
    conn.fetch(AssertSqlSafe(sql.into())).try_collect().await.map_err(Error::Sql)
}

/// Runs statements, and returns the rows of each of the last `N`.
pub(crate) async fn fetch_each<const N: usize>(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
) -> Result<[Vec<MySqlRow>; N]> {
    let (mut results, mut rows) = (Vec::new(), Vec::new());
    let mut replies = conn.fetch_many(AssertSqlSafe(sql.into()));
    while let Some(reply) = replies.try_next().await? {
        match reply {
            Either::Left(_) => results.push(std::mem::take(&mut rows)),
            Either::Right(row) => rows.push(row),
        }
    }
    let last = results.split_off(results.len().saturating_sub(N));
    last.try_into().map_err(|_| Error::unexpected("the server left out a result"))
}

/// The first column of each row.
pub(crate) async fn fetch_ids(conn: &mut MySqlConnection, sql: String) -> Result<HashSet<u64>> {
    fetch(conn, sql).await?.iter().map(|row| get(row, 0)).collect()
}

/// Runs statements that end in a one-row `SELECT`, and returns that value and the rows before it.
pub(crate) async fn fetch_and_last<T: for<'r> Decode<'r, MySql>>(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
) -> Result<(Vec<MySqlRow>, T)> {
    let mut rows = fetch(conn, sql).await?;
    let last = rows.pop().ok_or(sqlx::Error::RowNotFound)?;
    Ok((rows, get(&last, 0)?))
}

/// A prepared statement with one text parameter, which is JSON for `JSON_TABLE`.
pub(crate) async fn with_json(
    conn: &mut MySqlConnection,
    sql: impl Into<String>,
    json: impl serde::Serialize,
) -> Result<Vec<MySqlRow>> {
    let json = serde_json::to_string(&json).map_err(Error::unexpected)?;
    let query = sqlx::query(AssertSqlSafe(sql.into())).bind(json);
    Ok(query.fetch_all(conn).await?)
}

/// Unchecked, because the servers disagree on the signedness and width of expressions.
pub(crate) fn get<'r, T: Decode<'r, MySql>>(
    row: &'r MySqlRow,
    index: impl ColumnIndex<MySqlRow>,
) -> Result<T> {
    Ok(row.try_get_unchecked(index)?)
}

/// A column as text, even if a foreign writer put other bytes there.
pub(crate) fn text(row: &MySqlRow, index: impl ColumnIndex<MySqlRow>) -> Result<String> {
    Ok(optional_text(row, index)?.unwrap_or_default())
}

pub(crate) fn optional_text(
    row: &MySqlRow,
    index: impl ColumnIndex<MySqlRow>,
) -> Result<Option<String>> {
    let bytes: Option<&[u8]> = get(row, index)?;
    Ok(bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
}

/// Reads what [`micros`] has selected.
pub(crate) fn time(row: &MySqlRow, column: &str) -> Result<SystemTime> {
    Ok(Micros(get(row, column)?).to_system())
}

/// Reads what [`optional_micros`] has selected.
pub(crate) fn optional_time(row: &MySqlRow, column: &str) -> Result<Option<SystemTime>> {
    Ok(get::<Option<i64>>(row, column)?.map(|at| Micros(at).to_system()))
}
