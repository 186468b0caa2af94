//! Consumers start on a backlog, and the clock runs until the last message is settled.

use anyhow::Result;

use super::{Contender, MESSAGES, WIDE_BACKLOG, Workload};
use crate::cost::Meter;
use crate::designs::Kind;
use crate::figures::{Figures, rate};
use crate::trial::Trial;

pub const BACKLOG: usize = 200_000;

pub fn workload() -> Workload {
    let library = metered("library", Kind::LIBRARY).titled("reliable-mq");
    Workload::new("drain", "a backlog, at concurrency 32, with the cost of each message", BACKLOG)
        .with(library.versus("bare", 0.9).versus("per-row", 12.0).versus_peers(3.0))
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
