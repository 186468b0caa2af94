//! Deleting done and closed messages past their retention, in small batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::consume::Instance;
use crate::store::{self, Store};

const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;
/// So that a process that lives for less than the interval still does its part.
const FIRST_AFTER: Duration = Duration::from_secs(1);

pub(super) async fn run(instance: Arc<Instance>) {
    let (store, interval) = (&instance.store, instance.config.purge_interval);
    let runner = instance.monitor.runner("purge", "");
    let mut swept_to = None;
    sleep(FIRST_AFTER.min(interval)).await;
    loop {
        runner.attempt(purge(store)).await;
        runner.attempt(store.forget_old()).await;
        runner.attempt(store.finish_removals()).await;
        if let Some(next) = runner.attempt(store.sweep_keys(swept_to.as_ref())).await {
            swept_to = next;
        }
        sleep(interval).await;
    }
}

/// Takes the groups in turn, so that a huge one does not keep the others waiting.
async fn purge(store: &Store) -> store::Result<()> {
    let mut lanes = VecDeque::from(store.purgeable().await?);
    while let Some(lane) = lanes.pop_front() {
        lanes.extend(store.purge(lane, BATCH_ROWS, BATCH_BYTES).await?);
    }
    Ok(())
}
