//! A drain in which each group gets every message. Making the copies is on the clock.

use anyhow::Result;

use super::{Contender, Workload, drain};
use crate::designs::{CONCURRENCY, Library, TOPIC};
use crate::figures::{Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

pub fn workload() -> Workload {
    Workload::new("groups", "a drain by three groups, and by 200", 100_000)
        .with(Contender::new("three-groups", |trial| run(trial, 3)).versus("drain", 0.6))
        .with(Contender::new("200-groups", |trial| run(trial, 200)).versus("drain", 0.5).share(100))
        .with(drain::plain("drain"))
}

async fn run(trial: Trial, groups: usize) -> Result<Figures> {
    let messages = trial.size.messages;
    let deliveries = messages * groups;
    let names: Vec<_> = (0..groups).map(|index| format!("group-{index}")).collect();
    let library = Library::open(&trial.database).await?;
    library.queue.declare(&TOPIC, names.iter().map(String::as_str)).await?;
    trial.fill(&library).await?;

    let tally = Tally::new(deliveries);
    let clock = trial.start_clock().await?;
    for (index, group) in names.into_iter().enumerate() {
        let tally = tally.clone();
        library
            .queue
            .subscribe(&TOPIC)
            .group(group)
            .concurrency(CONCURRENCY)
            .handle(move |message| async move {
                tally.record(index * messages + message.payload.number);
                Ok(())
            })
            .await?;
    }
    tally.finish(&[&library]).await?;
    let time = clock.until_settled(&library, deliveries).await?;
    Ok(rate(deliveries, time, "deliveries/s"))
}
