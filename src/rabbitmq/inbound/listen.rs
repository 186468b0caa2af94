//! Consuming a broker queue: a delivery is acknowledged only once the database has it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicRejectOptions};
use lapin::types::ShortString;
use lapin::{Channel, Connection};

use super::turn::Turn;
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

    /// A sink that needs the queue's order consumes only in its turn.
    fn turn(&self) -> Option<&Turn> {
        None
    }
}

pub(crate) struct Listener<S> {
    pub(crate) shared: Arc<Shared>,
    pub(crate) queue: String,
    pub(crate) prefetch: u16,
    /// A delivery that cannot be stored is rejected once it is kept, where it would be acknowledged.
    pub(crate) rejects: bool,
    pub(crate) sink: S,
}

impl<S: Sink> Listener<S> {
    pub(crate) async fn start(self) -> Result<Arc<Link>, Error> {
        self.shared.check_running()?;
        check_short("queue name", &self.queue, 1)?;
        resend::start(&self.shared).await?;
        let link = self.shared.link(format!("consumer of {}", self.queue));
        self.shared.tasks.clone().spawn(self.run(link.clone()));
        Ok(link)
    }

    async fn run(self, link: Arc<Link>) {
        while !self.shared.stop.is_cancelled() {
            if let Err(problem) = self.connect_and_consume(&link).await {
                self.shared.stop.run_until_cancelled(link.back_off(problem)).await;
            }
        }
    }

    /// Lasts as long as one connection. Returns `Ok` when the bridge stops.
    async fn connect_and_consume(&self, link: &Link) -> Result<(), String> {
        let Shared { broker, stop, origin, .. } = &*self.shared;
        let name = format!("{origin} {}", link.name);
        let Some(connection) = stop.run_until_cancelled(broker.connect(&name)).await.transpose()?
        else {
            return Ok(());
        };
        let channel = match stop.run_until_cancelled(self.prepare(&connection, link)).await {
            Some(Ok(channel)) => channel,
            ended => {
                broker::close(&connection).await;
                return ended.transpose().map(drop);
            }
        };
        let turn = self.sink.turn();
        let grace = async {
            stop.cancelled().await;
            tokio::time::sleep(GRACE).await;
        };
        let ended = tokio::select! {
            ended = self.consume(&channel, link) => ended,
            Some(problem) = OptionFuture::from(turn.map(|turn| turn.keep(&connection))) => Err(problem),
            () = grace => Ok(()),
        };
        if broker::close(&connection).await
            && let Some(turn) = turn
        {
            turn.release().await;
        }
        ended
    }

    /// Returns a channel once this listener may subscribe on it.
    async fn prepare(&self, connection: &Connection, link: &Link) -> Result<Channel, String> {
        let open = async {
            let channel = connection.create_channel().await?;
            channel.basic_qos(self.prefetch, Default::default()).await.map(|()| channel)
        };
        let channel = ask("cannot open a channel", open).await?;
        match self.sink.turn() {
            Some(turn) => turn.take(connection, &channel, link, || self.check_database()).await?,
            None => self.check_database().await?,
        }
        Ok(channel)
    }

    /// Each subscription that ends with a delivery unstored counts towards the queue's delivery limit.
    async fn check_database(&self) -> Result<(), String> {
        let topic = self.shared.dead_letters().topic;
        self.shared.store.try_storing(&topic).await.map_err(|error| cannot_store(&error.into()))
    }

    /// Returns `Ok` when the bridge stops.
    async fn consume(&self, channel: &Channel, link: &Link) -> Result<(), String> {
        let (queue, (tag, options, arguments)) =
            (ShortString::truncated(&self.queue), Default::default());
        let subscribe = channel.basic_consume(queue, tag, options, arguments);
        let consumer = ask("cannot subscribe", subscribe).await?;
        link.up();
        // Half, so that one batch arrives while another is stored.
        let mut batches = consumer.ready_chunks(usize::from(self.prefetch).div_ceil(2));
        while let Some(batch) = self.shared.stop.run_until_cancelled(batches.next()).await {
            let batch = batch.ok_or("the broker ended the subscription")?;
            let batch: lapin::Result<Vec<Delivery>> = batch.into_iter().collect();
            let batch = batch.map_err(|error| format!("the subscription was lost: {error}"))?;
            for part in split(&batch, |delivery| delivery.data.len(), BATCH_BYTES, |count| count) {
                self.settle(channel, link, &batch[part]).await?;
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
                hold(link, || {
                    dead_letters::keep_refused(&self.shared, &self.queue, delivery, &reason)
                })
                .await;
                tracing::warn!(queue = ?self.queue, ?reason, "a delivery cannot be stored, and is kept as a dead letter");
                if self.rejects {
                    let reject = channel
                        .basic_reject(delivery.delivery_tag, BasicRejectOptions { requeue: false });
                    ask("cannot reject a delivery", reject).await?;
                    continue;
                }
            }
            last_stored = Some(delivery.delivery_tag);
        }
        let Some(tag) = last_stored else { return Ok(()) };
        ask("cannot acknowledge", channel.basic_ack(tag, BasicAckOptions { multiple: true })).await
    }
}

/// Tries until the database takes it. A requeue would count towards the broker's delivery limit. It goes
/// on even after the broker's consumer timeout, because subscribing again would start another.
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
            Err(error) => link.back_off(cannot_store(&error)).await,
        }
    }
}

fn cannot_store(error: &Error) -> String {
    format!("cannot store deliveries: {}", describe(error))
}
