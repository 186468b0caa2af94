//! Feeding a broker queue into a topic.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lapin::message::Delivery;

use super::delivery;
use super::listen::{Listener, PREFETCH, Sink};
use crate::limits::check_count;
use crate::rabbitmq::outbound::wire::check_short;
use crate::rabbitmq::receipts::receipt::Request;
use crate::rabbitmq::receipts::report;
use crate::rabbitmq::shared::Shared;
use crate::store::TopicGroup;
use crate::{Error, Raw, Sent, Topic, Tx};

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
        let rejects = shared.broker.topology.dead_letters_from(&queue);
        Self { shared, queue, topic: topic.to_owned(), prefetch: PREFETCH, rejects, reporter: None }
    }

    /// How many deliveries may be in memory, unacknowledged. The default is 1,000.
    pub fn prefetch(self, prefetch: u16) -> Self {
        Self { prefetch, ..self }
    }

    /// Says that the queue has a dead-letter exchange which the bridge's topology does not show.
    ///
    /// A delivery that cannot be stored is then rejected to it. Without one the broker would drop
    /// that delivery, so the bridge keeps it as a dead letter of its own.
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
        let sink = Feed { shared: shared.clone(), topic, reporter };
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
}

impl Feed {
    /// A refused input leaves the transaction usable, so the others can then go one by one.
    async fn send(
        &self,
        tx: &mut Tx,
        deliveries: &[Delivery],
    ) -> Result<Vec<Result<Sent, String>>, Error> {
        let Self { shared, topic, .. } = self;
        match shared.queue.send_all(tx, topic, deliveries.iter().map(delivery::message)).await {
            Err(Error::InvalidInput(_)) => {}
            all => return Ok(all?.into_iter().map(Ok).collect()),
        }
        let mut results = Vec::new();
        for delivery in deliveries {
            match shared.queue.send_all(tx, topic, [delivery::message(delivery)]).await {
                Err(Error::InvalidInput(reason)) => {
                    results.push(Err(reason.reason().to_owned()));
                }
                one => results.extend(one?.into_iter().map(Ok)),
            }
        }
        Ok(results)
    }
}

#[async_trait]
impl Sink for Feed {
    async fn store(&self, deliveries: &[Delivery]) -> Result<Vec<Option<String>>, Error> {
        let mut tx = self.shared.queue.begin().await?;
        let results = self.send(&mut tx, deliveries).await?;
        if let Some(topic_group) = &self.reporter {
            let topic = self.shared.receipts().topic;
            let (mut requests, mut refusals) = (Vec::new(), Vec::new());
            for (delivery, result) in deliveries.iter().zip(&results) {
                let Some(request) = Request::of(delivery) else { continue };
                match result {
                    Ok(sent) => requests.push(request.for_message(sent)),
                    Err(reason) => refusals.push((topic.clone(), report::refusal(request, reason))),
                }
            }
            self.shared.store.owe_receipts(&mut tx, topic_group, &topic, requests).await?;
            self.shared.store.post(&mut tx, &refusals).await?;
        }
        tx.commit().await?;
        Ok(results.into_iter().map(Result::err).collect())
    }
}
