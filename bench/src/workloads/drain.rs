//! Consumers start on a backlog, and the clock runs until the last message is settled.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Contender, MESSAGES, WIDE_BACKLOG, Workload};
use crate::cost::Meter;
use crate::designs::{CONCURRENCY, Kind, Library, TOPIC};
use crate::figures::{Figures, rate};
use crate::tally::{LONGEST_STALL, Tally};
use crate::trial::Trial;

pub const BACKLOG: usize = 200_000;
/// More than an instance can have handled and not yet settled.
const UNSETTLED: u64 = 20_000;

pub fn workload() -> Workload {
    let library = metered("library", Kind::LIBRARY).titled("reliable-mq");
    let deleting =
        Contender::new("retention-0", without_history).titled("reliable-mq, retention(0)");
    Workload::new("drain", "a backlog, at concurrency 32, with the cost of each message", BACKLOG)
        .with(library.versus("bare", 0.9).versus("per-row", 12.0).versus_peers(3.0))
        .with(deleting.versus("library", None).versus_peers(3.0))
        .with(metered("bare", Kind::BARE).titled("Bare SQL, with no library"))
        .with(metered("per-row", Kind::PER_ROW).titled("The per-row design").share(10))
}

pub fn large() -> Workload {
    Workload::new("large-table", "a backlog ten times the usual size", 10 * WIDE_BACKLOG)
        .with(metered("large", Kind::LIBRARY).versus("usual", None))
        .with(metered("usual", Kind::LIBRARY).share(10))
}

/// The library's drain, which is also the baseline of its other features.
pub fn plain(name: &str) -> Contender {
    contender(name, Kind::LIBRARY)
}

pub fn contender(name: &str, kind: Kind) -> Contender {
    Contender::new(name, move |trial| async move {
        let mut figures = run(trial, kind).await?;
        figures.retain(|figure| !figure.aside);
        Ok(figures)
    })
}

/// Also reports what each message costs.
pub fn metered(name: &str, kind: Kind) -> Contender {
    Contender::new(name, move |trial| run(trial, kind))
}

async fn run(trial: Trial, kind: Kind) -> Result<Figures> {
    let messages = trial.size.messages;
    let design = kind.open(&trial.database).await?;
    trial.fill(&*design).await?;
    let meter = Meter::start(&trial.database).await?;
    let clock = trial.handle_all(&*design).await?;
    // Before the check, which reads every row.
    let costs = meter.stop(messages).await?;
    let time = clock.until_settled(&*design, messages).await?;
    Ok([rate(messages, time, MESSAGES), costs].concat())
}

/// A deleted row leaves no time of its settle, so this polls for the end, among the newest rows.
async fn without_history(trial: Trial) -> Result<Figures> {
    let messages = trial.size.messages;
    let library = Library::open(&trial.database).await?;
    trial.fill(&library).await?;
    let newest = sqlx::query_scalar("SELECT MAX(id) FROM mq_message");
    let newest: u64 = newest.fetch_one(&library.pool).await?;
    let has_unsettled = async |after: u64| {
        let sql = "SELECT id FROM mq_message FORCE INDEX (PRIMARY)
            WHERE id > ? AND status <> 2 ORDER BY id DESC LIMIT 1";
        anyhow::Ok(sqlx::query(sql).bind(after).fetch_optional(&library.pool).await?.is_some())
    };

    let (tally, start) = (Tally::new(messages), Instant::now());
    let count = tally.handler();
    let subscription = library.queue.subscribe(&TOPIC).concurrency(CONCURRENCY);
    subscription
        .retention(Duration::ZERO)
        .handle(move |message| async move {
            count(&message.payload);
            Ok(())
        })
        .await?;
    tally.wait().await?;
    let handled = start.elapsed();
    let mut time = handled;
    while has_unsettled(newest.saturating_sub(UNSETTLED)).await? {
        ensure!(time < handled + LONGEST_STALL, "some messages were not settled");
        tokio::time::sleep(Duration::from_millis(2)).await;
        time = start.elapsed();
    }
    ensure!(!has_unsettled(0).await?, "an older message was not settled");
    tally.finish(&[&library]).await?;
    Ok(rate(messages, time, MESSAGES))
}
