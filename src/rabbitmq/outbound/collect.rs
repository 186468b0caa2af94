//! Emptying a dead-letter queue of the broker into the database.
//!
//! A message that this database forwarded with receipts becomes a dead letter where it is, so that
//! there is one thing to resend. Any other is copied, and its sender is told if it asked for a receipt.

use std::sync::Arc;

use async_trait::async_trait;
use lapin::message::Delivery;

use super::dead_letters::{self, Death};
use crate::Error;
use crate::rabbitmq::inbound::listen::{Listener, Sink};
use crate::rabbitmq::outbound::wire::check_short;
use crate::rabbitmq::receipts::receipt::{Request, is_original};
use crate::rabbitmq::receipts::{report, track};
use crate::rabbitmq::shared::Shared;

/// Small, because these bodies may be the largest that the broker takes.
const PREFETCH: u16 = 20;

pub(crate) async fn start(shared: &Arc<Shared>, queue: String) -> Result<(), Error> {
    shared.check_running()?;
    check_short("queue name", &queue, 1)?;
    report::start_sending(shared).await?;
    let sink = Collector { shared: shared.clone(), queue: queue.clone() };
    let shared = shared.clone();
    Listener { shared, queue, prefetch: PREFETCH, rejects: false, sink }.start().await.map(drop)
}

struct Collector {
    shared: Arc<Shared>,
    queue: String,
}

#[async_trait]
impl Sink for Collector {
    async fn store(&self, deliveries: &[Delivery]) -> Result<Vec<Option<String>>, Error> {
        let Self { shared, queue } = self;
        let deaths: Vec<Death> = deliveries.iter().map(Death::of).collect();
        let as_receipt = |(delivery, death): (_, &Death)| {
            Request::of(delivery)
                .filter(|_| is_original(delivery) == Some(true))?
                .as_death(&death.reason)
        };
        let receipts: Vec<_> = deliveries.iter().zip(&deaths).map(as_receipt).collect();
        let ours =
            track::apply(shared, &receipts.iter().flatten().cloned().collect::<Vec<_>>()).await?;

        let (mut tx, mut reports) = (shared.queue.begin().await?, Vec::new());
        for ((delivery, death), receipt) in deliveries.iter().zip(deaths).zip(receipts) {
            if receipt.is_some_and(|receipt| ours.contains(&receipt.journey)) {
                continue;
            }
            if let Some(request) =
                Request::of(delivery).filter(|_| is_original(delivery) != Some(false))
            {
                reports.push((shared.receipts().topic, report::death(request, &death.reason)));
            }
            dead_letters::keep(shared, &mut tx, queue, delivery, death).await?;
        }
        shared.store.post(&mut tx, &reports).await?;
        tx.commit().await?;
        Ok(vec![None; deliveries.len()])
    }
}
