//! Making sure that only one server takes writes. Row locks and the order of ids end at its edge.
//!
//! No setting tells whether the nodes of a Galera cluster, or two sources that replicate to each
//! other, are all in use. Heartbeats do: each names the server that it went through.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sqlx::Connection;
use sqlx::mysql::MySqlRow;
use tokio::time::sleep;

use crate::Error;
use crate::store::connections::connect;
use crate::store::error::within;
use crate::store::sql::{NOW, fetch, fetch_and_last, get, micros, text};
use crate::store::{Result, Store};

pub(crate) const THIS_SERVER: &str = "CAST(CONCAT(@@hostname, ':', @@port) AS BINARY)";
const CURE: &str = "point every instance at one writable server";
/// Together a little longer than the default time between heartbeats.
const LOOKS: u32 = 35;
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
/// An instance on another server that has noticed us beats far more often than this.
const SILENT_AFTER: Duration = Duration::from_secs(5);
const SAMPLED_CONNECTIONS: usize = 4;

/// Live heartbeats that went through another server. A replica sees nothing else, so it shows none.
pub(crate) fn elsewhere() -> String {
    format!(
        "SELECT id, server, {expires} AS expires_us FROM mq_instance WHERE server <> {THIS_SERVER} AND expires_at > {NOW}
        AND CAST(CONCAT(@@read_only, @@innodb_read_only) AS BINARY) IN ('00', 'OFFOFF')",
        expires = micros("expires_at"),
    )
}

/// A proxy may send a lone `SELECT` to a reader, but keeps a transaction on the writer.
fn on_writer(select: &str) -> String {
    format!("BEGIN; {select}; COMMIT")
}

/// The heartbeats last seen elsewhere, by instance and server: each expiry, and when it last moved.
///
/// A failover leaves such heartbeats behind too, but nobody renews them.
#[derive(Debug, Default)]
pub(crate) struct OtherWriters(HashMap<(u64, String), (i64, Option<Instant>)>);

impl OtherWriters {
    /// Takes the rows of [`elsewhere`].
    pub(crate) fn observe(&mut self, rows: &[MySqlRow]) -> Result<()> {
        let mut seen = HashMap::new();
        for row in rows {
            let (key, expires) = ((get(row, "id")?, text(row, "server")?), get(row, "expires_us")?);
            let moved = match self.0.get(&key) {
                Some(&(before, _)) if before != expires => Some(Instant::now()),
                before => before.and_then(|(_, moved)| *moved),
            };
            seen.insert(key, (expires, moved));
        }
        self.0 = seen;
        Ok(())
    }

    /// Says so, if a second server takes writes.
    pub(crate) fn problem(&self) -> Option<String> {
        let is_recent = |moved: Instant| moved.elapsed() < SILENT_AFTER;
        let ((_, server), _) =
            self.0.iter().find(|(_, (_, moved))| moved.is_some_and(is_recent))?;
        Some(format!("another instance writes through a second server, {server:?}: {CURE}"))
    }
}

impl Store {
    pub(crate) async fn check_one_writer(&self) -> Result<(), Error> {
        if self.server.is_galera {
            self.check_balancer().await?;
        }
        let mut other_writers = OtherWriters::default();
        for _ in 0..LOOKS {
            other_writers.observe(
                &self.work.insist(|conn| Box::pin(fetch(conn, on_writer(&elsewhere())))).await?,
            )?;
            if let Some(problem) = other_writers.problem() {
                return Err(Error::Unsupported(problem));
            }
            if other_writers.0.is_empty() {
                break;
            }
            sleep(BETWEEN_LOOKS).await;
        }
        Ok(())
    }

    /// Holds the connections together, so that a balancer by least connections spreads them too.
    async fn check_balancer(&self) -> Result<(), Error> {
        let sample = || {
            within(Duration::from_secs(60), async {
                let mut conn = connect(&self.pool).await?;
                let (_, server) = fetch_and_last::<Vec<u8>>(
                    &mut conn,
                    on_writer(&format!("SELECT {THIS_SERVER}")),
                )
                .await?;
                conn.close().await.map(|()| server)
            })
        };
        let samples = std::iter::repeat_with(sample).take(SAMPLED_CONNECTIONS);
        let servers = futures_util::future::try_join_all(samples).await?;
        if servers.iter().all(|server| *server == servers[0]) {
            return Ok(());
        }
        Err(Error::Unsupported(format!("the pool's connections lead to several nodes: {CURE}")))
    }
}
