//! A drain in which every tenth message fails.

use std::time::Duration;

use anyhow::Result;
use reliable_mq::{Failure, Fixed};

use super::{Contender, MESSAGES, WIDE_BACKLOG, Workload, drain};
use crate::designs::{CONCURRENCY, Library, TOPIC};
use crate::figures::{Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

const ONE_IN: usize = 10;
/// Short, because the last retry's wait is on the clock.
const RETRY_AFTER: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// It fails once, and is then done.
    Retried,
    Dead,
}

pub fn workload() -> Workload {
    let contender =
        |name, fate| Contender::new(name, move |trial| run(trial, fate)).versus("drain", None);
    Workload::new("failing", "a drain in which a tenth fails, once or for good", WIDE_BACKLOG)
        .with(contender("retried", Fate::Retried))
        .with(contender("dead", Fate::Dead))
        .with(drain::plain("drain"))
}

async fn run(trial: Trial, fate: Fate) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    trial.fill(&library).await?;

    let tally = Tally::new(messages);
    let count = tally.handler();
    let dead = if fate == Fate::Dead { messages.div_ceil(ONE_IN) } else { 0 };
    let clock = trial.start_clock().await?.with_dead(dead);
    library
        .queue
        .subscribe(&TOPIC)
        .concurrency(CONCURRENCY)
        .retry(Fixed::new(RETRY_AFTER))
        .handle(move |message| async move {
            let fails = message.payload.number.is_multiple_of(ONE_IN) && message.retry_count == 0;
            if fails && fate == Fate::Retried {
                return Err("the provider timed out".into());
            }
            count(&message.payload);
            if fails { Err(Failure::permanent("the provider refused")) } else { Ok(()) }
        })
        .await?;
    tally.finish(&[&library]).await?;
    Ok(rate(messages, clock.until_settled(&library, messages).await?, MESSAGES))
}
