//! What the per-row design and bare SQL have in common.

use std::mem::take;
use std::sync::Mutex;

use anyhow::Result;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection, MySqlPool, QueryBuilder};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::{PRODUCERS, TOPIC_NAME};
use crate::database::{self, Database};
use crate::order::Order;
use crate::trial::join;

/// A table with the library's eight public columns, and the connections to it.
pub struct Baseline {
    table: &'static str,
    pub producers: MySqlPool,
    consumers: Mutex<Vec<MySqlConnection>>,
    tasks: Mutex<JoinSet<Result<()>>>,
    stopping: watch::Sender<bool>,
}

impl Baseline {
    /// `extra` holds further columns and the indexes.
    pub async fn open(
        database: &Database,
        table: &'static str,
        extra: &str,
        consumer_connections: usize,
    ) -> Result<Self> {
        let producers = database::pool(&database.url, PRODUCERS).await?;
        let create = format!(
            "CREATE TABLE {table} (
                id          BIGINT UNSIGNED  NOT NULL AUTO_INCREMENT PRIMARY KEY,
                topic       VARBINARY(128)   NOT NULL,
                payload     MEDIUMBLOB       NOT NULL,
                status      TINYINT UNSIGNED NOT NULL DEFAULT 0,
                retry_count INT UNSIGNED     NOT NULL DEFAULT 0,
                execute_at  DATETIME(6)      NULL     DEFAULT (UTC_TIMESTAMP(6)),
                created_at  DATETIME(6)      NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
                updated_at  DATETIME(6)      NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
                {extra})"
        );
        producers.execute(AssertSqlSafe(create)).await?;

        let mut consumers = Vec::new();
        for _ in 0..consumer_connections {
            let mut connection = database.connect().await?;
            let isolation = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
            connection.execute(isolation).await?;
            consumers.push(connection);
        }
        Ok(Self {
            table,
            producers,
            consumers: Mutex::new(consumers),
            tasks: Mutex::default(),
            stopping: watch::Sender::new(false),
        })
    }

    /// Inserts the orders with one statement, and returns the first id.
    pub async fn insert(&self, connection: &mut MySqlConnection, orders: &[Order]) -> Result<u64> {
        let payloads: Result<Vec<_>, _> = orders.iter().map(serde_json::to_vec).collect();
        let mut insert = QueryBuilder::new(format!("INSERT INTO {} (topic, payload) ", self.table));
        insert.push_values(payloads?, |mut row, payload| {
            row.push_bind(TOPIC_NAME.as_bytes()).push_bind(payload);
        });
        Ok(insert.build().execute(connection).await?.last_insert_id())
    }

    pub async fn insert_and_commit(&self, orders: &[Order]) -> Result<()> {
        let mut tx = self.producers.begin().await?;
        self.insert(&mut tx, orders).await?;
        Ok(tx.commit().await?)
    }

    /// Runs a loop on a connection of its own, since a pool pings on every acquire and release.
    pub fn spawn<Fut>(&self, work: impl FnOnce(MySqlConnection) -> Fut)
    where
        Fut: Future<Output = Result<()>> + Send + 'static,
    {
        let connection = self.consumers.lock().unwrap().pop();
        let connection = connection.expect("a connection was opened for each loop");
        self.tasks.lock().unwrap().spawn(work(connection));
    }

    /// Changes when the loops are to end.
    pub fn stopping(&self) -> watch::Receiver<bool> {
        self.stopping.subscribe()
    }

    pub async fn stop(&self) -> Result<()> {
        self.stopping.send_replace(true);
        let tasks = take(&mut *self.tasks.lock().unwrap());
        join(tasks).await
    }
}

/// Carries work from senders to loops. It is unbounded so that a sender never waits.
pub struct Inbox<T> {
    sender: mpsc::UnboundedSender<T>,
    receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<T>>,
}

impl<T> Inbox<T> {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let receiver = receiver.into();
        Self { sender, receiver }
    }

    pub fn push(&self, item: T) {
        // This cannot fail: the receiver lives as long as the sender.
        let _ = self.sender.send(item);
    }

    pub async fn next(&self, stopping: &mut watch::Receiver<bool>) -> Option<T> {
        tokio::select! {
            item = async { self.receiver.lock().await.recv().await } => item,
            _ = stopping.changed() => None,
        }
    }
}
