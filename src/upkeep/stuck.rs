//! The stuck-message reset: taking back claims that nobody works on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::heartbeat::Contact;
use super::liveness::Liveness;
use crate::consume::{Hold, Instance, Subscriptions};
use crate::limits::fitting;
use crate::runner::Task;
use crate::store::{self, GroupId, Heartbeat, Stray};
use crate::throttle::Throttle;

const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;

pub(super) struct Reset {
    subscriptions: Arc<Subscriptions>,
    contact: Arc<Contact>,
    liveness: Liveness,
    log: Throttle,
}

impl Task for Reset {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let written_out = self.subscriptions.instance.store.end_lasting_claims().await;
        written_out.and(self.reset().await)
    }

    async fn wait(&mut self) {
        sleep(self.subscriptions.instance.config.heartbeat().min(Duration::from_secs(1))).await;
    }
}

impl Reset {
    pub(super) fn new(subscriptions: Arc<Subscriptions>, contact: Arc<Contact>) -> Self {
        Self { subscriptions, contact, liveness: Liveness::default(), log: Throttle::default() }
    }

    /// Takes back our own claims whose reply was lost, and those of silent instances.
    async fn reset(&mut self) -> store::Result<()> {
        let (instance, all) = (self.subscriptions.instance.clone(), self.subscriptions.all());
        let (ours, timeout) = (instance.store.instance, instance.config.stuck_timeout);
        let (left, asked) = (self.subscriptions.left(), Instant::now());
        let groups: Vec<GroupId> = all.iter().map(|subscription| subscription.group.id).collect();
        let heartbeats =
            instance.store.heartbeats(&[&groups[..], &left].concat(), &held(&instance)).await?;
        let mut silent = self.liveness.silent(&heartbeats, (asked, Instant::now()), timeout);
        silent.retain(|it| it.instance != ours && self.contact.is_unbroken(timeout));
        *instance.silent.lock() = silent.iter().map(|heartbeat| heartbeat.instance).collect();
        silent.retain(|heartbeat| heartbeat.has_claims);
        if silent.is_empty() && !heartbeats.iter().any(|it| it.instance == ours && it.has_claims) {
            return Ok(());
        }

        if !left.is_empty() {
            instance.release(&strays(&instance, &left, &[]).await?.0).await?;
        }
        let by_group: HashMap<_, _> = all.iter().map(|it| (&it.group, it)).collect();
        loop {
            let (strays, more) = strays(&instance, &groups, &silent).await?;
            let verdicts = strays.iter().filter_map(|stray| {
                Some(Hold::recover(by_group.get(&stray.group)?, stray, stray.owner != ours))
            });
            let messages = instance.write(verdicts.collect()).await?;
            if let Some(repeats) = (messages > 0).then(|| self.log.admit()).flatten() {
                tracing::warn!(messages, repeats, "took back messages that nobody was working on");
            }
            if messages == 0 || !more {
                return Ok(());
            }
        }
    }
}

fn held(instance: &Instance) -> Vec<u64> {
    instance.tokens.iter().map(|token| *token).collect()
}

/// One batch, and whether there are more.
async fn strays(
    instance: &Instance,
    groups: &[GroupId],
    silent: &[Heartbeat],
) -> store::Result<(Vec<Stray>, bool)> {
    let mut strays = instance.store.strays(groups, &held(instance), silent, BATCH_ROWS).await?;
    let found = strays.len();
    // A claim may have been made since the list of tokens was taken.
    strays.retain(|stray| !instance.tokens.contains(&stray.fence.token));
    let fit = fitting(strays.iter().map(|stray| stray.bytes), BATCH_BYTES);
    let more = found == BATCH_ROWS || fit < strays.len();
    strays.truncate(fit);
    Ok((strays, more))
}
