//! Emptying a dead-letter queue of the broker into the database.
//!
//! A message that this database forwarded with receipts becomes a dead letter where it is, so that
//! there is one thing to resend. Any other is copied, and its sender is told if it asked for a receipt.

use std::sync::Arc;

use async_trait::async_trait;
use lapin::message::Delivery;
use sha2::{Digest, Sha256};

use super::dead_letters::{self, Death};
use crate::Error;
use crate::rabbitmq::connection::repair::hex;
use crate::rabbitmq::inbound::listen::{Listener, Sink};
use crate::rabbitmq::outbound::wire::check_short;
use crate::rabbitmq::receipts::receipt::Request;
use crate::rabbitmq::receipts::{report, track};
use crate::rabbitmq::shared::Shared;
use crate::store::JourneyId;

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

impl Collector {
    /// Makes the journeys of this database's own messages dead, and says whose each delivery is.
    async fn end_journeys(
        &self,
        deliveries: &[Delivery],
        deaths: &[Death],
    ) -> Result<Vec<Whose>, Error> {
        let as_receipt =
            |(delivery, death): (_, &Death)| Request::of(delivery)?.as_death(&death.reason);
        let receipts: Vec<_> = deliveries.iter().zip(deaths).map(as_receipt).collect();
        let journeys = receipts.iter().flatten().map(|receipt| receipt.journey).collect();
        let digests = self.shared.store.payload_digests(journeys).await?;
        let (mut owners, mut ours) = (Vec::new(), Vec::new());
        for (delivery, receipt) in deliveries.iter().zip(receipts) {
            owners.push(match receipt.and_then(|it| Some((digests.get(&it.journey)?, it))) {
                Some((digest, receipt)) if *digest == hex(&Sha256::digest(&delivery.data)) => {
                    let journey = receipt.journey;
                    ours.push(receipt);
                    Whose::Ours(journey)
                }
                Some(_) => Whose::Derived,
                None => Whose::Foreign,
            });
        }
        let known = track::apply(&self.shared, &ours).await?;
        let unless_purged = |whose| match whose {
            Whose::Ours(journey) if !known.contains(&journey) => Whose::Derived,
            whose => whose,
        };
        Ok(owners.into_iter().map(unless_purged).collect())
    }
}

enum Whose {
    Ours(JourneyId),
    /// It has our headers, but a body that we do not hold, as when a consumer copies headers.
    Derived,
    Foreign,
}

#[async_trait]
impl Sink for Collector {
    async fn store(&self, deliveries: &[Delivery]) -> Result<Vec<Option<String>>, Error> {
        let Self { shared, queue } = self;
        let deaths: Vec<Death> = deliveries.iter().map(Death::of).collect();
        let owners = self.end_journeys(deliveries, &deaths).await?;
        let (mut tx, mut reports) = (shared.queue.begin().await?, Vec::new());
        for ((delivery, death), whose) in deliveries.iter().zip(deaths).zip(owners) {
            match (whose, Request::of(delivery)) {
                (Whose::Ours(_), _) => continue,
                (Whose::Foreign, Some(request)) => {
                    reports.push((shared.receipts().topic, report::death(request, &death.reason)));
                }
                _ => {}
            }
            dead_letters::keep(shared, &mut tx, queue, delivery, death).await?;
        }
        shared.store.post(&mut tx, &reports).await?;
        tx.commit().await?;
        Ok(vec![None; deliveries.len()])
    }
}
