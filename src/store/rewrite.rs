//! Settling a message as anything but done.

use std::time::Duration;

use sqlx::MySqlConnection;

use super::sql::{NOW, with_json};
use super::{Counts, Kind, Result, RowId, failures};
use crate::limits::split;
use crate::time::Micros;

#[derive(Clone, Debug)]
pub(crate) struct Rewrite {
    pub(crate) next: Next,
    pub(crate) counts: Counts,
    /// `None` keeps the due time, and with it the message's place.
    pub(crate) delay: Option<Duration>,
    pub(crate) failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Pending,
    Suspect,
    Dead,
    /// Dead, and giving up its ordering key.
    DeadMovingOn,
    Closed,
}

/// Writes rows that this transaction has locked.
pub(super) async fn apply(
    conn: &mut MySqlConnection,
    rewrites: &[(RowId, &Rewrite)],
    max_bytes: usize,
) -> Result<()> {
    // JSON can take six bytes for one.
    let size = |(_, rewrite): &(RowId, &Rewrite)| {
        128 + 6 * rewrite.failure.as_ref().map_or(0, String::len)
    };
    for part in split(rewrites, size, max_bytes, |count| count) {
        update(conn, &rewrites[part]).await?;
    }
    Ok(())
}

async fn update(conn: &mut MySqlConnection, rewrites: &[(RowId, &Rewrite)]) -> Result<()> {
    let sql = format!(
        "UPDATE JSON_TABLE(?, '$[*]' COLUMNS (
            id BIGINT UNSIGNED PATH '$[0]', copy INT UNSIGNED PATH '$[1]', status INT PATH '$[2]',
            stage INT PATH '$[3]', retries INT UNSIGNED PATH '$[4]', crashes INT PATH '$[5]',
            callbacks INT PATH '$[6]', delay_us BIGINT PATH '$[7]', failed INT PATH '$[8]',
            error VARCHAR(2100) CHARACTER SET utf8mb4 PATH '$[9]')) j
        STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY) ON m.id = j.id AND m.copy = j.copy
        SET m.status = j.status, m.stage = j.stage, m.retry_count = j.retries, m.token = 0,
            m.crash_count = j.crashes, m.callbacks_left = j.callbacks, m.updated_at = {NOW},
            m.execute_at = IF(j.delay_us < 0, m.execute_at, {NOW} + INTERVAL j.delay_us MICROSECOND),
            m.failures = IF(j.failed, {failures}, m.failures)",
        failures = failures::with("m.failures", "j.error"),
    );
    let values = rewrites.iter().map(|(row, rewrite)| {
        let (status, stage) = match rewrite.next {
            Next::Pending => (0, Kind::Ready),
            Next::Suspect => (0, Kind::Suspect),
            Next::Closed => (4, Kind::Ready),
            Next::Dead => (3, Kind::Ready),
            Next::DeadMovingOn => (3, Kind::Handover),
        };
        let counts = rewrite.counts;
        (
            row.id,
            row.copy,
            status,
            stage as u8,
            counts.retries,
            counts.crashes,
            counts.callbacks_left,
            rewrite.delay.map_or(-1, Micros::span),
            u8::from(rewrite.failure.is_some()),
            rewrite.failure.as_deref().unwrap_or_default(),
        )
    });
    let values: Vec<_> = values.collect();
    with_json(conn, sql, values).await.map(drop)
}
