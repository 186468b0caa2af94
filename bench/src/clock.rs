//! Times a run until its last settle, and checks that nothing is left.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use chrono::NaiveDateTime;
use sqlx::AssertSqlSafe;

use crate::database::Database;
use crate::designs::{Design, End};

/// Times by the rows' own `updated_at` where it can: polling for the end would load the server,
/// and the return of a shutdown would count work that is no part of the run.
pub struct Clock {
    database: Database,
    server_start: NaiveDateTime,
    start: Instant,
    dead: usize,
}

impl Clock {
    pub async fn start(database: &Database) -> Result<Self> {
        let mut connection = database.connect().await?;
        let server_start =
            sqlx::query_scalar("SELECT UTC_TIMESTAMP(6)").fetch_one(&mut connection).await?;
        Ok(Self { database: database.clone(), server_start, start: Instant::now(), dead: 0 })
    }

    /// Expects this many of the messages to end dead.
    pub fn with_dead(self, dead: usize) -> Self {
        Self { dead, ..self }
    }

    /// Checks that `expected` messages were settled since the start and no due one is left.
    pub async fn until_settled(&self, design: &dyn Design, expected: usize) -> Result<Duration> {
        match design.end() {
            End::InTable(table) => self.read(table, expected).await,
            End::Seen(end) => Ok(end.context("some messages were not settled")? - self.start),
        }
    }

    async fn read(&self, table: &str, expected: usize) -> Result<Duration> {
        let sql = format!(
            "SELECT COUNT(IF(status = 2 AND updated_at >= ?, 1, NULL)), COUNT(IF(status = 3, 1, NULL)),
                COUNT(IF(status NOT IN (2, 3) AND execute_at <= UTC_TIMESTAMP(6), 1, NULL)),
                MAX(updated_at)
            FROM {table}"
        );
        let (done, dead, left, end): (i64, i64, i64, Option<NaiveDateTime>) =
            sqlx::query_as(AssertSqlSafe(sql))
                .bind(self.server_start)
                .fetch_one(&mut self.database.connect().await?)
                .await?;
        ensure!(
            done + dead == expected as i64 && dead == self.dead as i64 && left == 0,
            "of {expected} messages, {done} are done, {dead} are dead and {left} are left"
        );
        Ok((end.context("the table is empty")? - self.server_start).to_std()?)
    }
}
