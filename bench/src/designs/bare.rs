//! Bare SQL: one loop claims 500 rows at a time and another settles them.
//!
//! The index holds no status, and the settle clears `execute_at`. So a row's index entry moves
//! once, at the settle, which is the fastest layout that we have measured.

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use chrono::{DateTime, NaiveDateTime};
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};
use tokio::sync::{mpsc, watch};

use super::baseline::{Baseline, Inbox};
use super::{Design, End, Handler, TOPIC_NAME};
use crate::database::Database;
use crate::order::Order;

const BATCH: usize = 500;
/// Transactions commit out of order, so the scan must go back. From the head it is slow.
const BACK_TO_HEAD: Duration = Duration::from_millis(100);

const TABLE: &str = "bare_message";
const EXTRA: &str = "token BIGINT UNSIGNED NOT NULL DEFAULT 0, KEY due (topic, execute_at)";
const PROBE: &str = "SAVEPOINT probe; RELEASE SAVEPOINT probe";
const SCAN: &str = "SELECT execute_at, id, payload FROM bare_message FORCE INDEX (due)
    WHERE topic = ? AND (execute_at > ? OR (execute_at = ? AND id > ?))
        AND execute_at <= UTC_TIMESTAMP(6) AND status = 0
    ORDER BY execute_at, id LIMIT ?";

type Position = (NaiveDateTime, u64);
const HEAD: Position = (DateTime::UNIX_EPOCH.naive_utc(), 0);

pub struct Bare {
    base: Baseline,
    /// Without one there is no scan, and senders hand their messages over.
    scan_pause: Option<Duration>,
    handed: Arc<Inbox<(u64, Order)>>,
}

impl Bare {
    pub async fn open(database: &Database, scan_pause: Option<Duration>) -> Result<Self> {
        Ok(Self {
            base: Baseline::open(database, TABLE, EXTRA, 2).await?,
            scan_pause,
            handed: Arc::new(Inbox::new()),
        })
    }
}

#[async_trait]
impl Design for Bare {
    fn end(&self) -> End {
        End::InTable(TABLE)
    }

    async fn place(&self, order: Order) -> Result<Instant> {
        let mut tx = self.base.producers.begin().await?;
        order.insert(&mut tx).await?;
        // It fails if the server has rolled the transaction back, which sqlx would not notice.
        (&mut *tx).execute(PROBE).await?;
        let id = self.base.insert(&mut tx, slice::from_ref(&order)).await?;
        tx.commit().await?;
        let committed = Instant::now();
        if self.scan_pause.is_none() {
            self.handed.push((id, order));
        }
        Ok(committed)
    }

    async fn send_bulk(&self, orders: &[Order]) -> Result<()> {
        self.base.insert_and_commit(orders).await
    }

    async fn consume(&self, handler: Handler) -> Result<()> {
        let token = fastrand::u64(1..);
        let (handled, to_settle) = mpsc::channel(4);
        let (scan_pause, handed) = (self.scan_pause, self.handed.clone());
        let stopping = self.base.stopping();
        self.base.spawn(|connection| async move {
            let claimer = Claimer { connection, token, handler, handled, stopping };
            match scan_pause {
                Some(pause) => claimer.scan(pause).await,
                None => claimer.receive(&handed).await,
            }
        });
        self.base.spawn(|connection| settle(connection, token, to_settle));
        Ok(())
    }

    async fn stop(&self) -> Result<()> {
        self.base.stop().await
    }
}

struct Claimer {
    connection: MySqlConnection,
    token: u64,
    handler: Handler,
    handled: mpsc::Sender<Vec<u64>>,
    stopping: watch::Receiver<bool>,
}

impl Claimer {
    async fn scan(mut self, pause: Duration) -> Result<()> {
        let (mut position, mut last_at_head) = (HEAD, Instant::now());
        while !self.stopping.has_changed()? {
            let rows: Vec<(NaiveDateTime, u64, Vec<u8>)> = sqlx::query_as(SCAN)
                .bind(TOPIC_NAME.as_bytes())
                .bind(position.0)
                .bind(position.0)
                .bind(position.1)
                .bind(BATCH as u64)
                .fetch_all(&mut self.connection)
                .await?;
            if let Some(last) = rows.last() {
                position = (last.0, last.1);
                let ids = rows.iter().map(|row| row.1).collect();
                let orders = rows.iter().map(|row| serde_json::from_slice(&row.2));
                self.deliver(ids, orders.collect::<Result<_, _>>()?).await?;
            }
            if rows.len() < BATCH {
                tokio::time::sleep(pause).await;
                if last_at_head.elapsed() >= BACK_TO_HEAD {
                    (position, last_at_head) = (HEAD, Instant::now());
                }
            }
        }
        Ok(())
    }

    async fn receive(mut self, handed: &Inbox<(u64, Order)>) -> Result<()> {
        while let Some((id, order)) = handed.next(&mut self.stopping).await {
            self.deliver(vec![id], vec![order]).await?;
        }
        Ok(())
    }

    async fn deliver(&mut self, mut ids: Vec<u64>, orders: Vec<Order>) -> Result<()> {
        ids.sort_unstable();
        let change = format!("status = 1, token = {}", self.token);
        update(&mut self.connection, &ids, &change, "status = 0").await?;
        orders.iter().for_each(&*self.handler);
        Ok(self.handled.send(ids).await?)
    }
}

async fn settle(
    mut connection: MySqlConnection,
    token: u64,
    mut handled: mpsc::Receiver<Vec<u64>>,
) -> Result<()> {
    let (change, fence) =
        ("status = 2, execute_at = NULL", format!("status = 1 AND token = {token}"));
    while let Some(ids) = handled.recv().await {
        update(&mut connection, &ids, change, &fence).await?;
    }
    Ok(())
}

/// Names the sorted ids as runs, which the server walks faster than it looks up a list.
async fn update(
    connection: &mut MySqlConnection,
    ids: &[u64],
    change: &str,
    fence: &str,
) -> Result<()> {
    let runs: Vec<_> = ids
        .chunk_by(|id, next| id + 1 == *next)
        .map(|run| format!("id BETWEEN {} AND {}", run[0], run[run.len() - 1]))
        .collect();
    let sql = format!(
        "UPDATE {TABLE} FORCE INDEX (PRIMARY) SET {change}, updated_at = UTC_TIMESTAMP(6)
        WHERE ({}) AND {fence}",
        runs.join(" OR ")
    );
    // MySQL can show a row to a read a moment before an UPDATE counts it as committed.
    let (mut changed, deadline) = (0, Instant::now() + Duration::from_secs(5));
    while changed < ids.len() as u64 {
        ensure!(Instant::now() < deadline, "the only consumer lost a CAS");
        changed += connection.execute(AssertSqlSafe(sql.as_str())).await?.rows_affected();
    }
    Ok(())
}
