//! Columns that several admin statements select, and reading them.

use std::time::SystemTime;

use sqlx::mysql::MySqlRow;

use crate::limits::fitting;
use crate::store::failures::LAST_ERROR;
use crate::store::sql::{EPOCH, get};
use crate::store::{Result, RowId, rows};
use crate::time::Micros;

/// The payloads that one transaction rewrites.
pub(super) const BATCH_BYTES: usize = 8 << 20;

/// The last failure, with its numbers taken out so that like errors compare equal.
pub(super) fn error_pattern() -> String {
    format!("CAST(REGEXP_REPLACE(LEFT(COALESCE({LAST_ERROR}, ''), 200), '[0-9]+', '#') AS BINARY)")
}

pub(super) fn optional_micros(column: &str) -> String {
    format!("TIMESTAMPDIFF(MICROSECOND, {EPOCH}, {column})")
}

pub(super) fn time(row: &MySqlRow, index: usize) -> Result<SystemTime> {
    Ok(Micros(get(row, index)?).to_system())
}

pub(super) fn optional_time(row: &MySqlRow, index: usize) -> Result<Option<SystemTime>> {
    Ok(get::<Option<i64>>(row, index)?.map(|at| Micros(at).to_system()))
}

/// From rows of `id, copy, size`, as many as fit in one transaction.
pub(super) fn first_batch(found: &[MySqlRow]) -> Result<Vec<RowId>> {
    let sizes = found.iter().map(|row| get::<u32>(row, 2).map(|size| size as usize));
    let fit = fitting(sizes.collect::<Result<Vec<_>>>()?, BATCH_BYTES);
    rows::ids(&found[..fit])
}
