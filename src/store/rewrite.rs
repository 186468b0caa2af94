//! Settling a message as anything but done.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::MySqlConnection;

use super::sql::{NOW, text, with_json};
use super::{Counts, Error, Kind, Result, RowId, Store, rows};
use crate::history::{History, Note};
use crate::limits::split;
use crate::time::Micros;

#[derive(Clone, Debug)]
pub(crate) struct Rewrite {
    pub(crate) next: Next,
    pub(crate) counts: Counts,
    /// `None` keeps the due time, and with it the message's place.
    pub(crate) delay: Option<Duration>,
    /// What to add to its history, oldest first.
    pub(crate) notes: Vec<Note>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Pending,
    Suspect,
    Dead,
    /// Dead, and giving up its ordering key.
    DeadMovingOn,
    /// Dead, and its callback has failed for the last time.
    CallbackGivenUp,
    Closed,
}

impl Store {
    pub(crate) async fn histories(&self, rows: Vec<RowId>) -> Result<HashMap<RowId, History>> {
        self.work.run(|conn| Box::pin(histories(conn, rows))).await
    }

    /// Writes rows that this transaction has locked.
    pub(super) async fn rewrite(
        &self,
        conn: &mut MySqlConnection,
        rewrites: &[(RowId, &Rewrite)],
        now: Micros,
    ) -> Result<()> {
        let noted = rewrites.iter().filter(|(_, rewrite)| !rewrite.notes.is_empty());
        let mut histories = histories(conn, noted.map(|(row, _)| *row).collect()).await?;
        let mut rows = Vec::with_capacity(rewrites.len());
        for (row, rewrite) in rewrites {
            let history = histories.remove(row).map(|mut history| {
                for note in &rewrite.notes {
                    history.add(note, self.instance, now.to_system());
                }
                serde_json::to_string(&history).map_err(Error::unexpected)
            });
            rows.push((*row, *rewrite, history.transpose()?.unwrap_or_default()));
        }
        // Quoting JSON as a string can double it.
        let size = |(.., history): &(RowId, &Rewrite, String)| 128 + 2 * history.len();
        for part in split(&rows, size, self.server.batch_bytes(), |count| count) {
            update(conn, &rows[part]).await?;
        }
        Ok(())
    }
}

async fn histories(
    conn: &mut MySqlConnection,
    rows: Vec<RowId>,
) -> Result<HashMap<RowId, History>> {
    let found = rows::read(conn, "failures", rows, "").await?;
    found.iter().map(|row| Ok((RowId::read(row)?, History::parse(&text(row, 2)?)))).collect()
}

/// Each row comes with its new history, or with an empty text if that stays as it is.
async fn update(conn: &mut MySqlConnection, rewrites: &[(RowId, &Rewrite, String)]) -> Result<()> {
    let sql = format!(
        "UPDATE JSON_TABLE(?, '$[*]' COLUMNS (
            id BIGINT UNSIGNED PATH '$[0]', copy INT UNSIGNED PATH '$[1]', status INT PATH '$[2]',
            stage INT PATH '$[3]', retries INT UNSIGNED PATH '$[4]', crashes INT PATH '$[5]',
            callbacks INT PATH '$[6]', delay_us BIGINT PATH '$[7]',
            history MEDIUMTEXT CHARACTER SET utf8mb4 PATH '$[8]')) j
        STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY) ON m.id = j.id AND m.copy = j.copy
        SET m.status = j.status, m.stage = j.stage, m.retry_count = j.retries, m.token = 0,
            m.crash_count = j.crashes, m.callbacks_left = j.callbacks, m.updated_at = {NOW},
            m.execute_at = IF(j.delay_us < 0, m.execute_at, {NOW} + INTERVAL j.delay_us MICROSECOND),
            m.failures = IF(LENGTH(j.history) > 0, j.history, m.failures)"
    );
    let values = rewrites.iter().map(|(row, rewrite, history)| {
        let (status, stage) = match rewrite.next {
            Next::Pending => (0, Kind::Ready),
            Next::Suspect => (0, Kind::Suspect),
            Next::Closed => (4, Kind::Ready),
            Next::Dead => (3, Kind::Ready),
            Next::CallbackGivenUp => (3, Kind::Callback),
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
            history,
        )
    });
    let values: Vec<_> = values.collect();
    with_json(conn, sql, values).await.map(drop)
}
