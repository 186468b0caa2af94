//! Keeping a delivery as one of our dead letters.
//!
//! None is deduplicated: a message that dies again after a resend must show again.

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, MAX_SHORT_STRING_LENGTH};

use super::wire::{self, ORIGIN, encode};
use crate::rabbitmq::inbound::delivery::{self, EXCHANGE, ROUTING_KEY, field, text};
use crate::rabbitmq::shared::Shared;
use crate::{Error, Failure, Topic, Tx};

/// Where it was found.
const QUEUE: &str = "amqp-queue";
/// The queue that a resend goes to. Without it, a resend takes the route of the first publish.
pub(crate) const DIED_IN: &str = "amqp-died-in";
const BODY_BYTES: &str = "amqp-body-bytes";
/// How much of a body that is too large shows as the payload.
const PREVIEW_BYTES: usize = 1024;

/// How a delivery came to be a dead letter.
pub(super) struct Death {
    pub(super) reason: String,
    queue: Option<String>,
    exchange: String,
    routing_key: String,
}

impl Death {
    fn here(delivery: &Delivery, reason: String, queue: Option<String>) -> Self {
        let (exchange, routing_key) =
            (delivery.exchange.to_string(), delivery.routing_key.to_string());
        Self { reason, queue, exchange, routing_key }
    }

    /// An alternate exchange leaves no record, and keeps the first publish's exchange and key.
    pub(super) fn of(delivery: &Delivery) -> Self {
        Self::recorded(delivery).unwrap_or_else(|| {
            let (exchange, key) = (delivery.exchange.as_str(), delivery.routing_key.as_str());
            Self::here(
                delivery,
                format!("exchange {exchange:?} had no route for key {key:?}"),
                None,
            )
        })
    }

    fn recorded(delivery: &Delivery) -> Option<Self> {
        let first = |value: &AMQPValue| value.as_array()?.as_slice().first().cloned();
        let latest = first(field(delivery.properties.headers().as_ref()?, "x-death")?)?;
        let latest = latest.as_field_table()?;
        let named = |name| Some(text(field(latest, name)?).into_owned());
        let queue = named("queue")?;
        Some(Self {
            reason: format!("queue {queue:?} dead-lettered it: {}", named("reason")?),
            queue: Some(queue),
            exchange: named("exchange")?,
            routing_key: text(&first(field(latest, "routing-keys")?)?).into_owned(),
        })
    }
}

/// Keeps a delivery that its own listener cannot store.
pub(crate) async fn keep_refused(
    shared: &Shared,
    queue: &str,
    delivery: &Delivery,
    reason: &str,
) -> Result<(), Error> {
    let death =
        Death::here(delivery, format!("it cannot be stored: {reason}"), Some(queue.to_owned()));
    let mut tx = shared.queue.begin().await?;
    keep(shared, &mut tx, queue, delivery, death).await?;
    tx.commit().await
}

/// Takes any delivery. What does not fit in a message is still whole in its envelope.
pub(super) async fn keep(
    shared: &Shared,
    tx: &mut Tx,
    queue: &str,
    delivery: &Delivery,
    death: Death,
) -> Result<(), Error> {
    let (topic_group, body) = (shared.dead_letters(), &delivery.data[..]);
    let topic = Topic::parse(&topic_group.topic)?;
    // A record of a death can be forged, so its names are of any length.
    let clip = |text: &str| text[..text.floor_char_boundary(MAX_SHORT_STRING_LENGTH)].to_owned();
    let mut envelope = delivery::envelope(delivery);
    envelope.extend([
        (QUEUE.to_owned(), queue.to_owned()),
        (EXCHANGE.to_owned(), clip(&death.exchange)),
        (ROUTING_KEY.to_owned(), clip(&death.routing_key)),
        (BODY_BYTES.to_owned(), body.len().to_string()),
    ]);
    envelope.extend(death.queue.as_deref().map(|queue| (DIED_IN.to_owned(), clip(queue))));
    let properties =
        for_resend(delivery, &delivery::origin(delivery, &death.exchange, &death.routing_key));
    let properties = encode(&properties).unwrap_or_default();
    let reason = Failure::from(death.reason).reason;

    let mut refusal = String::new();
    let preview = &body[..body.len().min(PREVIEW_BYTES)];
    for (payload, with_headers) in
        [(body, true), (body, false), (preview, true), (preview, false), (&[], false)]
    {
        let headers =
            delivery::headers(delivery).filter(|(name, _)| with_headers && name != DIED_IN);
        let message = delivery::outgoing(payload, headers.chain(envelope.clone()));
        // Through the loan, so that the commit offers it to no handler.
        match shared.queue.send_all(tx.as_sqlx(), &topic, [message]).await {
            Err(Error::InvalidInput(reason)) => refusal = reason.reason().to_owned(),
            sent => {
                let id = sent?.pop().ok_or(sqlx::Error::RowNotFound)?.id;
                let overflow = if payload.len() < body.len() { body } else { &[] };
                return Ok(shared
                    .store
                    .keep_dead_letter(tx, &topic_group, id, &reason, &properties, overflow)
                    .await?);
            }
        }
    }
    Err(Error::invalid(refusal))
}

/// Leaves out the expiration, and the user id, which the broker takes only from that user.
fn for_resend(delivery: &Delivery, origin: &str) -> BasicProperties {
    let (old, mut new, mut headers) =
        (&delivery.properties, wire::persistent(), FieldTable::default());
    for (name, value) in old.headers().iter().flat_map(FieldTable::inner) {
        if !delivery::is_history(name.as_str()) {
            headers.insert(name.clone(), value.clone());
        }
    }
    // A resend takes another route, and must still count as a duplicate of the first publish.
    wire::set(&mut headers, ORIGIN, origin);
    let here = || delivery::route(delivery.exchange.as_str(), delivery.routing_key.as_str());
    let first_route = delivery::first_route(delivery).unwrap_or_else(here);
    wire::set(&mut headers, delivery::FIRST_ROUTE, &first_route);
    macro_rules! copy {
        ($($get:ident $with:ident,)*) => {$(
            if let Some(value) = old.$get() {
                new = new.$with(value.to_owned());
            }
        )*};
    }
    copy! {
        content_type with_content_type,
        content_encoding with_content_encoding,
        priority with_priority,
        correlation_id with_correlation_id,
        reply_to with_reply_to,
        message_id with_message_id,
        timestamp with_timestamp,
        kind with_type,
        app_id with_app_id,
    }
    new.with_headers(headers)
}
