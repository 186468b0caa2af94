//! A drain of messages that take some ordering keys in turn.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use reliable_mq::Message;

use super::{Contender, MESSAGES, TRANSACTIONS, Workload, drain};
use crate::designs::{Design, Handler, Keys, Library, TOPIC};
use crate::figures::{Figures, rate};
use crate::order::Order;
use crate::tally::Tally;
use crate::trial::Trial;

pub fn workload() -> Workload {
    Workload::new("ordered", "a drain over 1,000 ordering keys", 100_000)
        .with(contender("ordered", 1_000).versus("drain", 0.4))
        .with(drain::plain("drain"))
}

pub fn one_key() -> Workload {
    Workload::new("one-key", "a drain of one ordering key, a message a call", 3_000)
        .with(contender("one-key", 1).versus("single-commits", 0.8))
        .with(Contender::new("single-commits", single_commits))
}

pub fn runs() -> Workload {
    let one_key = Contender::new("runs", |trial| run(trial, 1, Some(1_000)));
    Workload::new("ordered-runs", "a drain of one ordering key, in runs of 1,000", 100_000)
        .with(one_key.versus("drain", 0.3))
        .with(drain::plain("drain"))
}

pub fn sweep() -> Workload {
    // Few keys allow few handlers at once, and so get fewer messages.
    let points =
        [(1, 200), (10, 40), (100, 10), (1_000, 4), (100_000, 1)].map(|(keys, divisor)| {
            contender(&keys.to_string(), keys).share(divisor).versus("drain", None)
        });
    Workload::new("ordering-keys", "a drain over 1 to 100,000 ordering keys", 100_000)
        .with_all(points)
        .with(drain::plain("drain").share(2))
}

fn contender(name: &str, keys: usize) -> Contender {
    Contender::new(name, move |trial| run(trial, keys, None))
}

/// One connection commits one small insert after another.
async fn single_commits(trial: Trial) -> Result<Figures> {
    let mut connection = trial.database.connect().await?;
    Order::create_table(&mut connection).await?;
    trial.database.rest().await?;
    let start = Instant::now();
    for number in 0..trial.size.messages {
        Order::numbered(number).insert(&mut connection).await?;
    }
    let time = start.elapsed();
    trial.check_orders().await?;
    Ok(rate(trial.size.messages, time, TRANSACTIONS))
}

async fn run(trial: Trial, keys: usize, runs_of: Option<usize>) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    let library = library.with_keys(Keys::Ordering(keys));
    trial.fill(&library).await?;

    let tally = Tally::new(messages);
    let expected: Vec<_> = (0..keys).map(AtomicUsize::new).collect();
    let misplaced = Arc::new(AtomicUsize::new(0));
    let (count, mistakes) = (tally.handler(), misplaced.clone());
    let handler: Handler = Arc::new(move |order| {
        let next = &expected[order.number % keys];
        if next.swap(order.number + keys, Relaxed) != order.number {
            mistakes.fetch_add(1, Relaxed);
        }
        count(order);
    });
    let clock = trial.start_clock().await?;
    if let Some(size) = runs_of {
        let subscription = library.queue.subscribe(&TOPIC).many_per_key();
        let each = move |batch: Vec<Message<Order>>| async move {
            batch.iter().for_each(|message| handler(&message.payload));
            Ok(())
        };
        subscription.handle_batch(size, Duration::ZERO, each).await?;
    } else {
        library.consume(handler).await?;
    }
    tally.finish(&[&library]).await?;
    let time = clock.until_settled(&library, messages).await?;

    let misplaced = misplaced.load(Relaxed);
    ensure!(misplaced == 0, "{misplaced} messages ran out of order");
    Ok(rate(messages, time, MESSAGES))
}
