//! The handle that everything in the bridge starts from.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::connection::broker::Broker;
use super::outbound::collect;
use super::shared::Shared;
use super::{BridgeHealth, FeedBuilder, ForwardBuilder, Topology, problems};
use crate::limits::{check_bytes, check_name};
use crate::{Decode, Error, Queue, Topic};

/// Leaves room for the suffixes of the bridge's own topics.
const NAME_BYTES: usize = 100;

/// Connects a [`Queue`] to one RabbitMQ broker. Clones are cheap and share it.
///
/// It runs until it or its queue is shut down. The [module](super) has an example.
#[derive(Clone)]
pub struct Bridge(Arc<Shared>);

/// A bridge's options. `.await` it.
///
/// # Errors
///
/// [`Error::InvalidInput`] for a bad URL, name or topology. The broker's own refusals come later, and
/// show in [`Bridge::health`].
#[must_use = "there is no bridge until this is awaited"]
pub struct BridgeBuilder {
    queue: Queue,
    url: String,
    name: String,
    topology: Topology,
}

impl BridgeBuilder {
    /// What to declare on each new connection. By default nothing is.
    pub fn topology(self, topology: Topology) -> Self {
        Self { topology, ..self }
    }

    /// Names the bridge's own groups and topics, in up to 100 bytes. The default is `rabbitmq`.
    ///
    /// Bridges from one database to different brokers need different names.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

impl IntoFuture for BridgeBuilder {
    type Output = Result<Bridge, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            check_bytes("bridge name", self.name.len(), 1..=NAME_BYTES)?;
            check_name("bridge name", &self.name)?;
            let broker = Broker::new(&self.url, self.topology)?;
            let shared = Shared::start(self.queue, self.name, broker).await?;
            shared.tasks.spawn(problems::record(shared.clone()));
            shared.tasks.close();
            Ok(Bridge(shared))
        })
    }
}

impl Bridge {
    /// A bridge to the broker at `url`, such as `amqp://user:password@host:5672/%2f`.
    ///
    /// The broker need not be up. The bridge connects in the background, and again after each loss.
    pub fn to(queue: &Queue, url: impl Into<String>) -> BridgeBuilder {
        let (name, topology) = ("rabbitmq".to_owned(), Topology::new());
        BridgeBuilder { queue: queue.clone(), url: url.into(), name, topology }
    }

    /// Publishes every message of `topic` to an exchange. `""` is the default exchange.
    pub fn forward<T: Decode>(
        &self,
        topic: &Topic<T>,
        exchange: impl Into<String>,
    ) -> ForwardBuilder<T> {
        ForwardBuilder::new(self.0.clone(), topic.name(), exchange.into())
    }

    /// Stores every delivery of the broker's `queue` as a message of `topic`.
    pub fn feed<T>(&self, queue: impl Into<String>, topic: &Topic<T>) -> FeedBuilder {
        FeedBuilder::new(self.0.clone(), queue.into(), topic.name())
    }

    /// Stores every delivery of a dead-letter queue, or of an alternate exchange's queue, as a dead
    /// letter of [`dead_letter_topic`](Self::dead_letter_topic). Resending one publishes it again.
    pub async fn collect_dead_letters(&self, queue: impl Into<String>) -> Result<(), Error> {
        collect::start(&self.0, queue.into()).await
    }

    /// The topic of the broker's dead letters: the bridge's name and `.dead_letters`.
    pub fn dead_letter_topic(&self) -> String {
        self.0.dead_letters().topic
    }

    /// The state of each connection, and the reason if it does not work. It asks nobody.
    pub fn health(&self) -> BridgeHealth {
        self.0.health()
    }

    /// Stops consuming, lets publishes finish within the queue's grace, and closes the connections.
    ///
    /// Shutting down the queue does the same, but does not wait for the connections to close.
    pub async fn shutdown(&self) {
        self.0.stop.cancel();
        self.0.tasks.wait().await;
    }
}

impl fmt::Debug for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for BridgeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BridgeBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
