//! The consumer's side of receipts: reviving what was resent, and reporting what has ended.
//!
//! A receipt is a message of the bridge's own topic, so it outlasts any outage of the broker.

use std::sync::Arc;
use std::time::Duration;

use humantime_serde::re::humantime::format_rfc3339_micros;
use serde::{Deserialize, Serialize};

use super::receipt::{Outcome, Receipt, Request};
use crate::admin::{By, Filter, Status};
use crate::rabbitmq::outbound::batch::{BatchPublisher, Routes};
use crate::rabbitmq::outbound::wire::{self, JSON, Publication, short};
use crate::rabbitmq::poll::{self, Poll};
use crate::rabbitmq::shared::{BATCH, HANDLER_TIMEOUT, Shared};
use crate::store::bridge::OwedReceipt;
use crate::{Error, Failure, Message, Raw};

const INTERVAL: Duration = Duration::from_millis(200);
const GONE: &str = "the consumer has purged its record, so the outcome is unknown";

#[derive(Serialize, Deserialize)]
struct Addressed {
    to: String,
    receipt: Receipt,
}

/// Publishes the receipts that are queued, unless the bridge does already.
pub(crate) async fn start_sending(shared: &Arc<Shared>) -> Result<(), Error> {
    let start = || async {
        let (topic_group, name) = (shared.receipts(), "sender of receipts".to_owned());
        let batches = Arc::new(BatchPublisher::new(shared, name, Routes::Many, HANDLER_TIMEOUT));
        let publisher = batches.clone();
        let handler = move |messages: Vec<Message<Raw>>| async move {
            publisher.send(messages.iter().map(prepare).collect()).await
        };
        shared.subscribe(&topic_group)?.handle_batch_each(BATCH, Duration::ZERO, handler).await?;
        shared.adopt(topic_group, &batches.link).await
    };
    shared.sending_receipts.get_or_try_init(start).await.copied()
}

/// Also queues a receipt for each message that ends.
pub(crate) async fn start(shared: &Arc<Shared>) -> Result<(), Error> {
    start_sending(shared).await?;
    shared.publisher();
    let start = || async {
        let reporter = Reporter { shared: shared.clone(), cursor: 0 };
        poll::spawn(shared, "bridge reporter", "reporter".into(), INTERVAL, reporter);
    };
    shared.reporting.get_or_init(start).await;
    Ok(())
}

fn prepare(message: &Message<Raw>) -> Result<Publication, Failure> {
    let Addressed { to, receipt } = serde_json::from_slice(&message.payload)?;
    let id = short("receipt id", &receipt.receipt_id)?;
    Ok(Publication {
        exchange: "".into(),
        routing_key: short("queue name", &to)?,
        properties: wire::persistent().with_content_type(JSON.into()).with_correlation_id(id),
        body: serde_json::to_vec(&receipt)?,
    })
}

struct Reporter {
    shared: Arc<Shared>,
    cursor: u64,
}

impl Poll for Reporter {
    /// Looks at the oldest owed receipts, and at one page of all, so that the cost does not grow with
    /// a backlog and no stuck message hides another.
    async fn run_once(&mut self) -> Result<bool, Error> {
        let Self { shared, cursor } = self;
        let from_start = *cursor == 0;
        let page;
        (page, *cursor) = shared.store.owed_from(*cursor).await?;
        let mut queued = settle(shared, page).await?;
        if !from_start || *cursor != 0 {
            queued += settle(shared, shared.store.oldest_owed().await?).await?;
        }
        Ok(queued >= BATCH / 2)
    }
}

async fn settle(shared: &Shared, mut page: Vec<OwedReceipt>) -> Result<usize, Error> {
    for owed in page.iter().filter(|owed| owed.resent) {
        revive(shared, owed).await?;
    }
    page.retain(OwedReceipt::is_ripe);
    if page.is_empty() {
        return Ok(0);
    }
    let origin = shared.store.origin().await?;
    Ok(shared.store.queue_receipts(&page, |owed| write(&origin, owed)).await?)
}

/// A closed message stays closed, because someone here decided that.
async fn revive(shared: &Shared, owed: &OwedReceipt) -> Result<(), Error> {
    if owed.status == Some(Status::Dead) {
        let which = Filter::from(owed.id).group(&owed.group).status(Status::Dead);
        let by = By::new(&shared.name, format!("the sender resent it (resend {})", owed.resend));
        match shared.queue.admin().resend(which, &by).await {
            // It is locked, or has changed. The next round looks again.
            Err(Error::NotFound(_) | Error::Refused(_)) => return Ok(()),
            result => result?,
        };
    }
    Ok(shared.store.mark_revived(owed).await?)
}

fn write(origin: &str, owed: &OwedReceipt) -> Vec<u8> {
    let done = owed.status == Some(Status::Done);
    let receipt = Receipt {
        receipt_id: owed.receipt_id.clone(),
        resend: owed.resend,
        outcome: if done { Outcome::Done } else { Outcome::Dead },
        consumer: Some(format!("{origin}/{}/{}", owed.message_topic, owed.group).into()),
        reason: (!done).then(|| owed.status.map_or(GONE, |_| &owed.reason).into()),
        at: owed.status.map(|_| format_rfc3339_micros(owed.at).to_string().into()),
    };
    address(owed.reply_to.clone(), receipt)
}

/// The message that reports a delivery which died before it reached a group.
pub(crate) fn death(request: Request, reason: &str) -> Vec<u8> {
    let Request { receipt_id, reply_to, resend } = request;
    let (outcome, reason) = (Outcome::Dead, Some(reason.into()));
    address(reply_to, Receipt { receipt_id, resend, outcome, consumer: None, reason, at: None })
}

fn address(to: String, receipt: Receipt) -> Vec<u8> {
    serde_json::to_vec(&Addressed { to, receipt }).unwrap_or_default()
}
