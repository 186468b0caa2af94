//! What a delivery looks like as a message.

use std::borrow::Cow;

use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::limits::KEY_BYTES;
use crate::rabbitmq::connection::repair;
use crate::rabbitmq::outbound::wire::{
    CONTENT_ENCODING, CONTENT_TYPE, ORDERING_KEY, ORIGIN, SENT_AT,
};
use crate::{Headers, Outgoing, Raw};

pub(crate) const EXCHANGE: &str = "amqp-exchange";
pub(crate) const ROUTING_KEY: &str = "amqp-routing-key";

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
        V::DecimalValue(decimal) => {
            json!(f64::from(decimal.value) / 10f64.powi(decimal.scale.into()))
        }
        V::FieldArray(values) => values.as_slice().iter().map(to_json).collect(),
        V::FieldTable(table) => {
            table.inner().iter().map(|(name, value)| (name.as_str(), to_json(value))).collect()
        }
        V::Void => Value::Null,
    }
}

fn given(property: &Option<ShortString>) -> Option<&str> {
    property.as_ref().map(ShortString::as_str).filter(|text| !text.is_empty())
}

/// Who sent it. A sender that gives no name is known by the route that it published to.
pub(crate) fn origin(delivery: &Delivery, exchange: &str, routing_key: &str) -> String {
    let named = header(delivery, ORIGIN).map(Cow::into_owned);
    let named = named.or_else(|| given(delivery.properties.app_id()).map(str::to_owned));
    named.unwrap_or_else(|| format!("{exchange}/{routing_key}"))
}

/// Different parts never give the same key.
fn dedup_key<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let parts: Vec<_> =
        parts.into_iter().map(|part| part.replace('%', "%25").replace('|', "%7C")).collect();
    let key = parts.join("|");
    if key.len() <= KEY_BYTES {
        return key;
    }
    repair::hex(&Sha256::digest(key))
}

/// The properties that a handler may want, under the names of their headers.
pub(crate) fn envelope(delivery: &Delivery) -> Headers {
    let properties = &delivery.properties;
    let entries = [
        (EXCHANGE, Some(delivery.exchange.as_str())),
        (ROUTING_KEY, Some(delivery.routing_key.as_str())),
        (CONTENT_TYPE, given(properties.content_type())),
        (CONTENT_ENCODING, given(properties.content_encoding())),
        ("amqp-message-id", given(properties.message_id())),
        ("amqp-correlation-id", given(properties.correlation_id())),
        ("amqp-reply-to", given(properties.reply_to())),
        ("amqp-type", given(properties.kind())),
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
    let own = all.filter(|(name, _)| !is_history(name.as_str()));
    own.map(|(name, value)| (name.to_string(), text(value).into_owned()))
}

pub(crate) fn outgoing(
    body: &[u8],
    headers: impl IntoIterator<Item = (String, String)>,
) -> Outgoing<Raw> {
    let add = |message: Outgoing<Raw>, (name, value)| message.header(name, value);
    headers.into_iter().fold(Outgoing::new(&Raw::from(body)), add)
}

pub(crate) fn message(delivery: &Delivery) -> Outgoing<Raw> {
    let origin = origin(delivery, delivery.exchange.as_str(), delivery.routing_key.as_str());
    let mut message = outgoing(&delivery.data, headers(delivery).chain(envelope(delivery)));
    if let Some(id) = given(delivery.properties.message_id()) {
        let sent_at = header(delivery, SENT_AT);
        message =
            message.dedup_key(dedup_key([&*origin, id].into_iter().chain(sent_at.as_deref())));
    }
    if let Some(key) = header(delivery, ORDERING_KEY) {
        message = message.ordering_key(key);
    }
    message.header(ORIGIN, origin)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn different_senders_and_ids_never_share_a_key() {
        let (mut rng, mut seen) = (fastrand::Rng::with_seed(7), HashMap::new());
        let long = "x".repeat(250);
        for _ in 0..20_000 {
            let pieces = ["|", "%", "7C", "25", "a", &long];
            let count = rng.usize(2..=3);
            let part = |_| (0..rng.usize(0..3)).map(|_| pieces[rng.usize(..6)]).collect::<String>();
            let parts: Vec<String> = (0..count).map(part).collect();
            let key = dedup_key(parts.iter().map(String::as_str));
            assert!((1..=KEY_BYTES).contains(&key.len()));
            assert_eq!(*seen.entry(key).or_insert(parts.clone()), parts);
        }
    }
}
