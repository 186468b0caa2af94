//! The consumer's side of receipts: reviving what was resent, and reporting what has ended.
//!
//! A receipt is a message of the bridge's own topic, so it outlasts any outage of the broker.

use std::sync::Arc;
use std::time::Duration;

use humantime_serde::re::humantime::format_rfc3339_micros;
use serde::{Deserialize, Serialize};

use super::receipt::{Outcome, Receipt, Request};
use crate::admin::{By, Filter, Status};
use crate::rabbitmq::link::Link;
use crate::rabbitmq::outbound::wire::{self, JSON, Publication, short};
use crate::rabbitmq::shared::{BATCH, Shared};
use crate::store::OwedReceipt;
use crate::{Error, Failure, Message, Raw};

const INTERVAL: Duration = Duration::from_millis(200);
const GONE: &str = "the consumer has purged its record, so the outcome is unknown";

#[derive(Serialize, Deserialize)]
struct Addressed {
    to: String,
    receipt: Receipt,
}

pub(crate) async fn start(shared: &Arc<Shared>) -> Result<(), Error> {
    let start = || async {
        let (topic_group, bridge) = (shared.receipts(), shared.clone());
        let handler = move |messages: Vec<Message<Raw>>| async move {
            bridge.publisher().send(messages.iter().map(prepare).collect()).await
        };
        shared.subscribe(&topic_group)?.handle_batch_each(BATCH, Duration::ZERO, handler).await?;
        shared.adopt(topic_group).await?;
        shared.publisher();
        shared.spawn(run(shared.clone(), shared.link("reporter".into())));
        Ok(())
    };
    shared.reporting.get_or_try_init(start).await.copied()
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

async fn run(shared: Arc<Shared>, link: Arc<Link>) {
    let mut cursor = 0;
    loop {
        let queued = run_once(&shared, &mut cursor).await;
        link.pace(queued.map(|queued| queued >= BATCH / 2), INTERVAL).await;
    }
}

/// Looks at the oldest owed receipts, and at one page of all, so that the cost does not grow with a backlog
/// and no stuck message hides another. Returns how many were queued.
async fn run_once(shared: &Shared, cursor: &mut u64) -> Result<usize, Error> {
    let from_start = *cursor == 0;
    let page;
    (page, *cursor) = shared.store.owed_from(*cursor).await?;
    let mut queued = settle(shared, page).await?;
    if !from_start || *cursor != 0 {
        queued += settle(shared, shared.store.oldest_owed().await?).await?;
    }
    Ok(queued)
}

async fn settle(shared: &Shared, mut page: Vec<OwedReceipt>) -> Result<usize, Error> {
    for owed in page.iter().filter(|owed| owed.resent) {
        revive(shared, owed).await?;
    }
    page.retain(OwedReceipt::is_ripe);
    if page.is_empty() {
        return Ok(0);
    }
    Ok(shared.store.queue_receipts(&page, write).await?)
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

fn write(owed: &OwedReceipt) -> Vec<u8> {
    let done = owed.status == Some(Status::Done);
    let receipt = Receipt {
        receipt_id: owed.receipt_id.clone(),
        resend: owed.resend,
        outcome: if done { Outcome::Done } else { Outcome::Dead },
        reason: (!done).then(|| owed.status.map_or(GONE, |_| &owed.reason).to_owned()),
        at: owed.status.map(|_| format_rfc3339_micros(owed.at).to_string()),
    };
    address(owed.reply_to.clone(), receipt)
}

/// The message that reports a delivery which cannot be stored.
pub(crate) fn refusal(request: Request, reason: &str) -> Vec<u8> {
    let Request { receipt_id, reply_to, resend } = request;
    let reason = Some(format!("the consumer cannot store it: {reason}"));
    address(reply_to, Receipt { receipt_id, resend, outcome: Outcome::Dead, reason, at: None })
}

fn address(to: String, receipt: Receipt) -> Vec<u8> {
    serde_json::to_vec(&Addressed { to, receipt }).unwrap_or_default()
}
