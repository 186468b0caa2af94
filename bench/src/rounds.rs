//! Interleaves the contenders, so that a slow spell of the machine falls on all of them.

use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::database::Server;
use crate::report::Figures;
use crate::trial::{Size, Trial};
use crate::workloads::Workload;

/// Returns the figures of each round, for each contender.
pub async fn run(
    server: &Server,
    workload: &Workload,
    size: Size,
    rounds: usize,
) -> Result<Vec<Vec<Figures>>> {
    let mut stop = StopSignals::listen()?;
    let count = workload.contenders.len();
    let mut results = vec![Vec::new(); count];
    eprintln!();
    for round in 0..rounds {
        // Each round starts with another contender.
        for index in (0..count).map(|turn| (round + turn) % count) {
            let contender = &workload.contenders[index];
            let label = format!("{} {}", workload.name, contender.name);
            eprint!("[{}/{rounds}] {label} ... ", round + 1);

            let start = Instant::now();
            let database = server.create_database().await?;
            let trial = Trial { database: database.clone(), size: contender.share_of(size) };
            let outcome = tokio::select! {
                outcome = (contender.run)(trial) => outcome,
                () = stop.received() => Err(anyhow!("interrupted")),
            };
            let dropped = server.drop_database(&database).await;
            let figures = outcome.context(label)?;
            dropped?;

            eprintln!("{} (took {:.0?})", figures[0], start.elapsed());
            results[index].push(figures);
        }
    }
    Ok(results)
}

/// Caught so that the database of the current trial is still dropped.
struct StopSignals(Signal, Signal);

impl StopSignals {
    fn listen() -> Result<Self> {
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self(interrupt, signal(SignalKind::terminate())?))
    }

    async fn received(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
