//! The wire format of a receipt, and of the request for one.

use std::time::SystemTime;

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde::{Deserialize, Serialize};

use super::inbound::header;
use super::outbound::{Publication, set};
use crate::store::{Arrival, Debt, Trip};
use crate::time::Micros;
use crate::{Failure, Sent};

const RECEIPT_TO: &str = "mq-receipt-to";
const RECEIPT_ID: &str = "mq-receipt-id";
const RESEND: &str = "mq-resend";
const PROBE: &str = "mq-probe";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Receipt {
    pub(super) receipt_id: String,
    pub(super) resend: u32,
    pub(super) outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
    /// Text, so that a time in another notation does not cost the receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) at: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    Done,
    Dead,
}

/// Asks for a receipt. The token keeps a receipt from fitting another database, or a reused id.
pub(super) fn request(headers: &mut FieldTable, queue: &str, trip: &Trip) {
    set(headers, RECEIPT_TO, queue);
    set(headers, RECEIPT_ID, &format!("{}-{:016x}", trip.id, trip.token));
    headers.insert(RESEND.into(), AMQPValue::LongLongInt(trip.resend.into()));
}

/// A delivery's request for a receipt.
pub(super) struct Request {
    pub(super) receipt_id: String,
    pub(super) reply_to: String,
    pub(super) resend: u32,
}

impl Request {
    /// `None` unless the delivery makes one that can be met.
    pub(super) fn of(delivery: &Delivery) -> Option<Self> {
        let name = |name| header(delivery, name).filter(|text| (1..=255).contains(&text.len()));
        Some(Self {
            receipt_id: name(RECEIPT_ID)?.into_owned(),
            reply_to: name(RECEIPT_TO)?.into_owned(),
            resend: header(delivery, RESEND).and_then(|text| text.parse().ok()).unwrap_or(0),
        })
    }

    pub(super) fn debt(self, sent: &Sent) -> Debt {
        let Self { receipt_id, reply_to, resend } = self;
        Debt { id: sent.id, duplicate: sent.duplicate, receipt_id, reply_to, resend }
    }
}

/// Takes the way of a receipt, and says nothing.
pub(super) fn probe(queue: &str) -> Publication {
    Publication {
        exchange: "".into(),
        routing_key: ShortString::truncated(queue),
        properties: BasicProperties::default().with_type(PROBE.into()),
        // The broker blocks a connection after a header, so with no body it would still confirm.
        body: PROBE.into(),
    }
}

pub(super) fn is_probe(delivery: &Delivery) -> bool {
    delivery.properties.kind().as_ref().is_some_and(|kind| kind.as_str() == PROBE)
}

/// The receipt in a body, or why there is none.
pub(super) fn read(body: &[u8]) -> Result<Arrival, String> {
    let receipt: Receipt = serde_json::from_slice(body)
        .map_err(|error| Failure::from(format!("it is not a receipt: {error}")).reason)?;
    let parts = receipt.receipt_id.split_once('-');
    let parts =
        parts.and_then(|(id, token)| id.parse().ok().zip(u64::from_str_radix(token, 16).ok()));
    let (id, token) = parts.ok_or("its receipt_id is not one that a bridge gave out")?;
    let reason = receipt.reason.as_deref().unwrap_or("no reason was given");
    let at = receipt.at.and_then(|at| chrono::DateTime::parse_from_rfc3339(&at).ok());
    Ok(Arrival {
        id,
        token,
        resend: receipt.resend,
        death: (receipt.outcome == Outcome::Dead).then(|| Failure::from(reason).reason),
        at: at.and_then(|at| Micros::from_system(SystemTime::from(at))),
    })
}
