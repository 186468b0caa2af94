//! Emptying a dead-letter queue of the broker into the database.

use std::sync::Arc;

use async_trait::async_trait;
use lapin::message::Delivery;

use super::dead_letters;
use crate::Error;
use crate::rabbitmq::inbound::listen::{Listener, Sink};
use crate::rabbitmq::shared::Shared;

/// Small, because these bodies may be the largest that the broker takes.
const PREFETCH: u16 = 20;

pub(crate) async fn start(shared: &Arc<Shared>, queue: String) -> Result<(), Error> {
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
        dead_letters::keep_all(&self.shared, &self.queue, deliveries).await?;
        Ok(vec![None; deliveries.len()])
    }
}
