//! What the parts of one bridge have in common, and how they end together.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connection::broker::Broker;
use super::link::{BridgeHealth, Link};
use super::outbound::publisher::{Connect, Publisher, Rebind};
use super::receipts::deaths::DeathLog;
use crate::health::Warns;
use crate::runner::{Runner, Task};
use crate::store::Store;
use crate::store::bridge::TopicGroup;
use crate::{Error, Queue, Raw, SubscribeBuilder, Topic};

/// The most messages in one publish.
pub(super) const BATCH: usize = 500;
const BATCHES_IN_FLIGHT: usize = 4;
const RETRY_MINUTES: [u64; 5] = [1, 5, 10, 30, 60];
pub(super) const HANDLER_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Shared {
    pub(super) queue: Queue,
    pub(super) store: Arc<Store>,
    pub(super) broker: Arc<Broker>,
    pub(super) name: String,
    /// Names its connections in the broker's tools. It is the database's origin at the start.
    pub(super) label: String,
    /// Ends consumers and loops.
    pub(super) stop: CancellationToken,
    pub(super) tasks: TaskTracker,
    pub(super) resending: OnceCell<()>,
    pub(super) sending_receipts: OnceCell<()>,
    pub(super) reporting: OnceCell<()>,
    pub(super) deaths: DeathLog,
    /// Ends the publisher, once no handler needs it.
    hang_up: CancellationToken,
    publisher: OnceLock<Arc<Publisher>>,
    links: Mutex<Vec<Arc<Link>>>,
    subscriptions: Mutex<Vec<TopicGroup>>,
}

impl Shared {
    pub(super) async fn start(
        queue: Queue,
        name: String,
        broker: Broker,
    ) -> Result<Arc<Self>, Error> {
        let store = queue.admin().store;
        let shared = Arc::new(Self {
            label: store.origin().await?,
            stop: queue.stopping(),
            queue,
            store,
            broker: Arc::new(broker),
            name,
            tasks: TaskTracker::new(),
            resending: OnceCell::new(),
            sending_receipts: OnceCell::new(),
            reporting: OnceCell::new(),
            deaths: DeathLog::default(),
            hang_up: CancellationToken::new(),
            publisher: OnceLock::new(),
            links: Mutex::default(),
            subscriptions: Mutex::default(),
        });
        shared.tasks.spawn(shared.clone().wind_down());
        shared.queue.instance().monitor.include(shared.clone());
        Ok(shared)
    }

    /// Where the broker's dead letters are kept.
    pub(super) fn dead_letters(&self) -> TopicGroup {
        TopicGroup { topic: format!("{}.dead_letters", self.name), group: self.name.clone() }
    }

    /// Where receipts wait to be published.
    pub(super) fn receipts(&self) -> TopicGroup {
        TopicGroup { topic: format!("{}.receipts", self.name), group: self.name.clone() }
    }

    pub(super) fn check_running(&self) -> Result<(), Error> {
        if self.stop.is_cancelled() { Err(Error::ShutDown) } else { Ok(()) }
    }

    pub(super) fn link(&self, name: String) -> Arc<Link> {
        let link = Arc::new(Link::new(name));
        self.links.lock().push(link.clone());
        link
    }

    pub(super) fn health(&self) -> BridgeHealth {
        let links: Vec<_> = self.links.lock().iter().map(|link| link.health()).collect();
        let working = links.iter().all(|link| link.problem.is_none());
        BridgeHealth { healthy: working && !self.stop.is_cancelled(), links }
    }

    /// Each link's problem, as a sentence for an operator. A bridge that has stopped has none.
    pub(super) fn problems(&self) -> Vec<String> {
        let links = self.links.lock();
        let troubled = links.iter().filter(|link| !link.is_starting() && !self.stop.is_cancelled());
        let tell = |link: &Arc<Link>| {
            Some(format!("bridge {:?}, {}: {}", self.name, link.name, link.problem()?))
        };
        troubled.filter_map(tell).collect()
    }

    /// Connects at the first call.
    pub(super) fn publisher(&self) -> &Publisher {
        self.publisher.get_or_init(|| {
            let publisher = Arc::new(Publisher::new(self.link("publisher".into())));
            let (broker, runner) = (self.broker.clone(), self.runner("bridge publisher"));
            let name = format!("{} publisher", self.label);
            let task =
                Connect { broker, name, publisher: publisher.clone(), runner: runner.clone() };
            let (closing, hang_up) = (publisher.clone(), self.hang_up.clone());
            self.tasks.spawn(async move {
                hang_up.run_until_cancelled(runner.run(task)).await;
                closing.close().await;
            });
            if self.broker.topology.has_bindings() {
                let link = self.link("topology".into());
                self.run("bridge topology", Rebind::new(&self.broker, &publisher, link));
            }
            publisher
        })
    }

    pub(super) fn runner(&self, kind: &'static str) -> Arc<Runner> {
        self.queue.instance().monitor.runner(kind, &self.name)
    }

    /// Repeats `task` until the bridge stops.
    pub(super) fn run(&self, kind: &'static str, task: impl Task + 'static) {
        let runner = self.runner(kind);
        let work = async move { runner.run(task).await };
        self.tasks.spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    /// A subscription that publishes, with the bridge's defaults.
    pub(super) fn subscribe(
        &self,
        topic_group: &TopicGroup,
    ) -> Result<SubscribeBuilder<Raw>, Error> {
        let subscription =
            self.queue.subscribe(&Topic::parse(&topic_group.topic)?).group(&topic_group.group);
        let steps = RETRY_MINUTES.map(Duration::from_mins);
        Ok(subscription.retry(steps).timeout(HANDLER_TIMEOUT).concurrency(BATCHES_IN_FLIGHT))
    }

    /// Has a subscription that has begun end with the bridge, and show in its health.
    pub(super) async fn adopt(
        &self,
        topic_group: TopicGroup,
        link: &Arc<Link>,
    ) -> Result<(), Error> {
        self.links.lock().push(link.clone());
        self.subscriptions.lock().push(topic_group);
        // Left running, it would go on claiming messages that it can never publish.
        if self.stop.is_cancelled() {
            self.unsubscribe().await;
            return Err(Error::ShutDown);
        }
        Ok(())
    }

    async fn unsubscribe(&self) {
        let topic_groups = std::mem::take(&mut *self.subscriptions.lock());
        let end = async |TopicGroup { topic, group }| {
            if let Ok(topic) = Topic::<Raw>::parse(topic) {
                self.queue.unsubscribe(&topic, &group).await;
            }
        };
        join_all(topic_groups.into_iter().map(end)).await;
    }

    async fn wind_down(self: Arc<Self>) {
        self.stop.cancelled().await;
        if self.queue.stopping().is_cancelled() {
            self.queue.shutdown().await;
        }
        self.unsubscribe().await;
        self.hang_up.cancel();
    }
}

/// Warnings, because an application must go on taking work into its outbox while the broker is down.
impl Warns for Shared {
    fn warnings(&self) -> Vec<String> {
        self.problems()
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bridge").field("name", &self.name).finish_non_exhaustive()
    }
}
