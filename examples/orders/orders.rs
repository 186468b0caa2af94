//! The order service.

use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use reliable_mq::Queue;
use reliable_mq::rabbitmq::JourneyStatus;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::{Executor, MySqlPool};

use super::http::{Problem, Reply};
use super::messages::Messages;
use super::wiring::{ORDER_CREATED, OrderCreated, POINTS_REPORTED};

const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS orders (
    id           BIGINT UNSIGNED NOT NULL AUTO_INCREMENT PRIMARY KEY,
    order_no     CHAR(32)        NOT NULL,
    user_id      BIGINT UNSIGNED NOT NULL,
    amount       DECIMAL(15, 2)  NOT NULL,
    remark       VARCHAR(255)    NULL,
    order_status VARCHAR(16)     NOT NULL DEFAULT 'CREATED',
    point_status VARCHAR(16)     NOT NULL DEFAULT 'WAIT_GRANT',
    message_id   BIGINT UNSIGNED NULL,
    KEY (message_id)
) DEFAULT CHARSET = utf8mb4";

pub(super) const MARK_GRANTED: &str = "UPDATE orders SET point_status = 'GRANTED' WHERE id = ?";

type OrderRow = (String, u64, String, Option<String>, String, String, u64);

#[derive(Clone)]
struct Service {
    pool: MySqlPool,
    queue: Queue,
    messages: Messages,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewOrder {
    user_id: u64,
    amount: Value,
    remark: Option<String>,
}

pub(super) async fn start(
    pool: &MySqlPool,
    queue: &Queue,
    messages: Messages,
) -> anyhow::Result<Router> {
    pool.execute(SCHEMA).await?;
    // The journey is purged in time, so the order keeps the outcome itself.
    let reports = queue.subscribe(&POINTS_REPORTED).concurrency(4);
    reports
        .handle(|report| async move {
            if report.payload.status != JourneyStatus::Consumed {
                return Ok(());
            }
            let mut tx = report.begin().await?;
            let find = sqlx::query_scalar("SELECT id FROM orders WHERE message_id = ?");
            let order: u64 = find.bind(report.payload.id).fetch_one(&mut *tx).await?;
            sqlx::query(MARK_GRANTED).bind(order).execute(&mut *tx).await?;
            Ok(tx.commit().await?)
        })
        .await?;
    let routes = Router::new().route("/orders", post(create)).route("/orders/{id}", get(show));
    Ok(routes.with_state(Service { pool: pool.clone(), queue: queue.clone(), messages }))
}

async fn create(
    State(service): State<Service>,
    order: Result<Json<NewOrder>, JsonRejection>,
) -> Reply<u64> {
    let Json(order) = order.map_err(|refusal| Problem(refusal.status(), refusal.body_text()))?;
    let amount = amount(&order.amount).map_err(Problem::bad_request)?;
    if order.user_id == 0 {
        return Err(Problem::bad_request("userId must be at least 1"));
    }
    if order.remark.as_ref().is_some_and(|remark| remark.chars().count() > 255) {
        return Err(Problem::bad_request("remark may have at most 255 characters"));
    }
    let order_no = uuid::Uuid::new_v4().simple().to_string();

    let mut tx = service.queue.begin().await?;
    let insert =
        sqlx::query("INSERT INTO orders (order_no, user_id, amount, remark) VALUES (?, ?, ?, ?)");
    let insert = insert.bind(&order_no).bind(order.user_id).bind(&amount).bind(&order.remark);
    let id = insert.execute(&mut *tx).await?.last_insert_id();
    let event = OrderCreated { order_id: id, order_no, user_id: order.user_id, amount };
    let sent = service
        .queue
        .send(&mut tx, &ORDER_CREATED, &event)
        .dedup_key(format!("ORDER_CREATED:{id}"))
        .header("biz-type", "ORDER_CREATED")
        .header("biz-id", id.to_string())
        .await?;
    let link = sqlx::query("UPDATE orders SET message_id = ? WHERE id = ?");
    link.bind(sent.id).bind(id).execute(&mut *tx).await?;
    tx.commit().await?;
    Ok(Json(id))
}

/// With exactly two decimal places. A JSON number of up to 15 digits prints as it was written.
fn amount(value: &Value) -> Result<String, &'static str> {
    let text = match value {
        Value::String(text) => text.clone(),
        _ => value.as_f64().ok_or("amount must be a decimal")?.to_string(),
    };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, "0"));
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let (units, cents) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    if !digits(whole)
        || !digits(fraction)
        || (units.is_empty() && (cents.is_empty() || cents.starts_with("00")))
    {
        return Err("amount must be a decimal of at least 0.01");
    }
    if units.len() > 13 || cents.len() > 2 {
        return Err("amount may have at most 13 digits before the point and 2 after it");
    }
    Ok(format!("{units:0>1}.{cents:0<2}"))
}

async fn show(State(service): State<Service>, Path(id): Path<u64>) -> Reply<Value> {
    let query = sqlx::query_as(
        "SELECT order_no, user_id, CAST(amount AS CHAR), remark, order_status, point_status, message_id
        FROM orders WHERE id = ?",
    );
    let row: Option<OrderRow> = query.bind(id).fetch_optional(&service.pool).await?;
    let (order_no, user_id, amount, remark, order_status, stored, message_id) =
        row.ok_or_else(|| Problem::not_found("order"))?;
    // The column follows the journey by a moment.
    let granted = stored == "GRANTED" || service.messages.is_consumed(message_id).await?;
    Ok(Json(json!({
        "id": id,
        "orderNo": order_no,
        "userId": user_id,
        "amount": amount,
        "remark": remark,
        "orderStatus": order_status,
        "pointStatus": if granted { "GRANTED" } else { "WAIT_GRANT" },
        "messageId": message_id,
    })))
}
