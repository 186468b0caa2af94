//! At the pace of the heartbeat: writing statistics, and noticing groups that were removed.

use std::sync::Arc;

use crate::consume::{Instance, Subscriptions};
use crate::store::{self, GroupId};

pub(super) async fn run(subscriptions: Arc<Subscriptions>) {
    let instance = &subscriptions.instance;
    let runner = instance.monitor.runner("statistics", "");
    loop {
        tokio::time::sleep(instance.config.heartbeat()).await;
        runner.attempt(flush(instance)).await;
        let by_group = subscriptions.by_group();
        let groups: Vec<GroupId> = by_group.keys().copied().collect();
        let removed = runner.attempt(instance.store.removed_groups(&groups)).await;
        for subscription in removed.iter().flatten().filter_map(|group| by_group.get(group)) {
            subscriptions.end_removed(subscription);
        }
    }
}

/// Counts that cannot be written are dropped, which is why the statistics are approximate.
pub(super) async fn flush(instance: &Instance) -> store::Result<()> {
    let tallies = instance.meters.take();
    if tallies.is_empty() { Ok(()) } else { instance.store.add_tallies(&tallies).await }
}
