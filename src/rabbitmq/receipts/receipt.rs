//! The wire format of a receipt, and of the request for one.

use std::time::SystemTime;

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde::{Deserialize, Serialize};

use crate::rabbitmq::inbound::delivery::header;
use crate::rabbitmq::outbound::wire::{Publication, set};
use crate::store::{Forwarded, IncomingReceipt, ReceiptRequest};
use crate::time::Micros;
use crate::{Failure, Sent};

const RECEIPT_TO: &str = "mq-receipt-to";
const RECEIPT_ID: &str = "mq-receipt-id";
const RESEND: &str = "mq-resend";
const PROBE: &str = "mq-probe";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub(crate) receipt_id: String,
    pub(crate) resend: u32,
    pub(crate) outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<String>,
    /// Text, so that a time in another notation does not cost the receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) at: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Done,
    Dead,
}

/// Asks for a receipt. The token keeps a receipt from fitting another database, or a reused id.
pub(crate) fn request(headers: &mut FieldTable, queue: &str, record: &Forwarded) {
    set(headers, RECEIPT_TO, queue);
    set(headers, RECEIPT_ID, &format!("{}-{:016x}", record.id, record.token));
    headers.insert(RESEND.into(), AMQPValue::LongLongInt(record.resend.into()));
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
    let parts = receipt.receipt_id.split_once('-');
    let parts =
        parts.and_then(|(id, token)| id.parse().ok().zip(u64::from_str_radix(token, 16).ok()));
    let (id, token) = parts.ok_or("its receipt_id is not one that a bridge gave out")?;
    let reason = receipt.reason.as_deref().unwrap_or("no reason was given");
    let at = receipt.at.and_then(|at| chrono::DateTime::parse_from_rfc3339(&at).ok());
    Ok(IncomingReceipt {
        id,
        token,
        resend: receipt.resend,
        death: (receipt.outcome == Outcome::Dead).then(|| Failure::from(reason).reason),
        at: at.and_then(|at| Micros::from_system(SystemTime::from(at))),
    })
}
