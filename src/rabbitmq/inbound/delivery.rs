//! What a delivery looks like as a message.

use std::borrow::Cow;

use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Value, json};

use crate::headers::STAND_IN;
use crate::rabbitmq::connection::repair;
use crate::rabbitmq::outbound::wire::{CONTENT_ENCODING, CONTENT_TYPE, ORIGIN};
use crate::{Headers, Outgoing, Raw};

pub(crate) const EXCHANGE: &str = "amqp-exchange";
pub(crate) const ROUTING_KEY: &str = "amqp-routing-key";
pub(super) const MESSAGE_ID: &str = "amqp-message-id";
pub(super) const TYPE: &str = "amqp-type";
pub(super) const TIMESTAMP: &str = "amqp-timestamp";
/// Where a message was published, if the broker or a resend has since put it on another route.
pub(crate) const FIRST_ROUTE: &str = "mq-first-route";

pub(crate) fn field<'a>(table: &'a FieldTable, name: &str) -> Option<&'a AMQPValue> {
    table.inner().get(name)
}

pub(crate) fn header<'a>(delivery: &'a Delivery, name: &str) -> Option<Cow<'a, str>> {
    field(delivery.properties.headers().as_ref()?, name).map(text)
}

/// A string as it is, and any other value as JSON.
pub(crate) fn text(value: &AMQPValue) -> Cow<'_, str> {
    match value {
        AMQPValue::LongString(text) => repair::text(text.as_bytes()),
        AMQPValue::ShortString(text) => text.as_str().into(),
        AMQPValue::ByteArray(bytes) => repair::text(bytes.as_slice()),
        other => to_json(other).to_string().into(),
    }
}

fn to_json(value: &AMQPValue) -> Value {
    use AMQPValue as V;
    match value {
        V::LongString(_) | V::ShortString(_) | V::ByteArray(_) => json!(text(value)),
        V::Boolean(value) => json!(value),
        V::ShortShortInt(number) => json!(number),
        V::ShortShortUInt(number) => json!(number),
        V::ShortInt(number) => json!(number),
        V::ShortUInt(number) => json!(number),
        V::LongInt(number) => json!(number),
        V::LongUInt(number) => json!(number),
        V::LongLongInt(number) => json!(number),
        V::Timestamp(seconds) => json!(seconds),
        V::Float(number) => json!(number),
        V::Double(number) => json!(number),
        // AMQP defines the digits as signed, and lapin reads them as unsigned.
        V::DecimalValue(decimal) => match (decimal.value.cast_signed(), decimal.scale) {
            (digits, 0) => json!(digits),
            (digits, scale) => json!(f64::from(digits) / 10f64.powi(scale.into())),
        },
        V::FieldArray(values) => values.as_slice().iter().map(to_json).collect(),
        V::FieldTable(table) => {
            table.inner().iter().map(|(name, value)| (name.as_str(), to_json(value))).collect()
        }
        V::Void => Value::Null,
    }
}

pub(super) fn given(property: &Option<ShortString>) -> Option<&str> {
    property.as_ref().map(ShortString::as_str).filter(|text| !text.is_empty())
}

/// Who sent it. A sender that gives no name is known by the route that it published to.
pub(crate) fn origin(delivery: &Delivery, exchange: &str, routing_key: &str) -> String {
    let named = header(delivery, ORIGIN).map(Cow::into_owned);
    let named = named.or_else(|| given(delivery.properties.app_id()).map(str::to_owned));
    named.unwrap_or_else(|| route(exchange, routing_key))
}

pub(crate) fn route(exchange: &str, routing_key: &str) -> String {
    format!("{exchange}/{routing_key}")
}

/// The value of [`FIRST_ROUTE`]. The broker lists a message's deaths with the earliest last.
pub(crate) fn first_route(delivery: &Delivery) -> Option<String> {
    header(delivery, FIRST_ROUTE).map(Cow::into_owned).or_else(|| {
        let deaths = field(delivery.properties.headers().as_ref()?, "x-death")?.as_array()?;
        let earliest = deaths.as_slice().last()?.as_field_table()?;
        let key = field(earliest, "routing-keys")?.as_array()?.as_slice().first()?;
        Some(route(&text(field(earliest, "exchange")?), &text(key)))
    })
}

/// The properties that a handler may want, under the names of their headers.
pub(crate) fn envelope(delivery: &Delivery) -> Headers {
    let properties = &delivery.properties;
    let timestamp = properties.timestamp().map(|seconds| seconds.to_string());
    let entries = [
        (EXCHANGE, Some(delivery.exchange.as_str())),
        (ROUTING_KEY, Some(delivery.routing_key.as_str())),
        (CONTENT_TYPE, given(properties.content_type())),
        (CONTENT_ENCODING, given(properties.content_encoding())),
        (MESSAGE_ID, given(properties.message_id())),
        ("amqp-correlation-id", given(properties.correlation_id())),
        ("amqp-reply-to", given(properties.reply_to())),
        (TYPE, given(properties.kind())),
        (TIMESTAMP, timestamp.as_deref()),
    ];
    entries
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
        .collect()
}

/// The broker's own headers, which tell of this message's past and must not travel on.
pub(crate) fn is_history(name: &str) -> bool {
    matches!(name, "x-death" | "x-delivery-count" | "x-acquired-count" | "CC" | "BCC")
        || name.starts_with("x-first-death-")
        || name.starts_with("x-last-death-")
}

/// The sender's headers as text.
pub(crate) fn headers(delivery: &Delivery) -> impl Iterator<Item = (String, String)> {
    let all = delivery.properties.headers().iter().flat_map(FieldTable::inner);
    let own = all.filter(|(name, _)| !is_history(name.as_str()) && name.as_str() != STAND_IN);
    own.map(|(name, value)| (name.to_string(), text(value).into_owned()))
}

pub(crate) fn outgoing(
    body: &[u8],
    headers: impl IntoIterator<Item = (String, String)>,
) -> Outgoing<Raw> {
    let add = |message: Outgoing<Raw>, (name, value)| message.header(name, value);
    headers.into_iter().fold(Outgoing::new(&Raw::from(body)), add)
}

/// The headers of the message that a feed makes of a delivery.
pub(super) fn stored_headers(delivery: &Delivery) -> Headers {
    let origin = origin(delivery, delivery.exchange.as_str(), delivery.routing_key.as_str());
    let first_route = first_route(delivery).map(|route| (FIRST_ROUTE.to_owned(), route));
    let ours = envelope(delivery).into_iter().chain(first_route);
    headers(delivery).chain(ours).chain([(ORIGIN.to_owned(), origin)]).collect()
}
