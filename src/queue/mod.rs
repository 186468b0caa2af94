//! The handle that everything starts from.

mod builder;
mod shutdown;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::MySqlPool;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admin::Admin;
use crate::consume::Subscriptions;
use crate::failure::describe;
use crate::hooks::Hooks;
use crate::instance::{Instance, Member};
use crate::store::{self, Store};
use crate::{
    Amended, Config, Decode, Encode, Error, Health, InTransaction, Outgoing, RescheduleBuilder,
    SendBuilder, Sent, SubscribeBuilder, Topic, Tx, Which, limits, upkeep,
};
pub use builder::QueueBuilder;
pub use shutdown::ShuttingDown;

/// One instance of the queue. Clones are cheap and share it.
///
/// Once it has a subscription, only [`shutdown`](Self::shutdown) stops it. Beside the pool, it opens
/// up to six connections of its own from the pool's options, two more for admin calls, and
/// four while publishes overlap.
#[derive(Clone)]
pub struct Queue {
    pub(crate) subscriptions: Arc<Subscriptions>,
    shutdown: CancellationToken,
    upkeep: TaskTracker,
    #[cfg(feature = "cron")]
    scheduler: Arc<crate::cron::Scheduler>,
    #[cfg(feature = "workflow")]
    pub(crate) workflows: Arc<crate::workflow::Engine>,
}

impl Queue {
    /// A queue in the pool's database, with the default [`Config`].
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the server or the schema would break a promise.
    pub async fn new(pool: MySqlPool) -> Result<Self, Error> {
        Self::with_config(pool, Config::default()).await
    }

    /// As [`new`](Self::new), with other settings.
    pub async fn with_config(pool: MySqlPool, config: Config) -> Result<Self, Error> {
        Self::builder(pool).config(config).build().await
    }

    /// Begins a queue that has layers around its handlers, or hooks on its sends and failures.
    pub fn builder(pool: MySqlPool) -> QueueBuilder {
        QueueBuilder::new(pool)
    }

    pub(crate) async fn open(
        pool: MySqlPool,
        config: Config,
        hooks: Hooks,
        member: Option<Member>,
    ) -> Result<Self, Error> {
        config.check()?;
        let sharing = member.as_ref().map(|it| &it.sharing);
        let store = Arc::new(Store::open(pool, config.stuck_timeout, sharing).await?);
        // Now, so that no handler waits for it. After an outage the first `message.begin()` tries again.
        if let Err(refusal @ store::Error::Refused(_)) = store.autocommit().await {
            return Err(refusal.into());
        }
        let (shutdown, upkeep) = (CancellationToken::new(), TaskTracker::new());
        #[cfg(feature = "cron")]
        let owners = member.as_ref().map(|it| it.schedules.clone()).unwrap_or_default();
        let instance = Instance::new(config, store, hooks, member, shutdown.clone());
        let queue = Self {
            #[cfg(feature = "cron")]
            scheduler: crate::cron::Scheduler::new(
                instance.clone(),
                owners,
                shutdown.clone(),
                upkeep.clone(),
            ),
            #[cfg(feature = "workflow")]
            workflows: crate::workflow::Engine::new(&instance),
            subscriptions: Subscriptions::new(instance),
            shutdown,
            upkeep,
        };
        queue.upkeep.spawn(upkeep::run(&queue.subscriptions, queue.shutdown.clone()));
        queue.upkeep.close();
        Ok(queue)
    }

    /// Begins a transaction on a connection from the pool.
    pub async fn begin(&self) -> Result<Tx, Error> {
        Tx::begin(self.instance().outbox.clone(), None).await
    }

