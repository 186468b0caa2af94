//! The usual first design: for each message a CAS by id, a read by id and an update to done.

use std::slice;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use async_trait::async_trait;
use sqlx::MySqlConnection;

use super::baseline::{Baseline, Inbox};
use super::{CONCURRENCY, Design, End, Handler, TOPIC_NAME};
use crate::database::Database;
use crate::order::Order;

const TABLE: &str = "per_row_message";
const INDEXES: &str = "KEY by_status (topic, status), KEY due (topic, status, execute_at)";
const SCAN: &str = "SELECT id FROM per_row_message
    WHERE topic = ? AND status = 0 AND execute_at <= UTC_TIMESTAMP(6) ORDER BY execute_at";
const CLAIM: &str = "UPDATE per_row_message SET status = 1, updated_at = UTC_TIMESTAMP(6)
    WHERE id = ? AND status = 0";
const READ: &str = "SELECT payload FROM per_row_message WHERE id = ?";
const SETTLE: &str = "UPDATE per_row_message SET status = 2, updated_at = UTC_TIMESTAMP(6)
    WHERE id = ?";

pub struct PerRow {
    base: Baseline,
    ids: Arc<Inbox<u64>>,
    reread: bool,
}

impl PerRow {
    pub async fn open(database: &Database, reread: bool) -> Result<Self> {
        let base = Baseline::open(database, TABLE, INDEXES, CONCURRENCY).await?;
        let ids = Arc::new(Inbox::new());
        Ok(Self { base, ids, reread })
    }
}

#[async_trait]
impl Design for PerRow {
    fn end(&self) -> End {
        End::InTable(TABLE)
    }

    async fn place(&self, order: Order) -> Result<Instant> {
        let mut connection = self.base.producers.acquire().await?;
        let mut tx = sqlx::Connection::begin(&mut *connection).await?;
        order.insert(&mut tx).await?;
        let id = self.base.insert(&mut tx, slice::from_ref(&order)).await?;
        tx.commit().await?;
        let committed = Instant::now();
        if self.reread {
            read(&mut connection, id).await?;
        }
        self.ids.push(id);
        Ok(committed)
    }

    async fn send_bulk(&self, orders: &[Order]) -> Result<()> {
        let mut tx = self.base.producers.begin().await?;
        for order in orders {
            self.base.insert(&mut tx, slice::from_ref(order)).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn fill(&self, orders: &[Order]) -> Result<()> {
        self.base.insert_and_commit(orders).await
    }

    async fn consume(&self, handler: Handler) -> Result<()> {
        // One scan finds the whole backlog, which is the least that this design could pay.
        let scan = sqlx::query_scalar(SCAN).bind(TOPIC_NAME);
        for id in scan.fetch_all(&self.base.producers).await? {
            self.ids.push(id);
        }
        for _ in 0..CONCURRENCY {
            let (ids, handler) = (self.ids.clone(), handler.clone());
            let mut stopping = self.base.stopping();
            self.base.spawn(|mut connection| async move {
                while let Some(id) = ids.next(&mut stopping).await {
                    if update(&mut connection, CLAIM, id).await? {
                        handler(&read(&mut connection, id).await?);
                        update(&mut connection, SETTLE, id).await?;
                    }
                }
                Ok(())
            });
        }
        Ok(())
    }

    async fn stop(&self) -> Result<()> {
        self.base.stop().await
    }
}

async fn update(connection: &mut MySqlConnection, sql: &'static str, id: u64) -> Result<bool> {
    let result = sqlx::query(sql).bind(id).execute(connection).await?;
    Ok(result.rows_affected() == 1)
}

async fn read(connection: &mut MySqlConnection, id: u64) -> Result<Order> {
    let query = sqlx::query_scalar(READ).bind(id);
    let payload: Vec<u8> = query.fetch_one(connection).await?;
    Ok(serde_json::from_slice(&payload)?)
}
