//! Consuming a broker queue: a delivery is acknowledged only once the database has it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryFutureExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicRejectOptions};
use lapin::types::ShortString;
use lapin::{Channel, Connection};
use tokio::time::sleep;

use super::turn::Turn;
use crate::Error;
use crate::chunks::split;
use crate::failure::describe;
use crate::rabbitmq::connection::broker::{self, ask};
use crate::rabbitmq::link::Link;
use crate::rabbitmq::outbound::wire::check_short;
use crate::rabbitmq::outbound::{dead_letters, resend};
use crate::rabbitmq::shared::Shared;
use crate::runner::{Runner, Task};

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
        let (shared, runner) = (self.shared.clone(), self.shared.runner("bridge consumer"));
        let mut task = Consume { listener: self, link: link.clone(), runner: runner.clone() };
        let stop = shared.stop.clone();
        // By rounds, so that a shutdown lets the last batch finish and closes the connection.
        shared.tasks.spawn(async move {
            while !stop.is_cancelled() {
                runner.round(&mut task).await;
            }
        });
        Ok(link)
    }
}

/// A listener's loop. A round lasts as long as one connection.
struct Consume<S> {
    listener: Listener<S>,
    link: Arc<Link>,
    runner: Arc<Runner>,
}

impl<S: Sink> Task for Consume<S> {
    /// The broker's trouble is the link's to report, and is no fault of the loop.
    type Error = Infallible;

    async fn run_once(&mut self) -> Result<(), Infallible> {
        // Boxed here and in `prepare`, or the futures nest deeper than the compiler allows.
        if let Err(problem) = Box::pin(self.connect_and_consume()).await {
            self.link.down(problem);
        }
        Ok(())
    }

    async fn wait(&mut self) {
        self.listener.shared.stop.run_until_cancelled(sleep(self.link.backoff())).await;
    }
}

impl<S: Sink> Consume<S> {
    /// Returns `Ok` when the bridge stops.
    async fn connect_and_consume(&self) -> Result<(), String> {
        let Shared { broker, stop, label, .. } = &*self.listener.shared;
        let name = format!("{label} {}", self.link.name);
        let Some(connection) = stop.run_until_cancelled(broker.connect(&name)).await.transpose()?
        else {
            return Ok(());
        };
        let channel = match stop.run_until_cancelled(self.prepare(&connection)).await {
            Some(Ok(channel)) => channel,
            ended => {
                broker::close(&connection).await;
                return ended.transpose().map(drop);
            }
        };
        let turn = self.listener.sink.turn();
        let grace = async {
            stop.cancelled().await;
            sleep(GRACE).await;
        };
        let ended = tokio::select! {
            ended = self.consume(&channel) => ended,
            Some(problem) = OptionFuture::from(turn.map(|turn| turn.keep(&connection, &channel))) => Err(problem),
            () = grace => Ok(()),
        };
        let closed = broker::close(&connection).await;
        if let Some(turn) = turn {
            turn.end(closed).await;
        }
        ended
    }

    /// Returns a channel once this listener may subscribe on it.
    async fn prepare(&self, connection: &Connection) -> Result<Channel, String> {
        let open = async {
            let channel = connection.create_channel().await?;
            channel.basic_qos(self.listener.prefetch, Default::default()).await.map(|()| channel)
        };
        let channel = ask("cannot open a channel", open).await?;
        match self.listener.sink.turn() {
            Some(turn) => {
                Box::pin(turn.take(connection, &channel, &self.link, || self.check_database()))
                    .await?
            }
            None => self.check_database().await?,
        }
        Ok(channel)
    }

    /// Each subscription that ends with a delivery unstored counts towards the queue's delivery limit.
    async fn check_database(&self) -> Result<(), String> {
        let topic = self.listener.shared.dead_letters().topic;
        self.listener
            .shared
            .store
            .try_storing(&topic)
            .await
            .map_err(|error| cannot_store(&error.into()))
    }

    /// Returns `Ok` when the bridge stops.
    async fn consume(&self, channel: &Channel) -> Result<(), String> {
        let (queue, (tag, options, arguments)) =
            (ShortString::truncated(&self.listener.queue), Default::default());
        let subscribe = channel.basic_consume(queue, tag, options, arguments);
        let consumer = ask("cannot subscribe", subscribe).await?;
        self.link.up();
        self.runner.succeeded();
        // Half, so that one batch arrives while another is stored.
        let mut batches = consumer.ready_chunks(usize::from(self.listener.prefetch).div_ceil(2));
        while let Some(batch) = self.listener.shared.stop.run_until_cancelled(batches.next()).await
        {
            let batch = batch.ok_or("the broker ended the subscription")?;
            let batch: lapin::Result<Vec<Delivery>> = batch.into_iter().collect();
            let batch = batch.map_err(|error| format!("the subscription was lost: {error}"))?;
            for part in split(&batch, |delivery| delivery.data.len(), BATCH_BYTES, |count| count) {
                self.settle(channel, &batch[part]).await?;
            }
        }
        Ok(())
    }

    async fn settle(&self, channel: &Channel, batch: &[Delivery]) -> Result<(), String> {
        let refusals = self.hold(|| self.listener.sink.store(batch)).await;
        let mut last_stored = None;
        for (delivery, refusal) in batch.iter().zip(refusals) {
            if let Some(reason) = refusal {
                self.hold(|| {
                    dead_letters::keep_refused(
                        &self.listener.shared,
                        &self.listener.queue,
                        delivery,
                        &reason,
                    )
                })
                .await;
                tracing::warn!(queue = ?self.listener.queue, ?reason, "a delivery cannot be stored, and is kept as a dead letter");
                if self.listener.rejects {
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

    /// Tries until the database takes it, through errors and panics, because a requeue would count
    /// towards the broker's delivery limit. For that reason it also goes on after the broker's
    /// consumer timeout: a new subscription would only run into the next.
    async fn hold<T, Fut>(&self, store: impl Fn() -> Fut) -> T
    where
        Fut: Future<Output = Result<T, Error>>,
    {
        loop {
            let attempt = store().inspect_err(|error| self.link.show(cannot_store(error)));
            if let Some(value) = self.runner.attempt(attempt).await {
                self.link.up();
                return value;
            }
        }
    }
}

fn cannot_store(error: &Error) -> String {
    format!("cannot store deliveries: {}", describe(error))
}
