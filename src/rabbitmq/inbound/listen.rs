//! Consuming a broker queue: a delivery is acknowledged only once the database has it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicRejectOptions};
use lapin::types::ShortString;
use lapin::{Channel, Connection};

use crate::Error;
use crate::failure::describe;
use crate::limits::split;
use crate::rabbitmq::connection::broker::{self, ask};
use crate::rabbitmq::link::Link;
use crate::rabbitmq::outbound::wire::check_short;
use crate::rabbitmq::outbound::{dead_letters, resend};
use crate::rabbitmq::shared::Shared;

pub(crate) const PREFETCH: u16 = 1000;
const BATCH_BYTES: usize = 8 << 20;
/// How long a batch that is being stored gets at shutdown. Without its ack it is delivered again.
const GRACE: Duration = Duration::from_secs(2);

/// Where deliveries go.
#[async_trait]
pub(crate) trait Sink: Send + Sync + 'static {
    /// Commits a batch, and returns for each delivery why it can never be stored, if it cannot.
    async fn store(&self, deliveries: &[Delivery]) -> Result<Vec<Option<String>>, Error>;
}

pub(crate) struct Listener<S> {
    pub(crate) shared: Arc<Shared>,
    pub(crate) queue: String,
    pub(crate) prefetch: u16,
    /// The queue has a dead-letter exchange. Without one, the broker drops what is rejected.
    pub(crate) rejects: bool,
    pub(crate) sink: S,
}

impl<S: Sink> Listener<S> {
    pub(crate) async fn start(self) -> Result<Arc<Link>, Error> {
        self.shared.check_running()?;
        check_short("queue name", &self.queue, 1)?;
        if !self.rejects {
            resend::start(&self.shared).await?;
        }
        let link = self.shared.link(format!("consumer of {}", self.queue));
        self.shared.tasks.clone().spawn(self.run(link.clone()));
        Ok(link)
    }

    async fn run(self, link: Arc<Link>) {
        let Shared { broker, stop, origin, .. } = &*self.shared;
        let name = format!("{origin} {}", link.name);
        while let Some(connected) = stop.run_until_cancelled(broker.connect(&name)).await {
            let problem = match connected {
                Err(problem) => problem,
                Ok(connection) => {
                    let grace = async {
                        stop.cancelled().await;
                        tokio::time::sleep(GRACE).await;
                    };
                    let ended = tokio::select! {
                        ended = self.consume(&connection, &link) => ended,
                        () = grace => Ok(()),
                    };
                    broker::close(&connection).await;
                    let Err(problem) = ended else { return };
                    problem
                }
            };
            stop.run_until_cancelled(link.back_off(problem)).await;
        }
    }

    /// Returns `Ok` when the bridge stops.
    async fn consume(&self, connection: &Connection, link: &Link) -> Result<(), String> {
        let subscribe = async {
            let channel = connection.create_channel().await?;
            channel.basic_qos(self.prefetch, Default::default()).await?;
            let (queue, (tag, options, arguments)) =
                (ShortString::truncated(&self.queue), Default::default());
            let consumer = channel.basic_consume(queue, tag, options, arguments).await?;
            Ok((channel, consumer))
        };
        let (channel, consumer) = ask("cannot subscribe", subscribe).await?;
        link.up();
        // Half, so that one batch arrives while another is stored.
        let mut batches = consumer.ready_chunks(usize::from(self.prefetch).div_ceil(2));
        while let Some(batch) = self.shared.stop.run_until_cancelled(batches.next()).await {
            let batch = batch.ok_or("the broker ended the subscription")?;
            let batch: lapin::Result<Vec<Delivery>> = batch.into_iter().collect();
            let batch = batch.map_err(|error| format!("the subscription was lost: {error}"))?;
            for part in split(&batch, |delivery| delivery.data.len(), BATCH_BYTES, |count| count) {
                self.settle(&channel, link, &batch[part]).await?;
            }
        }
        Ok(())
    }

    async fn settle(
        &self,
        channel: &Channel,
        link: &Link,
        batch: &[Delivery],
    ) -> Result<(), String> {
        let refusals = hold(link, || self.sink.store(batch)).await;
        let mut last_stored = None;
        for (delivery, refusal) in batch.iter().zip(refusals) {
            if let Some(reason) = refusal {
                tracing::warn!(queue = ?self.queue, ?reason, "a delivery cannot be stored, and becomes a dead letter");
                if self.rejects {
                    let reject = channel
                        .basic_reject(delivery.delivery_tag, BasicRejectOptions { requeue: false });
                    ask("cannot reject a delivery", reject).await?;
                    continue;
                }
                hold(link, || {
                    dead_letters::keep_refused(&self.shared, &self.queue, delivery, &reason)
                })
                .await;
            }
            last_stored = Some(delivery.delivery_tag);
        }
        let Some(tag) = last_stored else { return Ok(()) };
        ask("cannot acknowledge", channel.basic_ack(tag, BasicAckOptions { multiple: true })).await
    }
}

/// Tries until the database takes it. A requeue would count towards the broker's delivery limit.
async fn hold<T, Fut>(link: &Link, store: impl Fn() -> Fut) -> T
where
    Fut: Future<Output = Result<T, Error>>,
{
    loop {
        match store().await {
            Ok(value) => {
                link.up();
                return value;
            }
            Err(error) => {
                link.back_off(format!("cannot store deliveries: {}", describe(&error))).await
            }
        }
    }
}
