//! The stuck-message reset, and noticing that it was done to us.

use std::sync::Arc;

use tokio::time::sleep;

use super::heartbeat::Contact;
use crate::consume::{Hold, Instance, Subscriptions};
use crate::limits::fitting;
use crate::store::{self, Fence, GroupId, Stray};
use crate::throttle::Throttle;

const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;

pub(super) async fn run(subscriptions: Arc<Subscriptions>, contact: Arc<Contact>) {
    let instance = &subscriptions.instance;
    let (runner, log) = (instance.monitor.runner("stuck-message reset", ""), Throttle::default());
    let interval = instance.config.heartbeat().min(std::time::Duration::from_secs(1));
    let mut next_check = tokio::time::Instant::now();
    loop {
        sleep(interval).await;
        if next_check <= tokio::time::Instant::now() {
            next_check = tokio::time::Instant::now() + instance.config.heartbeat();
            runner.attempt(cancel_lost(instance)).await;
        }
        runner.attempt(instance.store.end_lasting_claims()).await;
        loop {
            let others = contact.is_unbroken(instance.config.stuck_timeout);
            let Some(reset) = runner.attempt(reset_once(&subscriptions, others)).await else {
                break;
            };
            if reset.messages > 0
                && let Some(repeats) = log.admit()
            {
                tracing::warn!(
                    reset.messages,
                    repeats,
                    "took back messages that nobody was working on"
                );
            }
            if !reset.more {
                break;
            }
        }
    }
}

struct Reset {
    messages: usize,
    more: bool,
}

/// Resets one batch: our own claims whose reply was lost and, if `others`, those of dead instances.
async fn reset_once(subscriptions: &Subscriptions, others: bool) -> store::Result<Reset> {
    let instance = &subscriptions.instance;
    let by_group = subscriptions.by_group();
    let groups: Vec<GroupId> = by_group.keys().copied().collect();
    let left = subscriptions.left();
    if !left.is_empty() {
        instance.release(&strays(instance, &left, false).await?.0).await?;
    }
    let (strays, more) = strays(instance, &groups, others).await?;
    let verdicts = strays.iter().filter_map(|stray| {
        Some(Hold::recover(by_group.get(&stray.group)?, stray, stray.owner != instance.id))
    });
    let messages = instance.write(verdicts.collect()).await?;
    Ok(Reset { messages, more: messages > 0 && more })
}

/// One batch, and whether there are more.
async fn strays(
    instance: &Instance,
    groups: &[GroupId],
    others: bool,
) -> store::Result<(Vec<Stray>, bool)> {
    let held: Vec<u64> = instance.tokens.iter().map(|token| *token).collect();
    let mut strays = instance.store.strays(groups, instance.id, &held, others, BATCH_ROWS).await?;
    let found = strays.len();
    // A claim may have been made since the list of tokens was taken.
    strays.retain(|stray| !instance.tokens.contains(&stray.fence.token));
    let fit = fitting(strays.iter().map(|stray| stray.bytes), BATCH_BYTES);
    let more = found == BATCH_ROWS || fit < strays.len();
    strays.truncate(fit);
    Ok((strays, more))
}

/// Cancels handlers whose messages another instance has taken.
async fn cancel_lost(instance: &Instance) -> store::Result<()> {
    let claims: Vec<Fence> = instance.long_runs.iter().map(|run| *run.key()).collect();
    for fence in instance.store.lost_claims(&claims).await? {
        if let Some(run) = instance.long_runs.get(&fence) {
            run.cancel();
        }
    }
    Ok(())
}
