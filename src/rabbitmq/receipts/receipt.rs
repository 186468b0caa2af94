//! The wire format of a receipt, and of the request for one.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::rabbitmq::connection::repair::hex;
use crate::rabbitmq::inbound::delivery::{field, header, text};
use crate::rabbitmq::outbound::wire::{Publication, set};
use crate::store::bridge::{Forwarded, IncomingReceipt, JourneyId, ReceiptRequest};
use crate::time::Micros;
use crate::{Failure, Sent};

const RECEIPT_TO: &str = "mq-receipt-to";
pub(crate) const RECEIPT_ID: &str = "mq-receipt-id";
const RESEND: &str = "mq-resend";
const BODY_DIGEST: &str = "mq-body-digest";
const PROBE: &str = "mq-probe";
/// As seconds this lies in the year 5138, so a number this large is milliseconds.
const LEAST_MILLISECONDS: f64 = 1e11;
const CONSUMER_BYTES: usize = 400;

/// Its optional fields take any JSON, so that a strange value does not cost the receipt.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub(crate) receipt_id: String,
    pub(crate) resend: u32,
    pub(crate) outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) consumer: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) at: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Done,
    Dead,
}

/// Asks for a receipt. The token keeps a receipt from fitting another database, or a reused id.
pub(crate) fn request(headers: &mut FieldTable, queue: &str, record: &Forwarded, body: &[u8]) {
    set(headers, BODY_DIGEST, &digest(body));
    set(headers, RECEIPT_TO, queue);
    set(headers, RECEIPT_ID, &format!("{}-{:016x}", record.id, record.token));
    headers.insert(RESEND.into(), AMQPValue::LongLongInt(record.resend.into()));
}

fn digest(body: &[u8]) -> String {
    hex(&Sha256::digest(body)[..8])
}

/// Whether its body is the one that a receipt was asked for. A consumer may copy the headers to a
/// message of its own. `None` if the sender gave no digest.
pub(crate) fn is_original(delivery: &Delivery) -> Option<bool> {
    header(delivery, BODY_DIGEST).map(|given| given == digest(&delivery.data))
}

/// The resend of a broker's dead letter is a manual resend too. Its receipt must outrank the death
/// that the sender was told of.
pub(crate) fn raise_resend(properties: BasicProperties) -> BasicProperties {
    let mut headers = properties.headers().clone().unwrap_or_default();
    let resend = field(&headers, RESEND).and_then(|value| text(value).parse::<u32>().ok());
    let Some(resend) = resend else { return properties };
    headers.insert(RESEND.into(), AMQPValue::LongLongInt(resend.saturating_add(1).into()));
    properties.with_headers(headers)
}

/// A delivery's request for a receipt.
pub(crate) struct Request {
    pub(crate) receipt_id: String,
    pub(crate) reply_to: String,
    pub(crate) resend: u32,
}

impl Request {
    /// `None` unless the delivery makes one that can be met.
    pub(crate) fn of(delivery: &Delivery) -> Option<Self> {
        let name = |name| header(delivery, name).filter(|text| (1..=255).contains(&text.len()));
        Some(Self {
            receipt_id: name(RECEIPT_ID)?.into_owned(),
            reply_to: name(RECEIPT_TO)?.into_owned(),
            resend: header(delivery, RESEND).and_then(|text| text.parse().ok()).unwrap_or(0),
        })
    }

    /// What a receipt of its death would say. `None` if no bridge gave out its id.
    pub(crate) fn as_death(&self, reason: &str) -> Option<IncomingReceipt> {
        let (journey, death) = (journey_id(&self.receipt_id)?, Some(Failure::from(reason).reason));
        Some(IncomingReceipt { journey, resend: self.resend, consumer: None, death, at: None })
    }

    pub(crate) fn for_message(self, sent: &Sent) -> ReceiptRequest {
        let Self { receipt_id, reply_to, resend } = self;
        ReceiptRequest { id: sent.id, duplicate: sent.duplicate, receipt_id, reply_to, resend }
    }
}

/// Takes the way of a receipt, and says nothing.
pub(crate) fn probe(queue: &str) -> Publication {
    Publication {
        exchange: "".into(),
        routing_key: ShortString::truncated(queue),
        properties: BasicProperties::default().with_type(PROBE.into()),
        // The broker blocks a connection after a header, so with no body it would still confirm.
        body: PROBE.into(),
    }
}

pub(crate) fn is_probe(delivery: &Delivery) -> bool {
    delivery.properties.kind().as_ref().is_some_and(|kind| kind.as_str() == PROBE)
}

/// The receipt in a body, or why there is none.
pub(crate) fn read(body: &[u8]) -> Result<IncomingReceipt, String> {
    let receipt: Receipt = serde_json::from_slice(body)
        .map_err(|error| Failure::from(format!("it is not a receipt: {error}")).reason)?;
    let journey = journey_id(&receipt.receipt_id)
        .ok_or("its receipt_id is not one that a bridge gave out")?;
    let reason = receipt.reason.map_or("no reason was given".into(), plain);
    let clip = |name: String| name[..name.floor_char_boundary(CONSUMER_BYTES)].to_owned();
    Ok(IncomingReceipt {
        journey,
        resend: receipt.resend,
        consumer: receipt.consumer.map(plain).filter(|name| !name.is_empty()).map(clip),
        death: (receipt.outcome == Outcome::Dead).then(|| Failure::from(reason).reason),
        at: receipt.at.as_ref().and_then(time).and_then(Micros::from_system),
    })
}

fn journey_id(receipt_id: &str) -> Option<JourneyId> {
    let (id, token) = receipt_id.split_once('-')?;
    Some(JourneyId { id: id.parse().ok()?, token: u64::from_str_radix(token, 16).ok()? })
}

fn plain(value: Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// RFC 3339, or a Unix time.
fn time(value: &Value) -> Option<SystemTime> {
    let Some(number) = value.as_f64() else {
        return chrono::DateTime::parse_from_rfc3339(value.as_str()?).ok().map(SystemTime::from);
    };
    let since = Duration::try_from_secs_f64(number).ok()?;
    UNIX_EPOCH.checked_add(if number < LEAST_MILLISECONDS { since } else { since / 1000 })
}
