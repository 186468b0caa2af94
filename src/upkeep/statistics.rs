//! Writing statistics, and logging dead letters.

use std::sync::Arc;

use tokio::time::sleep;

use crate::instance::Instance;
use crate::runner::Task;
use crate::store::{self, Standing};

pub(super) struct Statistics(pub(super) Arc<Instance>);

impl Task for Statistics {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        self.0.meters.flush_logs();
        write_tallies(&self.0).await
    }

    async fn wait(&mut self) {
        sleep(super::pace(&self.0)).await;
    }
}

/// Counts that cannot be written are dropped, which is why the statistics are approximate.
pub(super) async fn write_tallies(instance: &Instance) -> store::Result<()> {
    let tallies = instance.meters.take();
    if tallies.is_empty() {
        return Ok(());
    }
    let groups: Vec<_> = tallies.iter().map(|(group, _)| group).collect();
    let standings = instance.store.standings(&groups).await?;
    let current = tallies.iter().zip(standings).filter(|(_, it)| *it == Standing::Current);
    let tallies: Vec<_> = current.map(|((group, tally), _)| (group.id, *tally)).collect();
    if tallies.is_empty() { Ok(()) } else { instance.store.add_tallies(&tallies).await }
}
