//! The builder that `Queue::subscribe` returns.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::registry::{Request, Subscriptions};
use crate::consume::handler::{self, BatchHandler, Callback, DeadLetterHandler, Handler};
use crate::consume::layered::layered;
use crate::consume::plan::Plan;
use crate::consume::rules::policy::Policy;
use crate::limits::MILLISECOND;
use crate::limits::{self, check_count, check_duration};
use crate::store::{GroupLimits, Pattern};
use crate::time::Micros;
use crate::wildcard::Wildcard;
use crate::{DEFAULT_GROUP, DeadLetter, Decode, Error, Failure, Layer, Message, Retry, Topic};

/// A subscription's options. Give it a handler with one of the `handle` methods, and await that.
///
/// An option that is left out comes from the queue's [`Config`](crate::Config).
#[must_use = "nothing is consumed until `.handle(...)` is awaited"]
pub struct SubscribeBuilder<T> {
    subscriptions: Arc<Subscriptions>,
    topic: Topic<T>,
    group: String,
    concurrency: Option<usize>,
    retry: Option<Retry>,
    max_retries: Option<u32>,
    timeout: Option<Duration>,
    retention: Option<Duration>,
    callback: Option<Callback>,
    layers: Vec<Arc<dyn Layer>>,
    limits: GroupLimits,
    move_on: bool,
    runs: bool,
    replace: bool,
    /// The pattern that it is for, in place of the topic.
    pattern: Option<String>,
    takes_backlog: bool,
    since: Option<SystemTime>,
}

impl<T: Decode> SubscribeBuilder<T> {
    pub(crate) fn new(subscriptions: Arc<Subscriptions>, topic: Topic<T>) -> Self {
        Self {
            layers: subscriptions.instance.hooks.layers.clone(),
            subscriptions,
            topic,
            group: DEFAULT_GROUP.into(),
            concurrency: None,
            retry: None,
            max_retries: None,
            timeout: None,
            retention: None,
            callback: None,
            limits: GroupLimits::default(),
            move_on: false,
            runs: false,
            replace: false,
            pattern: None,
            takes_backlog: false,
            since: None,
        }
    }

    pub(crate) fn matching(subscriptions: Arc<Subscriptions>, pattern: String) -> Self {
        let builder = Self::new(subscriptions, Topic::new("#"));
        Self { group: pattern.clone(), pattern: Some(pattern), ..builder }
    }

    /// If the group is new, also gives it the retained messages that were sent since `time`.
    ///
    /// A group that exists ignores this, so the call can stay in the program.
    pub fn start_from(mut self, time: SystemTime) -> Self {
        self.since = Some(time);
        self
    }

    /// Has a [pattern](crate::Queue::subscribe_matching) count as an ordinary group of each topic.
    ///
    /// Say this if nothing else will consume those topics. Otherwise a topic with no ordinary group
    /// keeps every message for its first.
    pub fn take_backlog(mut self) -> Self {
        self.takes_backlog = true;
        self
    }

