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
use crate::store::{FeedWrites, TopicGroup};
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
        let Feed { shared, reporter, .. } = self.feed;
        let results = self.batch.send(conn).await?;
        if let Some(topic_group) = reporter {
            let topic = shared.receipts().topic;
            let (mut requests, mut refusals) = (Vec::new(), Vec::new());
            for (delivery, result) in self.deliveries.iter().zip(&results) {
                let Some(request) = Request::of(delivery) else { continue };
                match result {
                    Ok(sent) => requests.push(request.for_message(sent)),
                    Err(reason) => refusals.push((topic.clone(), report::refusal(request, reason))),
                }
            }
            shared.store.owe_receipts(conn, topic_group, &topic, requests).await?;
            shared.store.post(conn, &refusals).await?;
        }
        Ok(results)
    }
}
