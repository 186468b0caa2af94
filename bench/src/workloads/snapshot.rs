//! A drain while a transaction keeps an old snapshot, as a backup does, so InnoDB purges nothing.

use anyhow::Result;
use sqlx::Executor;

use super::{Contender, MESSAGES, WIDE_BACKLOG, Workload, drain};
use crate::designs::Kind;
use crate::figures::{Figures, rate};
use crate::trial::Trial;

const SNAPSHOT: &str = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
    START TRANSACTION WITH CONSISTENT SNAPSHOT";

pub fn workload() -> Workload {
    let contender = |name, kind| Contender::new(name, move |trial| run(trial, kind));
    Workload::new("snapshot", "a drain while a consistent snapshot is held open", WIDE_BACKLOG)
        .with(contender("library", Kind::LIBRARY).versus("no-snapshot", None).versus("bare", None))
        .with(contender("bare", Kind::BARE))
        .with(drain::plain("no-snapshot"))
}

async fn run(trial: Trial, kind: Kind) -> Result<Figures> {
    let design = kind.open(&trial.database).await?;
    trial.fill(&*design).await?;
    let mut reader = trial.database.connect().await?;
    reader.execute(SNAPSHOT).await?;
    let time = trial.drain(&*design).await?;
    // It fails if the connection, and so the snapshot, was lost on the way.
    reader.execute("COMMIT").await?;
    Ok(rate(trial.size.messages, time, MESSAGES))
}
