//! After a drain, a new instance shortens the retention. The clock runs until the table is empty.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use reliable_mq::Config;

use super::{Contender, MESSAGES, Workload, drain};
use crate::designs::{Design, Library, TOPIC};
use crate::report::{Figures, rate};
use crate::tally::LONGEST_STALL;
use crate::trial::Trial;

/// Short, because the wait for the first purge is on the clock.
const PURGE_INTERVAL: Duration = Duration::from_millis(20);

pub fn workload() -> Workload {
    Workload::new("purge", "removing done messages", drain::BACKLOG)
        .with(Contender::new("purge", run).versus("drain", 1.0))
        .with(drain::plain("drain"))
}

async fn run(trial: Trial) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    trial.fill(&library).await?;
    let drain_time = trial.drain(&library).await?;
    trial.database.rest().await?;

    let mut config = Config::default();
    config.purge_interval = PURGE_INTERVAL;
    let purger = Library::connect(&trial.database.url, 2, config).await?;
    let mut connection = trial.database.connect().await?;
    let start = Instant::now();
    purger.queue.subscribe(&TOPIC).retention(Duration::ZERO).handle(|_| async { Ok(()) }).await?;

    // The newest row goes last, and looking from that end steps over no deleted rows.
    let newest = "SELECT id FROM mq_message FORCE INDEX (PRIMARY) ORDER BY id DESC LIMIT 1";
    let limit = LONGEST_STALL + 10 * drain_time;
    let time = loop {
        let time = start.elapsed();
        let row = sqlx::query(newest).fetch_optional(&mut connection).await?;
        if row.is_none() {
            break time;
        }
        ensure!(time < limit, "the purge did not finish in {limit:.0?}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    purger.stop().await?;
    Ok(rate(messages, time, MESSAGES))
}
