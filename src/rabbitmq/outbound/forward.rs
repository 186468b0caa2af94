//! Forwarding a topic to an exchange.

use std::any::TypeId;
use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use lapin::types::FieldTable;

use super::batch::{BatchPublisher, Routes, postpone};
use super::resend;
use super::wire::{self, JSON, Publication, check_short, short};
use crate::rabbitmq::receipts::{receipt, track};
use crate::rabbitmq::shared::{BATCH, Shared};
use crate::rabbitmq::{Forwarder, Receipts};
use crate::store::{ForwardPlan, Forwarded, TopicGroup};
use crate::{Decode, Error, Failure, Message, Raw, Retry, SubscribeBuilder};

type Derive = Box<dyn Fn(&Message<Raw>) -> Result<String, Failure> + Send + Sync>;
type Options = Box<dyn FnOnce(SubscribeBuilder<Raw>) -> SubscribeBuilder<Raw> + Send>;

/// The options for forwarding a topic. `.await` it.
///
/// # Errors
///
/// [`Error::InvalidInput`] for a name or key that AMQP does not allow, [`Error::AlreadySubscribed`] if
/// the group forwards the topic already, and [`Error::ShutDown`] once the bridge is.
#[must_use = "nothing is forwarded until this is awaited"]
pub struct ForwardBuilder<T> {
    forward: Forward,
    options: Vec<Options>,
    payload: PhantomData<fn(T)>,
}

enum RoutingKey {
    Fixed(String),
    Derived(Derive),
}

struct Forward {
    shared: Arc<Shared>,
    topic_group: TopicGroup,
    exchange: String,
    origin: String,
    routing_key: RoutingKey,
    content_type: String,
    receipts: Option<Receipts>,
}

impl<T: Decode> ForwardBuilder<T> {
    pub(crate) fn new(shared: Arc<Shared>, topic: &str, exchange: String) -> Self {
        let raw = TypeId::of::<T>() == TypeId::of::<Raw>();
        let forward = Forward {
            topic_group: TopicGroup { topic: topic.to_owned(), group: shared.name.clone() },
            origin: format!("{}/{topic}", shared.origin),
            shared,
            exchange,
            routing_key: RoutingKey::Fixed(topic.to_owned()),
            content_type: if raw { "application/octet-stream" } else { JSON }.to_owned(),
            receipts: None,
        };
        Self { forward, options: Vec::new(), payload: PhantomData }
    }

    /// One routing key for every message. The default is the topic's name.
    pub fn routing_key(mut self, key: impl Into<String>) -> Self {
        self.forward.routing_key = RoutingKey::Fixed(key.into());
        self
    }

    /// Derives each routing key from the payload and its message, with the keys and headers.
    pub fn routing_key_with(
        mut self,
        derive: impl Fn(&T, &Message<Raw>) -> String + Send + Sync + 'static,
    ) -> Self {
        let route = move |message: &Message<Raw>| match T::from_payload(message.payload.to_vec()) {
            Ok(payload) => Ok(derive(&payload, message)),
            Err(error) => Err(format!("the payload cannot be decoded: {error}").into()),
        };
        // A panic must not fail the rest of the batch.
        self.forward.routing_key = RoutingKey::Derived(Box::new(move |message| {
            catch_unwind(AssertUnwindSafe(|| route(message)))
                .map_err(|panic| Failure::from_panic(&*panic))?
        }));
        self
    }

    /// For messages with no `content-type` header. The default is `application/json`, or
    /// `application/octet-stream` for [`Raw`].
    pub fn content_type(mut self, content_type: impl Into<String>) -> Self {
        self.forward.content_type = content_type.into();
        self
    }

