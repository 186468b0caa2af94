//! Feeding a broker queue into a topic.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lapin::message::Delivery;
use sqlx::MySqlConnection;

use super::batch::Batch;
use super::listen::{Listener, PREFETCH, Sink};
use super::turn::Turn;
use crate::limits::check_count;
use crate::rabbitmq::outbound::wire::check_short;
use crate::rabbitmq::receipts::receipt::Request;
use crate::rabbitmq::receipts::report;
use crate::rabbitmq::shared::Shared;
use crate::store::bridge::{FeedWrites, TopicGroup};
use crate::{Error, Raw, Sent, Topic};

/// The options for feeding a broker queue into a topic. `.await` it.
///
/// # Errors
///
/// [`Error::InvalidInput`] for a bad name or prefetch, and [`Error::ShutDown`] once the bridge is.
#[derive(Debug)]
#[must_use = "nothing is consumed until this is awaited"]
pub struct FeedBuilder {
    shared: Arc<Shared>,
    queue: String,
    topic: String,
    prefetch: u16,
    rejects: bool,
    reporter: Option<String>,
}

impl FeedBuilder {
    pub(crate) fn new(shared: Arc<Shared>, queue: String, topic: &str) -> Self {
        Self {
            shared,
            queue,
            topic: topic.to_owned(),
            prefetch: PREFETCH,
            rejects: false,
            reporter: None,
        }
    }

    /// How many deliveries may be in memory, unacknowledged. The default is 1,000.
    pub fn prefetch(self, prefetch: u16) -> Self {
        Self { prefetch, ..self }
    }

    /// Rejects a delivery that cannot be stored, so that the queue's dead-letter exchange gets it.
    ///
    /// The bridge first keeps it as a dead letter of its own, as it does without this option.
    pub fn assume_dead_letter_exchange(self) -> Self {
        Self { rejects: true, ..self }
    }

    /// Tells senders that ask for receipts when this group is done with a message, or gives up.
    pub fn receipts_from(self, group: impl Into<String>) -> Self {
        Self { reporter: Some(group.into()), ..self }
    }

    async fn start(self) -> Result<(), Error> {
        let Self { shared, queue, prefetch, rejects, .. } = self;
        shared.check_running()?;
        check_short("queue name", &queue, 1)?;
        check_count("the prefetch", prefetch.into(), 1..=u16::MAX.into())?;
        let topic = Topic::parse(&self.topic)?;
        let reporter = self.reporter.map(|group| TopicGroup { topic: self.topic, group });
        if let Some(TopicGroup { group, .. }) = &reporter {
            shared.queue.declare(&topic, [group]).await?;
            report::start(&shared).await?;
        }
        if shared.broker.topology.has_bindings() {
            // Its connection puts back the bindings of an exchange that was deleted.
            shared.publisher();
        }
        let turn = Turn::new(shared.clone(), &queue, topic.name());
        let sink = Feed { shared: shared.clone(), topic, reporter, turn };
        Listener { shared, queue, prefetch, rejects, sink }.start().await.map(drop)
    }
}

impl IntoFuture for FeedBuilder {
    type Output = Result<(), Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

struct Feed {
    shared: Arc<Shared>,
    topic: Topic<Raw>,
    reporter: Option<TopicGroup>,
    turn: Turn,
}

#[async_trait]
impl Sink for Feed {
    async fn store(&self, deliveries: &[Delivery]) -> Result<Vec<Option<String>>, Error> {
        let batch = Batch::new(&self.shared, &self.topic, deliveries);
        let results = self.turn.commit(&Writes { feed: self, deliveries, batch }).await?;
        Ok(results.into_iter().map(Result::err).collect())
    }

    fn turn(&self) -> Option<&Turn> {
        Some(&self.turn)
    }
}

/// The messages of a batch, and the receipts that they owe.
struct Writes<'a> {
    feed: &'a Feed,
    deliveries: &'a [Delivery],
    batch: Batch<'a>,
}

#[async_trait]
impl FeedWrites for Writes<'_> {
    type Output = Vec<Result<Sent, String>>;

    async fn write(&self, conn: &mut MySqlConnection) -> Result<Self::Output, Error> {
        let results = self.batch.send(conn).await?;
        if let Some(reporter) = &self.feed.reporter {
            self.answer(conn, reporter, &results).await?;
        }
        Ok(results)
    }
}

impl Writes<'_> {
    /// A delivery that asks for a receipt is either owed one by the group, or reported dead at once.
    async fn answer(
        &self,
        conn: &mut MySqlConnection,
        reporter: &TopicGroup,
        results: &[Result<Sent, String>],
    ) -> Result<(), Error> {
        let asked: Vec<_> = (self.deliveries.iter().zip(results))
            .filter_map(|(delivery, result)| Some((Request::of(delivery)?, result)))
            .collect();
        if asked.is_empty() {
            return Ok(());
        }
        let (store, topic) = (&self.feed.shared.store, self.feed.shared.receipts().topic);
        let group = store.reporting_group(conn, reporter).await?;
        let (mut owed, mut deaths) = (Vec::new(), Vec::new());
        for (request, result) in asked {
            let reason = match result {
                Ok(sent) if group.is_some() => {
                    owed.push(request.for_message(sent));
                    continue;
                }
                Ok(_) => format!("the consumer has removed its group {:?}", reporter.group),
                Err(reason) => format!("the consumer cannot store it: {reason}"),
            };
            deaths.push((topic.clone(), report::death(request, &reason)));
        }
        if let Some(group) = group {
            store.owe_receipts(conn, group, &topic, owed).await?;
        }
        Ok(store.post(conn, &deaths).await?)
    }
}