    /// Sends a message inside `tx`. It exists if, and only if, `tx` commits.
    ///
    /// # Errors
    ///
    /// After [`Error::InvalidInput`] the transaction is still usable. After
    /// [`Error::TransactionLost`], run all of it again. The same goes for the calls below.
    // The compiler quotes the first line to a caller who passes `&pool`.
    #[rustfmt::skip]
    pub fn send<'a, T: Encode>( // pass `&mut tx`, or with no transaction call `queue.publish`
        &'a self,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        payload: &T,
    ) -> SendBuilder<'a> {
        SendBuilder::new(&self.instance().outbox, tx, topic, payload)
    }

    /// Sends a message that commits by itself, with the options of [`send`](Self::send).
    ///
    /// Calls that overlap share a transaction, so many tasks publish far faster than they could each
    /// commit. If the future is dropped, the message may or may not be sent.
    ///
    /// # Errors
    ///
    /// After [`Error::CommitUnknown`] the message may exist. After any other error it does not.
    pub fn publish<T: Encode>(&self, topic: &Topic<T>, payload: &T) -> crate::PublishBuilder {
        crate::PublishBuilder::new(self.instance().outbox.clone(), topic, payload)
    }

    /// Sends any number of messages inside `tx`, all or none. The results are in the same order.
    pub fn send_batch<'a, T: Encode>(
        &'a self,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        payloads: &[T],
    ) -> BoxFuture<'a, Result<Vec<Sent>, Error>> {
        self.send_all(tx, topic, payloads.iter().map(Outgoing::new))
    }

    /// As [`send_batch`](Self::send_batch), with options for each message.
    pub fn send_all<'a, T>(
        &'a self,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        messages: impl IntoIterator<Item = Outgoing<T>>,
    ) -> BoxFuture<'a, Result<Vec<Sent>, Error>> {
        self.instance().outbox.send_all(tx, topic, messages)
    }

    /// Checks a message, and gives the one `INSERT` that sends it, for another driver's transaction.
    ///
    /// It is a [send by plain SQL](crate::guide::tables#sending-by-plain-sql), with every option. Nothing
    /// checks that the transaction is still alive, and the sender does not learn of a duplicate.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`], for whatever [`send`](Self::send) would refuse.
    pub fn statement<T>(
        &self,
        topic: &Topic<T>,
        message: Outgoing<T>,
    ) -> Result<crate::Statement, Error> {
        self.instance().outbox.statement(topic, message)
    }

    /// Cancels a message that no group has started, due or not, by id or deduplication key, inside `tx`.
    ///
    /// The message is closed for every group, and its key is free to be sent again.
    pub fn cancel<'a, T>(
        &'a self,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        which: impl Into<Which>,
    ) -> BoxFuture<'a, Result<Amended, Error>> {
        Box::pin(self.reschedule(tx, topic, which).amend(None))
    }

    /// Moves a delayed message that is not yet due, by id or deduplication key, inside `tx`.
    pub fn reschedule<'a, T>(
        &'a self,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        which: impl Into<Which>,
    ) -> RescheduleBuilder<'a> {
        RescheduleBuilder::new(&self.instance().outbox, tx, topic, which.into())
    }

    /// Begins a schedule that sends `payload` at each tick, or changes the one of this name.
    ///
    /// Call it at every start. Each tick makes one message, however many instances have registered it.
    #[cfg(feature = "cron")]
    pub fn schedule<T: Encode>(
        &self,
        name: impl Into<String>,
        topic: &Topic<T>,
        payload: &T,
    ) -> crate::ScheduleBuilder {
        crate::ScheduleBuilder::new(self.scheduler.clone(), name.into(), topic, payload)
    }

    /// Removes a schedule for all instances. Returns whether there was one.
    #[cfg(feature = "cron")]
    pub async fn unschedule(&self, name: &str) -> Result<bool, Error> {
        self.scheduler.remove(name).await
    }

    /// Begins a subscription. It consumes from the moment that its `handle` call has been awaited.
    pub fn subscribe<T: Decode>(&self, topic: &Topic<T>) -> SubscribeBuilder<T> {
        SubscribeBuilder::new(self.subscriptions.clone(), topic.clone())
    }

    /// Begins a subscription to every topic that matches `pattern`, also those first used later.
    ///
    /// In the pattern, `*` stands for one word between dots and `#` for any number of them. The
    /// group's name is the pattern, unless one is given. See [the guide](crate::guide::patterns).
    pub fn subscribe_matching<T: Decode>(&self, pattern: impl Into<String>) -> SubscribeBuilder<T> {
        SubscribeBuilder::matching(self.subscriptions.clone(), pattern.into())
    }

    /// As [`unsubscribe`](Self::unsubscribe), for a pattern. Its groups stay, and go on collecting.
    pub async fn unsubscribe_matching(&self, pattern: &str, group: &str) -> bool {
        self.subscriptions.remove_matching(pattern, group).await
    }

    /// Ends one subscription, as gracefully as [`shutdown`](Self::shutdown) does.
    ///
    /// The group stays, and keeps its messages for its next subscription. A subscription that named
    /// no group is in [`DEFAULT_GROUP`](crate::DEFAULT_GROUP). Returns whether there was one.
    pub async fn unsubscribe<T>(&self, topic: &Topic<T>, group: &str) -> bool {
        self.subscriptions.remove(topic.name(), group).await
    }

    /// Registers groups without subscribing, all at once, so that each gets the topic's backlog.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad name, or for more than 1,000 groups.
    pub async fn declare<T>(
        &self,
        topic: &Topic<T>,
        groups: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<(), Error> {
        let groups: Vec<String> = groups.into_iter().map(Into::into).collect();
        limits::check_count("the number of groups", groups.len(), 0..=1000)?;
        for group in &groups {
            limits::check_name("group name", group)?;
        }
        self.subscriptions.declare(&topic.checked()?, groups).await
    }

    /// Looks into the queue and changes it: search, statistics, resend, close and pause.
    pub fn admin(&self) -> Admin {
        Admin { store: self.instance().store.clone() }
    }

    /// For a readiness probe. It asks the database, and answers within two seconds.
    pub async fn health(&self) -> Health {
        let Instance { store, monitor, .. } = self.instance();
        let ping = store.ping(Duration::from_secs(2)).await;
        monitor.health(ping.err().map(|error| describe(&error)), self.shutdown.is_cancelled())
    }

    /// Stops consuming, on every clone. Sending still works.
    ///
    /// Messages that have not started are returned at once. Running handlers get
    /// [`shutdown_grace`](Config::shutdown_grace), and are then cancelled with no retry used. Once
    /// polled, the shutdown goes on even if this future is dropped.
    pub async fn shutdown(&self) {
        self.shutdown.cancel();
        self.upkeep.wait().await;
    }

    /// Begins the [`shutdown`](Self::shutdown) when `signal` completes, so that no handler starts
    /// while the rest of the program winds down. Still await `shutdown` before the program exits.
    pub fn shutdown_on(&self, signal: impl Future + Send + 'static) -> ShuttingDown {
        ShuttingDown::on(signal, self.shutdown.clone())
    }

    /// Is cancelled when the shutdown begins. Cancelling it leaves the queue alone.
    #[cfg(feature = "rabbitmq")]
    pub(crate) fn stopping(&self) -> CancellationToken {
        self.shutdown.child_token()
    }

    pub(crate) fn instance(&self) -> &Instance {
        &self.subscriptions.instance
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue")
            .field("instance", &self.instance().store.instance)
            .finish_non_exhaustive()
    }
}
