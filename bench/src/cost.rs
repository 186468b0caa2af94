//! What a piece of work costs the server and this process. The server's counters are global, so no
//! other client may be busy.

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::Result;
use rustix::param::clock_ticks_per_second;
use rustix::time::{ClockId, clock_gettime};
use sqlx::{Executor, MySqlConnection, Row};

use crate::database::{Database, counter};
use crate::figures::{Figure, Figures};

const UNITS: [&str; 4] = ["rows read", "B of binary log", "µs of client CPU", "µs of server CPU"];

/// One for each unit, or none where this server cannot tell.
type Totals = [Option<f64>; 4];

pub struct Meter {
    connection: MySqlConnection,
    before: Totals,
}

impl Meter {
    pub async fn start(database: &Database) -> Result<Self> {
        let mut connection = database.connect().await?;
        let before = totals(&mut connection).await?;
        Ok(Self { connection, before })
    }

    /// The cost of each message since the start. What InnoDB cleans up later is not in it.
    pub async fn stop(mut self, messages: usize) -> Result<Figures> {
        let after = totals(&mut self.connection).await?;
        let figures = UNITS.iter().enumerate().filter_map(|(index, unit)| {
            Some(Figure::aside((after[index]? - self.before[index]?) / messages as f64, unit))
        });
        Ok(figures.collect())
    }
}

async fn totals(connection: &mut MySqlConnection) -> Result<Totals> {
    let rows = match counter(connection, "Innodb_rows_read").await? {
        None => counter(connection, "Rows_read").await?,
        rows => rows,
    };
    let (logging, pid_file): (bool, String) =
        sqlx::query_as("SELECT @@log_bin = 1, CAST(@@pid_file AS CHAR)")
            .fetch_one(&mut *connection)
            .await?;
    let logged = if logging { Some(binary_log_bytes(connection).await?) } else { None };
    let client = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?;
    Ok([
        rows.map(|rows| rows as f64),
        logged.map(|bytes| bytes as f64),
        Some(client.as_secs_f64() * 1e6),
        server_seconds(&pid_file).map(|seconds| seconds * 1e6),
    ])
}

async fn binary_log_bytes(connection: &mut MySqlConnection) -> Result<u64> {
    let files = connection.fetch_all("SHOW BINARY LOGS").await?;
    Ok(files.iter().map(|file| file.try_get::<u64, _>("File_size")).sum::<Result<_, _>>()?)
}

/// Known only for a server on this machine, under Linux.
fn server_seconds(pid_file: &str) -> Option<f64> {
    let pid: u32 = read_to_string(pid_file).ok()?.trim().parse().ok()?;
    let stat = read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // User and system time are the 12th and 13th fields after the name, which may hold spaces.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: u64 = times.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(ticks as f64 / clock_ticks_per_second() as f64)
}
