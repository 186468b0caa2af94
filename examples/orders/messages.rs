//! Looking at an order's message, and resending or closing it.

use std::time::SystemTime;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use reliable_mq::Error;
use reliable_mq::admin::{Admin, By, MessageInfo, Status};
use reliable_mq::rabbitmq::{Forwarder, Journey, JourneyStatus};
use serde::Serialize;
use sqlx::MySqlPool;

use super::http::{Guard, Problem, Reply};
use super::wiring::{EXCHANGE, ORDER_CREATED, ROUTING_KEY, body};

const CONSUME_SUCCESS: &str = "CONSUME_SUCCESS";

#[derive(Clone)]
pub(super) struct Messages {
    pub(super) admin: Admin,
    pub(super) pool: MySqlPool,
    /// `None` with no broker.
    pub(super) forwarder: Option<Forwarder>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct View {
    id: u64,
    message_key: Option<String>,
    biz_type: Option<String>,
    biz_id: Option<String>,
    exchange_name: Option<&'static str>,
    routing_key: Option<&'static str>,
    message_body: String,
    message_status: &'static str,
    retry_count: u32,
    max_retry_count: u32,
    resend_count: u32,
    #[serde(with = "humantime_serde")]
    next_retry_time: Option<SystemTime>,
    fail_reason: Option<String>,
    #[serde(with = "humantime_serde")]
    confirm_time: Option<SystemTime>,
    #[serde(with = "humantime_serde")]
    consume_time: Option<SystemTime>,
    #[serde(with = "humantime_serde")]
    create_time: Option<SystemTime>,
    #[serde(with = "humantime_serde")]
    update_time: Option<SystemTime>,
}

impl View {
    fn of(message: &MessageInfo) -> Self {
        let published = |order| body(&order, message.id, message.dedup_key.as_deref()).to_string();
        let stored = |_| String::from_utf8_lossy(&message.payload).into_owned();
        Self {
            id: message.id,
            message_key: message.dedup_key.clone(),
            biz_type: message.headers.get("biz-type").cloned(),
            biz_id: message.headers.get("biz-id").cloned(),
            message_body: serde_json::from_slice(&message.payload).map_or_else(stored, published),
            create_time: Some(message.created_at),
            update_time: message.groups.iter().map(|state| state.updated_at).max(),
            ..Self::default()
        }
    }

    fn forwarded(journey: Journey) -> Self {
        let view = Self::of(&journey.message);
        Self {
            exchange_name: Some(EXCHANGE),
            routing_key: Some(ROUTING_KEY),
            message_status: match journey.status {
                JourneyStatus::SendFailed => "SEND_FAILED",
                JourneyStatus::Sent => "SEND_SUCCESS",
                JourneyStatus::Consumed => CONSUME_SUCCESS,
                JourneyStatus::Dead => "DEAD",
                JourneyStatus::Closed => "CLOSED",
                _ => "WAIT_SEND",
            },
            retry_count: journey.retry_count,
            max_retry_count: 5,
            next_retry_time: journey.next_attempt_at,
            fail_reason: journey.reason,
            confirm_time: journey.confirmed_at,
            consume_time: journey.consumed_at,
            resend_count: journey.resends,
            update_time: view.update_time.max(journey.consumed_at),
            ..view
        }
    }

    /// With no broker, the retries are the points service's own.
    fn direct(message: MessageInfo, resend_count: u32) -> Option<Self> {
        let state = message.groups.first().filter(|_| message.topic == ORDER_CREATED.name())?;
        let done = state.status == Status::Done;
        Some(Self {
            message_status: match state.status {
                Status::Done => CONSUME_SUCCESS,
                Status::Dead => "DEAD",
                Status::Closed => "CLOSED",
                Status::Pending if state.retry_count == 0 => "WAIT_SEND",
                _ => "SEND_SUCCESS",
            },
            retry_count: state.retry_count,
            max_retry_count: 2,
            resend_count,
            next_retry_time: (state.status == Status::Pending).then_some(state.execute_at),
            fail_reason: state.failures.first().filter(|_| !done).map(|last| last.error.clone()),
            consume_time: done.then_some(state.updated_at),
            ..Self::of(&message)
        })
    }
}

impl Messages {
    pub(super) fn routes(self, guard: &Guard) -> Router {
        let changes = Router::new()
            .route("/reliable-messages/{id}/resend", post(resend))
            .route("/reliable-messages/{id}/close", post(close));
        guard
            .restrict(changes)
            .route("/messages/{id}", get(show))
            .route("/reliable-messages/{id}", get(show))
            .route("/messages/key/{key}", get(show_key))
            .with_state(self)
    }

    pub(super) async fn is_consumed(&self, id: u64) -> Result<bool, Error> {
        Ok(self.view(id).await?.is_some_and(|view| view.message_status == CONSUME_SUCCESS))
    }

    async fn view(&self, id: u64) -> Result<Option<View>, Error> {
        Ok(match &self.forwarder {
            Some(forwarder) => forwarder.journey(id).await?.map(View::forwarded),
            None => {
                let resends = self.audited_resends(id).await?;
                self.admin.message(id).await?.and_then(|message| View::direct(message, resends))
            }
        })
    }

    /// With no broker there is no journey to count them. The audit log has each resend by id.
    async fn audited_resends(&self, id: u64) -> Result<u32, Error> {
        let count = sqlx::query_scalar(
            "SELECT COUNT(*) FROM mq_audit WHERE action = 'resend' AND CONCAT(' ', target, ' ') LIKE ?",
        );
        let count: i64 = count.bind(format!("% id={id} %")).fetch_one(&self.pool).await?;
        Ok(count.try_into().unwrap_or(u32::MAX))
    }

    async fn reply(&self, id: u64) -> Reply<View> {
        self.view(id).await?.map(Json).ok_or_else(|| Problem::not_found("message"))
    }
}

async fn show(State(messages): State<Messages>, Path(id): Path<u64>) -> Reply<View> {
    messages.reply(id).await
}

async fn show_key(State(messages): State<Messages>, Path(key): Path<String>) -> Reply<View> {
    let found = messages.admin.find_by_key(&key).await?;
    let message = found.iter().find(|message| message.topic == ORDER_CREATED.name());
    messages.reply(message.ok_or_else(|| Problem::not_found("message"))?.id).await
}

async fn resend(State(messages): State<Messages>, Path(id): Path<u64>) -> Reply<View> {
    let by = By::new("orders API", "a request to resend it");
    match &messages.forwarder {
        Some(forwarder) => forwarder.resend(id, &by).await?,
        None => messages.admin.resend(id, &by).await.map(drop)?,
    }
    messages.reply(id).await
}

async fn close(State(messages): State<Messages>, Path(id): Path<u64>) -> Reply<View> {
    let by = By::new("orders API", "a request to close it");
    match &messages.forwarder {
        Some(forwarder) => forwarder.close(id, &by).await?,
        None => messages.admin.close(id, &by).await.map(drop)?,
    }
    messages.reply(id).await
}