    /// The consumer group. Every group gets every message, and the instances in a group share them.
    ///
    /// The name is the group's identity: a new name is a new group.
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group = name.into();
        self
    }

    /// How many calls of the handler run at once in this instance.
    pub fn concurrency(mut self, concurrency: usize) -> Self {
        self.concurrency = Some(concurrency);
        self
    }

    /// Starts at most `messages` in any span of `period`, for the group over all instances together.
    ///
    /// They may all start at once. Retries count too.
    pub fn rate_limit(mut self, messages: u32, period: Duration) -> Self {
        self.limits.group.rate = Some((messages, period));
        self
    }

    /// Bounds how many of the group's messages are claimed at once, over all instances together.
    ///
    /// It is also this instance's [`concurrency`](Self::concurrency), unless that is set.
    pub fn global_concurrency(mut self, messages: usize) -> Self {
        self.limits.group.concurrency = Some(messages.try_into().unwrap_or(u32::MAX));
        self
    }

    /// Starts at most `messages` of each tenant in any span of `period`, over all instances together.
    pub fn tenant_rate_limit(mut self, messages: u32, period: Duration) -> Self {
        self.limits.tenant.rate = Some((messages, period));
        self
    }

    /// Bounds how many messages of each tenant are claimed at once, over all instances together.
    ///
    /// Unless [`concurrency`](Self::concurrency) or a global one is set, this instance then has room
    /// for at least twice as many, so that one tenant cannot occupy every handler.
    pub fn tenant_concurrency(mut self, messages: usize) -> Self {
        self.limits.tenant.concurrency = Some(messages.try_into().unwrap_or(u32::MAX));
        self
    }

    /// The wait after each failure. See [`Retry`] for what it takes.
    pub fn retry(mut self, policy: impl Into<Retry>) -> Self {
        self.retry = Some(policy.into());
        self
    }

    /// How often a message runs again after its first failure, before it is dead.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.max_retries = Some(retries);
        self
    }

    /// Cancels a handler or dead-letter callback that runs longer, which is a failure.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long the group's done and closed messages stay. The database keeps this for all instances.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = Some(retention);
        self
    }

    /// Lets the next message of an ordering key run when one is dead. By default it holds the key.
    pub fn move_on_after_dead_letter(mut self) -> Self {
        self.move_on = true;
        self
    }

    /// Lets a batch have several messages of one ordering key, next to each other and in their order.
    ///
    /// If one fails, the later ones of its key are not done, whatever the handler returns for them.
    /// It cannot be combined with a limit over all instances.
    pub fn many_per_key(mut self) -> Self {
        self.runs = true;
        self
    }

    /// Takes over from this queue's subscription to the same topic and group, if there is one.
    ///
    /// Calls that are running finish with the old handler, and count towards the new concurrency.
    pub fn replace(mut self) -> Self {
        self.replace = true;
        self
    }

    /// Wraps this subscription's handler, inside the queue's layers and any that it has already.
    pub fn layer(mut self, layer: impl Layer) -> Self {
        self.layers.push(Arc::new(layer));
        self
    }

    /// Runs `callback` at least once for each message that dies, and again with backoff if it fails.
    pub fn on_dead_letter<F, Fut>(mut self, callback: F) -> Self
    where
        F: FnOnce(DeadLetter) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.callback = Some(handler::callback(callback));
        self
    }

    /// As [`on_dead_letter`](Self::on_dead_letter), for a struct or a trait object.
    pub fn on_dead_letter_with(self, handler: impl DeadLetterHandler) -> Self {
        let handler = Arc::new(handler);
        self.on_dead_letter(move |dead| async move { handler.on_dead_letter(dead).await })
    }

    /// Starts consuming, with one message for each call. Each call gets its own clone of the closure.
    ///
    /// The handler returns `Result<(), Failure>`, and `?` converts any error into a [`Failure`].
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for an option out of range, [`Error::AlreadySubscribed`], and
    /// [`Error::ShutDown`].
    pub async fn handle<F, Fut>(self, handler: F) -> Result<(), Error>
    where
        F: FnOnce(Message<T>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static, // other errors: `handle_fn`
    {
        self.handle_fn(handler).await
    }

    /// As [`handle`](Self::handle), for a function with an error type of its own, such as anyhow's.
    /// Every error is retried.
    pub async fn handle_fn<F, Fut, E>(self, handler: F) -> Result<(), Error>
    where
        F: FnOnce(Message<T>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<Failure>,
    {
        let each = move |mut messages: Vec<Message<T>>| async move {
            let Some(message) = messages.pop() else { return Vec::new() };
            vec![handler(message).await.map_err(Into::into)]
        };
        self.start(handler::call(each), 1, Duration::ZERO).await
    }

    /// As [`handle`](Self::handle), for a struct or a trait object.
    pub async fn handle_with(self, handler: impl Handler<T>) -> Result<(), Error> {
        let handler = Arc::new(handler);
        self.handle(move |message| async move { handler.handle(message).await }).await
    }

    /// Starts consuming, with up to `max_size` messages for each call and one outcome for them all.
    ///
    /// A batch that is not full starts once its first message has waited `max_wait`.
    pub async fn handle_batch<F, Fut>(
        self,
        max_size: usize,
        max_wait: Duration,
        handler: F,
    ) -> Result<(), Error>
    where
        F: FnOnce(Vec<Message<T>>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.handle_batch_each(max_size, max_wait, move |messages| async move {
            let count = messages.len();
            vec![handler(messages).await; count]
        })
        .await
    }

    /// As [`handle_batch`](Self::handle_batch), with one outcome for each message, in their order.
    pub async fn handle_batch_each<F, Fut>(
        self,
        max_size: usize,
        max_wait: Duration,
        handler: F,
    ) -> Result<(), Error>
    where
        F: FnOnce(Vec<Message<T>>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Vec<Result<(), Failure>>> + Send + 'static,
    {
        self.start(handler::call(handler), max_size, max_wait).await
    }

    /// What a subscription with these options gets. With no callback there are no attempts.
    #[cfg(feature = "rabbitmq")]
    pub(crate) fn timeout_and_callback_attempts(&self) -> (Duration, u8) {
        let config = &self.subscriptions.instance.config;
        let attempts = self.callback.as_ref().map_or(0, |_| config.callback_attempts);
        (self.timeout.unwrap_or(config.handler_timeout), attempts)
    }

    /// What a push needs to know: its queue, what to call it, and any timeout that was chosen.
    #[cfg(feature = "push")]
    pub(crate) fn instance_subject_and_timeout(
        &self,
    ) -> (Arc<crate::instance::Instance>, String, Option<Duration>) {
        let name = self.pattern.as_deref().unwrap_or(self.topic.name());
        let subject = format!("{name:?} in group {:?}", self.group);
        (self.subscriptions.instance.clone(), subject, self.timeout)
    }

    async fn start(
        self,
        call: BatchHandler,
        batch_size: usize,
        batch_wait: Duration,
    ) -> Result<(), Error> {
        let config = &self.subscriptions.instance.config;
        let retry = self.retry.unwrap_or_else(|| config.retry.clone());
        let global = self.limits.group.concurrency.map(|limit| limit as usize);
        // One tenant can then reach its limit, and leaves as many calls to the others.
        let for_tenants = self.limits.tenant.concurrency.map_or(0, |limit| {
            (limit as usize).div_ceil(batch_size.max(1)).saturating_mul(2).min(limits::CONCURRENCY)
        });
        let policy = Policy {
            max_retries: self.max_retries.or(retry.retries()).unwrap_or(config.max_retries),
            retry,
            has_callback: self.callback.is_some(),
            callback_retry: config.callback_retry.clone(),
            callback_attempts: config.callback_attempts,
            move_on: self.move_on,
        };
        let plan = Plan {
            handler: layered(call, self.layers.into()),
            callback: self.callback,
            concurrency: self.concurrency.or(global).unwrap_or(config.concurrency.max(for_tenants)),
            batch_size,
            batch_wait,
            runs: self.runs,
            timeout: self.timeout.unwrap_or(config.handler_timeout),
            retention: self.retention.or(config.chosen_retention()),
            limits: self.limits,
            policy,
            since: self.since.map(Micros::nearest),
            slots: None,
        };

        let wildcard = self.pattern.as_deref().map(Wildcard::parse).transpose()?;
        limits::check_name("group name", &self.group)?;
        plan.policy.retry.check()?;
        self.limits.group.check("global")?;
        self.limits.tenant.check("tenant")?;
        if self.runs && self.limits != GroupLimits::default() {
            return Err(Error::invalid(
                "many_per_key cannot be combined with a rate limit, or a global or tenant concurrency",
            ));
        }
        check_count("the concurrency", plan.concurrency, 1..=limits::CONCURRENCY)?;
        check_count("the batch size", batch_size, 1..=limits::BATCH_SIZE)?;
        check_duration("the batch wait", batch_wait, Duration::ZERO)?;
        check_duration("the timeout", plan.timeout, MILLISECOND)?;
        check_duration("the retention", plan.retention.unwrap_or_default(), Duration::ZERO)?;

        if let Some(wildcard) = wildcard {
            let (group, takes_backlog) = (self.group, self.takes_backlog);
            let Plan { retention, since, .. } = plan;
            let pattern =
                Pattern { wildcard, group, retention, since, takes_backlog, removed: false };
            return self.subscriptions.add_matching(pattern, plan, self.replace).await;
        }
        let request = Request {
            topic: self.topic.checked()?.into(),
            group: self.group,
            plan: Arc::new(plan),
            replace: self.replace,
        };
        self.subscriptions.add(request).await
    }
}

impl<T> fmt::Debug for SubscribeBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("SubscribeBuilder");
        match &self.pattern {
            Some(pattern) => debug.field("pattern", pattern),
            None => debug.field("topic", &self.topic),
        };
        debug.field("group", &self.group).finish_non_exhaustive()
    }
}
