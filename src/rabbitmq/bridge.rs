//! The handle that everything in the bridge starts from.

use std::fmt;
use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::broker::Broker;
use super::link::Link;
use super::publisher::Publisher;
use super::{BridgeHealth, FeedBuilder, ForwardBuilder, Topology, dead_letters};
use crate::limits::{check_bytes, check_name};
use crate::store::{Party, Store};
use crate::{Decode, Error, Queue, Raw, Topic};

/// Connects a [`Queue`] to one RabbitMQ broker. Clones are cheap and share it.
///
/// It runs until it or its queue is shut down.
#[derive(Clone)]
pub struct Bridge(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) queue: Queue,
    pub(super) store: Arc<Store>,
    pub(super) broker: Broker,
    pub(super) name: String,
    /// Of the database.
    pub(super) origin: String,
    /// Ends consumers and loops.
    pub(super) stop: CancellationToken,
    /// Ends the publisher, once no handler needs it.
    pub(super) hang_up: CancellationToken,
    pub(super) tasks: TaskTracker,
    pub(super) resending: OnceCell<()>,
    pub(super) reporting: OnceCell<()>,
    publisher: OnceLock<Arc<Publisher>>,
    links: Mutex<Vec<Arc<Link>>>,
    subscriptions: Mutex<Vec<Party>>,
}

/// A bridge's options. `.await` it.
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
            check_bytes("bridge name", self.name.len(), 1..=100)?;
            check_name("bridge name", &self.name)?;
            let broker = Broker::new(&self.url, self.topology)?;
            let store = self.queue.admin().store;
            let shared = Arc::new(Shared {
                origin: store.origin().await?,
                stop: self.queue.stopping(),
                queue: self.queue,
                store,
                broker,
                name: self.name,
                hang_up: CancellationToken::new(),
                tasks: TaskTracker::new(),
                resending: OnceCell::new(),
                reporting: OnceCell::new(),
                publisher: OnceLock::new(),
                links: Mutex::default(),
                subscriptions: Mutex::default(),
            });
            shared.tasks.spawn(shared.clone().wind_down());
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
        dead_letters::collect(&self.0, queue.into()).await
    }

    /// The topic of the broker's dead letters: the bridge's name and `.dead_letters`.
    pub fn dead_letter_topic(&self) -> String {
        dead_letters::party(&self.0).topic
    }

    /// The state of each connection, and the reason if it does not work. It asks nobody.
    pub fn health(&self) -> BridgeHealth {
        let links: Vec<_> = self.0.links.lock().iter().map(|link| link.health()).collect();
        let working = links.iter().all(|link| link.problem.is_none());
        BridgeHealth { healthy: working && !self.0.stop.is_cancelled(), links }
    }

    /// Stops consuming, lets publishes finish within the queue's grace, and closes the connections.
    ///
    /// Shutting down the queue does the same, but does not wait for the connections to close.
    pub async fn shutdown(&self) {
        self.0.stop.cancel();
        self.0.tasks.wait().await;
    }
}

impl Shared {
    pub(super) fn check_running(&self) -> Result<(), Error> {
        if self.stop.is_cancelled() { Err(Error::ShutDown) } else { Ok(()) }
    }

    pub(super) fn link(&self, name: String) -> Arc<Link> {
        let link = Arc::new(Link::new(name));
        self.links.lock().push(link.clone());
        link
    }

    /// Connects at the first call.
    pub(super) fn publisher(self: &Arc<Self>) -> &Publisher {
        self.publisher.get_or_init(|| Publisher::start(self))
    }

    /// Runs `work` until the bridge stops.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    /// Has the subscription end with the bridge.
    pub(super) fn adopt(&self, party: Party) {
        self.subscriptions.lock().push(party);
    }

    async fn wind_down(self: Arc<Self>) {
        self.stop.cancelled().await;
        if self.queue.stopping().is_cancelled() {
            self.queue.shutdown().await;
        }
        let parties = std::mem::take(&mut *self.subscriptions.lock());
        let end = async |Party { topic, group }| {
            if let Ok(topic) = Topic::<Raw>::parse(topic) {
                self.queue.unsubscribe(&topic, &group).await;
            }
        };
        futures_util::future::join_all(parties.into_iter().map(end)).await;
        self.hang_up.cancel();
    }
}

impl fmt::Debug for Bridge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bridge").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for BridgeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BridgeBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
