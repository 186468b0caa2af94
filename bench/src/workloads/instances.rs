//! A drain by several instances. They share this process, but no connections and no state.

use std::time::Duration;

use anyhow::Result;

use super::{Contender, MESSAGES, Workload, drain};
use crate::designs::{CONCURRENCY, Design, Library, TOPIC};
use crate::report::{Figures, rate};
use crate::tally::Tally;
use crate::trial::Trial;

pub fn fast() -> Workload {
    let about = "a drain by four instances, with empty handlers";
    let workload = Workload::new("instances", about, drain::BACKLOG);
    compare(workload, Duration::ZERO, Some(0.85))
}

pub fn slow() -> Workload {
    let about = "a drain by four instances, with handlers of 50 ms";
    let workload = Workload::new("instances-slow", about, 10_000);
    compare(workload, Duration::from_millis(50), None)
}

fn compare(workload: Workload, work: Duration, target: Option<f64>) -> Workload {
    let contender = |name, count| Contender::new(name, move |trial| run(trial, count, work));
    workload.with(contender("four", 4).versus("one", target)).with(contender("one", 1))
}

async fn run(trial: Trial, count: usize, work: Duration) -> Result<Figures> {
    let messages = trial.size.messages;
    let mut instances = Vec::new();
    for _ in 0..count {
        instances.push(Library::open(&trial.database).await?);
    }
    trial.fill(&instances[0]).await?;

    let tally = Tally::new(messages);
    let clock = trial.start_clock().await?;
    for instance in &instances {
        let count = tally.handler();
        instance
            .queue
            .subscribe(&TOPIC)
            .concurrency(CONCURRENCY)
            .handle(move |message| async move {
                if !work.is_zero() {
                    tokio::time::sleep(work).await;
                }
                count(&message.payload);
                Ok(())
            })
            .await?;
    }
    let consumers: Vec<_> = instances.iter().map(|each| each as &dyn Design).collect();
    tally.finish(&consumers).await?;
    let time = clock.until_settled(consumers[0], messages).await?;
    Ok(rate(messages, time, MESSAGES))
}
