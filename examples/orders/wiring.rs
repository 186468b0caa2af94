//! What the two services agree on, and each one's end of the bridge.

use std::time::Duration;

use reliable_mq::rabbitmq::{
    Announcement, Bridge, BrokerQueue, Exchange, Forwarder, Receipts, Topology,
};
use reliable_mq::{Error, Queue, Topic};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(super) const ORDER_CREATED: Topic<OrderCreated> = Topic::new("order.created");
pub(super) const POINTS_REPORTED: Topic<Announcement> = Topic::new("order.points.reported");
pub(super) const POINTS_GROUP: &str = "order-point-consumer";

pub(super) const EXCHANGE: &str = "reliable.order.exchange";
pub(super) const ROUTING_KEY: &str = "reliable.order.point.routing";
const QUEUE: &str = "reliable.order.point.queue";
const DEAD_LETTER_QUEUE: &str = "reliable.order.dlx.queue";
const RECEIPT_QUEUE: &str = "reliable.order.receipt.queue";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct OrderCreated {
    pub(super) order_id: u64,
    pub(super) order_no: String,
    pub(super) user_id: u64,
    /// A decimal as text, which no JSON parser rounds.
    pub(super) amount: String,
}

/// What is published, for consumers that read a message's id and key from its body.
pub(super) fn body(order: &OrderCreated, id: u64, key: Option<&str>) -> Value {
    let mut body = json!(order);
    (body["messageId"], body["messageKey"]) = (json!(id), json!(key));
    body
}

/// Both services declare all of it, so either can start first.
fn topology() -> Topology {
    let orders = BrokerQueue::quorum(QUEUE).bind(EXCHANGE, ROUTING_KEY).dead_letter(
        "reliable.order.dlx.exchange",
        DEAD_LETTER_QUEUE,
        "reliable.order.dlx.routing",
    );
    Topology::new()
        .exchange(Exchange::direct(EXCHANGE))
        .queue(orders)
        .queue(BrokerQueue::quorum(RECEIPT_QUEUE))
}

pub(super) async fn send_orders(queue: &Queue, broker: &str) -> Result<Forwarder, Error> {
    let bridge = Bridge::to(queue, broker).topology(topology()).await?;
    bridge.collect_dead_letters(DEAD_LETTER_QUEUE).await?;
    let receipts =
        Receipts::on(RECEIPT_QUEUE).timeout(Duration::from_secs(600)).announce_on(&POINTS_REPORTED);
    bridge
        .forward(&ORDER_CREATED, EXCHANGE)
        .routing_key(ROUTING_KEY)
        .body_with(|order, message| body(order, message.id, message.dedup_key.as_deref()))
        .receipts(receipts)
        .await
}

pub(super) async fn receive_orders(queue: &Queue, broker: &str) -> Result<(), Error> {
    let bridge = Bridge::to(queue, broker).topology(topology()).await?;
    bridge.feed(QUEUE, &ORDER_CREATED).receipts_from(POINTS_GROUP).await
}