    /// The group that forwards. The default is the bridge's name.
    ///
    /// To forward one topic to two exchanges, give each a group.
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.forward.topic_group.group = name.into();
        self
    }

    /// The wait after the broker returns or refuses a message. The default is 1, 5, 10, 30 and 60
    /// minutes, and then the message is dead. A full queue, a missing exchange and a missing
    /// permission use no retry.
    pub fn retry(self, policy: impl Into<Retry>) -> Self {
        let policy = policy.into();
        self.subscription(|subscription| subscription.retry(policy))
    }

    /// Sets other options of the subscription that forwards, such as `on_dead_letter`.
    ///
    /// Its group is always that of [`group`](Self::group).
    pub fn subscription(
        mut self,
        options: impl FnOnce(SubscribeBuilder<Raw>) -> SubscribeBuilder<Raw> + Send + 'static,
    ) -> Self {
        self.options.push(Box::new(options));
        self
    }

    /// Asks the consumer to report on each message.
    pub fn receipts(mut self, receipts: Receipts) -> Self {
        self.forward.receipts = Some(receipts);
        self
    }

    async fn start(self) -> Result<Forwarder, Error> {
        let forward = Arc::new(self.forward);
        let Forward { shared, topic_group, receipts, .. } = &*forward;
        shared.check_running()?;
        check_short("exchange name", &forward.exchange, 0)?;
        check_short("content type", &forward.content_type, 0)?;
        if let RoutingKey::Fixed(key) = &forward.routing_key {
            check_short("routing key", key, 0)?;
        }
        if let Some(receipts) = receipts {
            receipts.check()?;
            // Their listener needs it. Failing later would leave the topic forwarded and unheard of.
            resend::start(shared).await?;
        }

        let with = |subscription, options: Options| options(subscription);
        let subscription = self.options.into_iter().fold(shared.subscribe(topic_group)?, with);
        let (timeout, callbacks) = subscription.timeout_and_callback_attempts();
        let routes = match forward.routing_key {
            RoutingKey::Fixed(_) => Routes::One,
            RoutingKey::Derived(_) => Routes::Many,
        };
        let name = format!("forwarder of {} to {:?}", topic_group.topic, forward.exchange);
        let forwarding = Arc::new(Forwarding {
            forward: forward.clone(),
            batches: BatchPublisher::new(shared, name, routes, timeout),
            plan: receipts.as_ref().map(|receipts| receipts.plan(topic_group, callbacks)),
        });
        let handler = forwarding.clone();
        let handler = move |messages| async move { handler.handle(messages).await };
        subscription
            .group(&topic_group.group)
            .handle_batch_each(BATCH, Duration::ZERO, handler)
            .await?;
        shared.adopt(topic_group.clone(), &forwarding.batches).await?;
        shared.publisher();
        if let Some(receipts) = receipts {
            track::start(shared, topic_group, receipts).await?;
        }
        Ok(Forwarder::new(shared.clone(), topic_group.clone(), forwarding.batches.link.clone()))
    }
}

/// The handler of the forwarding subscription.
struct Forwarding {
    forward: Arc<Forward>,
    batches: BatchPublisher,
    /// `None` without receipts.
    plan: Option<ForwardPlan>,
}

impl Forwarding {
    async fn handle(&self, messages: Vec<Message<Raw>>) -> Vec<Result<(), Failure>> {
        let count = messages.len();
        self.try_handle(messages).await.unwrap_or_else(|failure| vec![Err(failure); count])
    }

    async fn try_handle(
        &self,
        messages: Vec<Message<Raw>>,
    ) -> Result<Vec<Result<(), Failure>>, Failure> {
        let Self { forward, batches, plan } = self;
        let store = &forward.shared.store;
        let session =
            batches.session(messages.iter().map(|each| each.payload.len()).collect()).await?;
        let unrecorded = |error| postpone(format!("the journey cannot be recorded: {error}"));
        let ids: Vec<u64> = messages.iter().map(|message| message.id).collect();
        let mut records = HashMap::new();
        if let Some(plan) = plan {
            let found = store.record_forwarded(plan, &ids).await.map_err(unrecorded)?;
            records.extend(found.into_iter().map(|record| (record.id, record)));
        }

        let prepare = |message: Message<Raw>| forward.prepare(records.get(&message.id), message);
        let prepared: Vec<_> = messages.into_iter().map(prepare).collect();
        let outcomes = batches.publish(&session, &prepared).await;

        if let Some(receipts) = &forward.receipts {
            let sent = ids.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
            let sent: Vec<&Forwarded> = sent.filter_map(|(id, _)| records.get(id)).collect();
            store.confirm(&sent, receipts.timeout).await.map_err(unrecorded)?;
        }
        Ok(outcomes)
    }
}

impl Forward {
    fn prepare(
        &self,
        record: Option<&Forwarded>,
        message: Message<Raw>,
    ) -> Result<Publication, Failure> {
        let mut headers = FieldTable::default();
        if let (Some(receipts), Some(record)) = (&self.receipts, record) {
            receipt::request(&mut headers, &receipts.queue, record);
        }
        Ok(Publication {
            exchange: short("exchange name", &self.exchange)?,
            routing_key: match &self.routing_key {
                RoutingKey::Fixed(key) => short("routing key", key)?,
                RoutingKey::Derived(derive) => short("routing key", &derive(&message)?)?,
            },
            properties: wire::properties(&message, &self.origin, &self.content_type, headers)?,
            body: message.payload.0,
        })
    }
}

impl<T: Decode> IntoFuture for ForwardBuilder<T> {
    type Output = Result<Forwarder, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

impl<T> fmt::Debug for ForwardBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Forward { topic_group, exchange, .. } = &self.forward;
        let mut debug = f.debug_struct("ForwardBuilder");
        debug.field("topic", &topic_group.topic).field("exchange", exchange).finish_non_exhaustive()
    }
}
