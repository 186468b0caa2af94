//! The options for forwarding a topic to an exchange, and starting to.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::batch::{BatchPublisher, Routes};
use super::handler::{Derive, Forward, Forwarding, RoutingKey};
use super::resend;
use super::wire::check_short;
use crate::rabbitmq::receipts::track;
use crate::rabbitmq::shared::{BATCH, Shared};
use crate::rabbitmq::{Forwarder, Receipts};
use crate::store::bridge::TopicGroup;
use crate::{Decode, Encode, Error, Failure, Message, Raw, Retry, SubscribeBuilder};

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

impl<T: Decode> ForwardBuilder<T> {
    pub(crate) fn new(shared: Arc<Shared>, topic: &str, exchange: String) -> Self {
        let forward = Forward {
            topic_group: TopicGroup { topic: topic.to_owned(), group: shared.name.clone() },
            shared,
            exchange,
            routing_key: RoutingKey::Fixed(topic.to_owned()),
            body: None,
            content_type: T::PAYLOAD_TYPE.to_owned(),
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
        let route = move |payload: &T, message: &Message<Raw>| Ok(derive(payload, message));
        self.forward.routing_key = RoutingKey::Derived(from_payload(route));
        self
    }

    /// Publishes what the closure makes of the payload and its message, such as an envelope with the
    /// message's id. It must give the same each time, or a repeat would not be a duplicate.
    pub fn body_with<B: Encode>(
        mut self,
        derive: impl Fn(&T, &Message<Raw>) -> B + Send + Sync + 'static,
    ) -> Self {
        let body =
            move |payload: &T, message: &Message<Raw>| Ok(derive(payload, message).to_payload()?);
        self.forward.body = Some(from_payload(body));
        self
    }

    /// For messages with no `content-type` header. The default is `application/json`,
    /// `application/octet-stream` for [`Raw`], or a codec's [`PAYLOAD_TYPE`](Decode::PAYLOAD_TYPE).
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
        shared.adopt(topic_group.clone(), &forwarding.batches.link).await?;
        shared.publisher();
        if let Some(receipts) = receipts {
            track::start(shared, topic_group, receipts).await?;
        }
        Ok(Forwarder::new(shared.clone(), topic_group.clone(), forwarding.batches.link.clone()))
    }
}

/// Users' code that needs the decoded payload. Its panic must not fail the rest of the batch.
fn from_payload<T: Decode, U>(
    derive: impl Fn(&T, &Message<Raw>) -> Result<U, Failure> + Send + Sync + 'static,
) -> Derive<U> {
    let decoding = move |message: &Message<Raw>| match T::from_payload(message.payload.to_vec()) {
        Ok(payload) => derive(&payload, message),
        Err(error) => Err(Failure::undecodable(error)),
    };
    Box::new(move |message| {
        catch_unwind(AssertUnwindSafe(|| decoding(message)))
            .map_err(|panic| Failure::from_panic(&*panic))?
    })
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
