//! A drain in which each of three groups gets every message. Making the copies is on the clock.

use anyhow::Result;

use super::{Contender, Workload, drain};
use crate::designs::{CONCURRENCY, Library, TOPIC};
use crate::figures::{Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

const GROUPS: [&str; 3] = ["points", "email", "audit"];

pub fn workload() -> Workload {
    Workload::new("groups", "a drain by three groups", 100_000)
        .with(Contender::new("three-groups", run).versus("drain", 0.5))
        .with(drain::plain("drain"))
}

async fn run(trial: Trial) -> Result<Figures> {
    let messages = trial.size.messages;
    let deliveries = messages * GROUPS.len();
    let library = Library::open(&trial.database).await?;
    library.queue.declare(&TOPIC, GROUPS).await?;
    trial.fill(&library).await?;

    let tally = Tally::new(deliveries);
    let clock = trial.start_clock().await?;
    for (index, group) in GROUPS.into_iter().enumerate() {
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
