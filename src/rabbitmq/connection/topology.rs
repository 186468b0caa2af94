//! The exchanges, queues and bindings that a bridge declares.

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, ExchangeKind};

use crate::Error;
use crate::rabbitmq::outbound::wire::check_short;
use crate::wildcard::Wildcard;

/// RabbitMQ 4 drops a message after 20 deliveries, and 3 does not know -1 as "no limit".
const NO_DELIVERY_LIMIT: i32 = i32::MAX;

/// What a bridge declares on each of its connections. All of it is durable.
///
/// An empty topology declares nothing, for a broker that someone else has set up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Topology {
    exchanges: Vec<Exchange>,
    queues: Vec<BrokerQueue>,
}

/// An exchange to declare.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Exchange {
    name: String,
    kind: ExchangeKind,
    alternate: Option<(String, String)>,
}

/// A queue of the broker to declare, with its bindings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct BrokerQueue {
    name: String,
    quorum: bool,
    bindings: Vec<(String, String)>,
    dead_letter: Option<[String; 3]>,
    single_consumer: bool,
}

impl Exchange {
    /// Routes to the queues that are bound with exactly the routing key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self { name: name.into(), kind: ExchangeKind::Direct, alternate: None }
    }

    /// Routes to the queues whose pattern matches the routing key.
    pub fn topic(name: impl Into<String>) -> Self {
        Self { kind: ExchangeKind::Topic, ..Self::direct(name) }
    }

    /// Routes to every bound queue.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self { kind: ExchangeKind::Fanout, ..Self::direct(name) }
    }

    /// Passes what it cannot route to a fanout `exchange` with one quorum `queue`, and declares both.
    ///
    /// The broker then confirms an unroutable message, so collect that queue's dead letters.
    pub fn alternate(self, exchange: impl Into<String>, queue: impl Into<String>) -> Self {
        Self { alternate: Some((exchange.into(), queue.into())), ..self }
    }
}

impl BrokerQueue {
    /// A replicated queue.
    pub fn quorum(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            quorum: true,
            bindings: Vec::new(),
            dead_letter: None,
            single_consumer: false,
        }
    }

    /// A queue on one node.
    pub fn classic(name: impl Into<String>) -> Self {
        Self { quorum: false, ..Self::quorum(name) }
    }

    /// Binds the queue to an exchange. It can be called many times.
    pub fn bind(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.bindings.push((exchange.into(), routing_key.into()));
        self
    }

    /// Sends rejected messages through a direct `exchange` to a `queue` of this kind, and declares both.
    pub fn dead_letter(
        self,
        exchange: impl Into<String>,
        queue: impl Into<String>,
        routing_key: impl Into<String>,
    ) -> Self {
        Self { dead_letter: Some([exchange.into(), queue.into(), routing_key.into()]), ..self }
    }

    /// Has the broker deliver to one consumer at a time. The feeds of one database keep the order
    /// without it, so it is for a queue that has other consumers too.
    pub fn single_active_consumer(self) -> Self {
        Self { single_consumer: true, ..self }
    }

    fn arguments(&self) -> FieldTable {
        let mut texts = vec![("x-queue-type", if self.quorum { "quorum" } else { "classic" })];
        if let Some([exchange, _, key]) = &self.dead_letter {
            texts.extend([
                ("x-dead-letter-exchange", &**exchange),
                ("x-dead-letter-routing-key", key),
            ]);
            if self.quorum {
                // By default a quorum queue may lose what it dead-letters. The cure needs both.
                texts.extend([
                    ("x-dead-letter-strategy", "at-least-once"),
                    ("x-overflow", "reject-publish"),
                ]);
            }
        }
        let mut arguments = table(texts);
        if self.single_consumer {
            arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
        }
        if self.quorum && self.dead_letter.is_none() {
            arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(NO_DELIVERY_LIMIT));
        }
        arguments
    }
}

impl Topology {
    /// Declares nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an exchange.
    pub fn exchange(mut self, exchange: Exchange) -> Self {
        if let Some((name, queue)) = &exchange.alternate {
            self = self.exchange(Exchange::fanout(name));
            self = self.queue(BrokerQueue::quorum(queue).bind(name, ""));
        }
        self.exchanges.push(exchange);
        self
    }

    /// Adds a queue.
    pub fn queue(mut self, queue: BrokerQueue) -> Self {
        if let Some([exchange, name, key]) = &queue.dead_letter {
            let target = BrokerQueue { quorum: queue.quorum, ..BrokerQueue::quorum(name) };
            self = self.exchange(Exchange::direct(exchange)).queue(target.bind(exchange, key));
        }
        self.queues.push(queue);
        self
    }

    /// If so, it is of a kind that routes by the key alone.
    pub(crate) fn declares(&self, exchange: &str) -> bool {
        self.exchanges.iter().any(|each| each.name == exchange)
    }

    pub(crate) fn has_bindings(&self) -> bool {
        self.queues.iter().any(|queue| !queue.bindings.is_empty())
    }

    /// Whether declaring it again could give this exchange and key a route.
    pub(crate) fn could_route(&self, exchange: &str, key: &str) -> bool {
        let routes = |queue: &BrokerQueue| match exchange {
            "" => queue.name == key,
            _ => queue.bindings.iter().any(|(from, _)| from == exchange),
        };
        self.declares(exchange) || self.queues.iter().any(routes)
    }

    /// The queue, exchange and key of each of its bindings that must route this exchange and key.
    pub(crate) fn bindings_for<'a>(
        &'a self,
        exchange: &'a str,
        key: &'a str,
    ) -> impl Iterator<Item = [&'a str; 3]> {
        let kind = self.exchanges.iter().find(|each| each.name == exchange).map(|each| &each.kind);
        let routes = move |bound: &str| match kind {
            Some(ExchangeKind::Direct) => bound == key,
            Some(ExchangeKind::Topic) => Wildcard(bound.into()).matches(key),
            Some(ExchangeKind::Fanout) => true,
            _ => false,
        };
        let all = self.queues.iter().flat_map(|queue| {
            queue.bindings.iter().map(|(from, bound)| [&*queue.name, from, bound])
        });
        all.filter(move |[_, from, bound]| *from == exchange && routes(bound))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        for exchange in &self.exchanges {
            check_short("exchange name", &exchange.name, 1)?;
        }
        for queue in &self.queues {
            check_short("queue name", &queue.name, 1)?;
            for (exchange, key) in &queue.bindings {
                check_short("exchange name", exchange, 1)?;
                check_short("routing key", key, 0)?;
            }
        }
        Ok(())
    }

    pub(crate) async fn declare(&self, channel: &Channel) -> lapin::Result<()> {
        // `check` has seen to the lengths.
        let short = |name: &String| ShortString::truncated(name);
        for Exchange { name, kind, alternate } in &self.exchanges {
            let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
            let arguments =
                table(alternate.iter().map(|(name, _)| ("alternate-exchange", &**name)));
            channel.exchange_declare(short(name), kind.clone(), options, arguments).await?;
        }
        for queue in &self.queues {
            let name = short(&queue.name);
            channel
                .queue_declare(name.clone(), QueueDeclareOptions::durable(), queue.arguments())
                .await?;
            for (exchange, key) in &queue.bindings {
                let (options, arguments) = Default::default();
                channel
                    .queue_bind(name.clone(), short(exchange), short(key), options, arguments)
                    .await?;
            }
        }
        Ok(())
    }
}

fn table<'a>(texts: impl IntoIterator<Item = (&'static str, &'a str)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in texts {
        table.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    table
}
