//! One backlog spread over many topics, with a subscription to each. Subscribing is on the clock.

use std::time::Instant;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use reliable_mq::{DEFAULT_GROUP, Topic};

use super::{Contender, MESSAGES, WIDE_BACKLOG, Workload};
use crate::designs::{CONCURRENCY, Library, PRODUCERS};
use crate::figures::{Figure, Figures, millis, rate};
use crate::order::Order;
use crate::seed;
use crate::tally::Tally;
use crate::trial::Trial;

pub fn workload() -> Workload {
    let point = |count: usize| Contender::new(&count.to_string(), move |trial| run(trial, count));
    Workload::new("topics", "a drain over 1 to 1,000 topics", WIDE_BACKLOG)
        .with(point(1))
        .with_all([10, 100, 1_000].map(|count| point(count).versus("1", None)))
}

async fn run(trial: Trial, count: usize) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    let topics = (0..count).map(|number| Topic::<Order>::parse(format!("topic.{number}")));
    let topics: Vec<_> = topics.collect::<Result<_, _>>()?;
    for topic in &topics {
        library.queue.declare(topic, [DEFAULT_GROUP]).await?;
    }
    seed::ready(&trial, &topics.iter().map(Topic::name).collect::<Vec<_>>()).await?;
    trial.database.rest().await?;

    let tally = Tally::new(messages);
    let subscribe = |topic| {
        let count = tally.handler();
        library.queue.subscribe(topic).concurrency(CONCURRENCY).handle(move |message| async move {
            count(&message.payload);
            Ok(())
        })
    };
    let (clock, start) = (trial.start_clock().await?, Instant::now());
    stream::iter(&topics).map(Ok).try_for_each_concurrent(PRODUCERS, subscribe).await?;
    let subscribing = start.elapsed();
    tally.finish(&[&library]).await?;

    let mut figures = rate(messages, clock.until_settled(&library, messages).await?, MESSAGES);
    figures.push(Figure::aside(millis(subscribing), "ms until all had subscribed"));
    Ok(figures)
}
