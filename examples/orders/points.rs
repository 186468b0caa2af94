//! The points service: one point for each whole unit of an order's amount.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use reliable_mq::{Failure, Message, Queue};
use serde_json::{Value, json};
use sqlx::mysql::MySqlDatabaseError;
use sqlx::{Executor, MySqlPool};

use super::http::{Guard, Reply};
use super::orders::MARK_GRANTED;
use super::wiring::{ORDER_CREATED, OrderCreated, POINTS_GROUP};

const SCHEMA: &str = "
CREATE TABLE IF NOT EXISTS point_ledger (
    id       BIGINT UNSIGNED NOT NULL AUTO_INCREMENT PRIMARY KEY,
    user_id  BIGINT UNSIGNED NOT NULL,
    order_id BIGINT UNSIGNED NOT NULL,
    points   BIGINT UNSIGNED NOT NULL,
    KEY (user_id)
);
CREATE TABLE IF NOT EXISTS point_balance (
    user_id BIGINT UNSIGNED NOT NULL PRIMARY KEY,
    points  BIGINT UNSIGNED NOT NULL
)";

#[derive(Clone)]
struct Service {
    pool: MySqlPool,
    failing: Arc<AtomicBool>,
    /// With no broker the services share a database, and no receipt tells the order.
    beside_orders: bool,
}

pub(super) async fn start(
    pool: &MySqlPool,
    queue: &Queue,
    guard: &Guard,
    beside_orders: bool,
) -> anyhow::Result<Router> {
    pool.execute(SCHEMA).await?;
    allow_one_entry_per_order(pool).await?;
    let service = Service { pool: pool.clone(), failing: Arc::default(), beside_orders };
    let handler = service.clone();
    queue
        .subscribe(&ORDER_CREATED)
        .group(POINTS_GROUP)
        .concurrency(4)
        .retry([Duration::from_secs(1), Duration::from_secs(2)])
        .handle(move |message| handler.grant(message))
        .await?;

    let switch = |to: Option<bool>| {
        move |State(service): State<Service>| async move {
            to.inspect(|failing| service.failing.store(*failing, SeqCst));
            Json(json!({ "enabled": service.failing.load(SeqCst) }))
        }
    };
    let switches = Router::new()
        .route("/test/consumer-failure", get(switch(None)))
        .route("/test/consumer-failure/enable", post(switch(Some(true))))
        .route("/test/consumer-failure/disable", post(switch(Some(false))));
    Ok(guard.restrict(switches).route("/points/{user}", get(show)).with_state(service))
}

/// The bridge drops a repeat only if it has the same body. A release that changes the body can publish
/// an order a second time, so the ledger has the last word. An older ledger gets the index too.
async fn allow_one_entry_per_order(pool: &MySqlPool) -> sqlx::Result<()> {
    const INDEX_EXISTS: u16 = 1061;
    match pool.execute("CREATE UNIQUE INDEX one_per_order ON point_ledger (order_id)").await {
        Err(sqlx::Error::Database(error))
            if error.downcast_ref::<MySqlDatabaseError>().number() == INDEX_EXISTS =>
        {
            Ok(())
        }
        result => result.map(drop),
    }
}

impl Service {
    async fn grant(self, message: Message<OrderCreated>) -> Result<(), Failure> {
        let OrderCreated { order_id, user_id, amount, .. } = &message.payload;
        let points: u64 =
            amount.split('.').next().unwrap_or_default().parse().map_err(Failure::permanent)?;

        let mut tx = message.begin().await?;
        let entry =
            sqlx::query("INSERT INTO point_ledger (user_id, order_id, points) VALUES (?, ?, ?)");
        match entry.bind(user_id).bind(order_id).bind(points).execute(&mut *tx).await {
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {
                return Ok(tx.commit().await?);
            }
            result => result?,
        };
        if self.failing.load(SeqCst) {
            return Err("the failure switch is on".into());
        }
        let balance = sqlx::query(
            "INSERT INTO point_balance VALUES (?, ?) ON DUPLICATE KEY UPDATE points = points + ?",
        );
        balance.bind(user_id).bind(points).bind(points).execute(&mut *tx).await?;
        if self.beside_orders {
            sqlx::query(MARK_GRANTED).bind(order_id).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

async fn show(State(service): State<Service>, Path(user): Path<u64>) -> Reply<Value> {
    let query = sqlx::query_as(
        "SELECT (SELECT points FROM point_balance WHERE user_id = ?), COUNT(*) FROM point_ledger WHERE user_id = ?",
    );
    let (points, entries): (Option<u64>, i64) =
        query.bind(user).bind(user).fetch_one(&service.pool).await?;
    Ok(Json(json!({ "userId": user, "balance": points.unwrap_or(0), "ledgerEntries": entries })))
}
