//! A drain whose handlers each commit one insert through `message.begin()`.

use anyhow::Result;
use reliable_mq::Config;

use super::{Contender, TRANSACTIONS, Workload, flow};
use crate::designs::{CONCURRENCY, Library, TOPIC};
use crate::order::Order;
use crate::report::{Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

pub fn workload() -> Workload {
    let about = "32 handlers that each commit one insert with the settle";
    Workload::new("exactly-once", about, 20_000)
        .with(Contender::new("library", run).versus("no-queue", 0.7))
        .with(flow::no_queue(CONCURRENCY))
}

async fn run(trial: Trial) -> Result<Figures> {
    let messages = trial.size.messages;
    Order::create_table(&mut trial.database.connect().await?).await?;
    let library = Library::connect(&trial.database.url, CONCURRENCY, Config::default()).await?;
    trial.fill(&library).await?;

    let tally = Tally::new(messages);
    let count = tally.handler();
    let clock = trial.start_clock().await?;
    library
        .queue
        .subscribe(&TOPIC)
        .concurrency(CONCURRENCY)
        .handle(move |message| async move {
            count(&message.payload);
            let mut tx = message.begin().await?;
            message.payload.insert(&mut tx).await?;
            tx.commit().await?;
            Ok(())
        })
        .await?;
    tally.finish(&[&library]).await?;
    let time = clock.until_settled(&library, messages).await?;
    trial.check_orders().await?;
    Ok(rate(messages, time, TRANSACTIONS))
}
