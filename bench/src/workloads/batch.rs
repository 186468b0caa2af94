//! A drain by handlers that take many messages a call.

use std::time::Duration;

use anyhow::Result;

use super::{Contender, MESSAGES, Workload, drain};
use crate::designs::{Library, TOPIC};
use crate::figures::{Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

pub fn workload() -> Workload {
    Workload::new("batch", "a drain by 4 handlers of 500", drain::BACKLOG)
        .with(Contender::new("batch", run).versus("drain", None))
        .with(drain::plain("drain"))
}

async fn run(trial: Trial) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    trial.fill(&library).await?;

    let tally = Tally::new(messages);
    let count = tally.handler();
    let clock = trial.start_clock().await?;
    library
        .queue
        .subscribe(&TOPIC)
        .concurrency(4)
        .handle_batch(500, Duration::from_millis(10), move |batch| async move {
            batch.iter().for_each(|message| count(&message.payload));
            Ok(())
        })
        .await?;
    tally.finish(&[&library]).await?;
    let time = clock.until_settled(&library, messages).await?;
    Ok(rate(messages, time, MESSAGES))
}
