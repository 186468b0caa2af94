//! A drain of messages that take 1,000 ordering keys in turn.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};

use super::{Contender, MESSAGES, Workload, drain};
use crate::designs::{Design, Keys, Library, ORDERING_KEYS};
use crate::report::{Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

pub fn workload() -> Workload {
    Workload::new("ordered", "a drain over 1,000 ordering keys", 100_000)
        .with(Contender::new("ordered", run).versus("drain", 0.3))
        .with(drain::plain("drain"))
}

async fn run(trial: Trial) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    let library = library.with_keys(Keys::Ordering);
    trial.fill(&library).await?;

    let tally = Tally::new(messages);
    let expected: Vec<_> = (0..ORDERING_KEYS).map(AtomicUsize::new).collect();
    let misplaced = Arc::new(AtomicUsize::new(0));
    let (count, mistakes) = (tally.handler(), misplaced.clone());
    let clock = trial.start_clock().await?;
    library
        .consume(Arc::new(move |order| {
            let next = &expected[order.number % ORDERING_KEYS];
            if next.swap(order.number + ORDERING_KEYS, Relaxed) != order.number {
                mistakes.fetch_add(1, Relaxed);
            }
            count(order);
        }))
        .await?;
    tally.finish(&[&library]).await?;
    let time = clock.until_settled(&library, messages).await?;

    let misplaced = misplaced.load(Relaxed);
    ensure!(misplaced == 0, "{misplaced} messages ran out of order");
    Ok(rate(messages, time, MESSAGES))
}
