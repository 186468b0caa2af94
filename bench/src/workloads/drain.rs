//! Consumers start on a backlog, and the clock runs until the last message is settled.

use anyhow::Result;

use super::{Contender, MESSAGES, Workload};
use crate::designs::Kind;
use crate::report::{Figures, rate};
use crate::trial::Trial;

pub const BACKLOG: usize = 200_000;

pub fn workload() -> Workload {
    Workload::new("drain", "a backlog, at concurrency 32", BACKLOG)
        .with(plain("library").versus("bare", 0.9).versus("per-row", 12.0))
        .with(Contender::new("bare", |trial| run(trial, Kind::BARE)))
        .with(Contender::new("per-row", |trial| run(trial, Kind::PER_ROW)).slow())
}

/// The library's drain, which is also the baseline of its other features.
pub fn plain(name: &'static str) -> Contender {
    Contender::new(name, |trial| run(trial, Kind::LIBRARY))
}

async fn run(trial: Trial, kind: Kind) -> Result<Figures> {
    let design = kind.open(&trial.database).await?;
    trial.fill(&*design).await?;
    let time = trial.drain(&*design).await?;
    Ok(rate(trial.size.messages, time, MESSAGES))
}
