//! The stuck-message reset: taking back claims that nobody works on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::heartbeat::Contact;
use super::liveness::Liveness;
use crate::chunks::fitting;
use crate::consume::{CRASHES_TO_ISOLATE, Subscriptions, release};
use crate::instance::Instance;
use crate::runner::Task;
use crate::store::{self, GroupId, Heartbeat, RunPart, Settle, Stray};
use crate::throttle::Throttle;

const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;

pub(super) struct Reset {
    subscriptions: Arc<Subscriptions>,
    contact: Arc<Contact>,
    liveness: Liveness,
    /// A message has crashed while it ran alone, so the other suspects were bystanders.
    found_culprit: bool,
    log: Throttle,
}

impl Task for Reset {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let written_out = self.subscriptions.instance.store.write_out_lasting_claims().await;
        written_out.and(self.reset().await)
    }

    async fn wait(&mut self) {
        let instance = &self.subscriptions.instance;
        // Of several databases most are idle, and those have no brief claims to write out.
        let rests = instance.database.is_some() && instance.tokens.is_empty();
        sleep(super::pace(instance).min(Duration::from_secs(if rests { 3 } else { 1 }))).await;
    }
}

impl Reset {
    pub(super) fn new(subscriptions: Arc<Subscriptions>, contact: Arc<Contact>) -> Self {
        Self {
            subscriptions,
            contact,
            liveness: Liveness::default(),
            found_culprit: false,
            log: Throttle::default(),
        }
    }

    /// Takes back our own claims whose reply was lost, and those of silent instances.
    async fn reset(&mut self) -> store::Result<()> {
        let (instance, all) = (self.subscriptions.instance.clone(), self.subscriptions.all());
        let (ours, timeout) = (instance.store.instance, instance.config.stuck_timeout);
        let (left, asked) = (self.subscriptions.left(), Instant::now());
        let groups: Vec<GroupId> = all.iter().map(|it| it.subscription.group.id).collect();
        let heartbeats =
            instance.store.heartbeats(&[&groups[..], &left].concat(), &held(&instance)).await?;
        let mut silent = self.liveness.silent(&heartbeats, (asked, Instant::now()), timeout);
        silent.retain(|it| it.instance != ours && self.contact.is_unbroken(timeout));
        *instance.silent.lock() = silent.iter().map(|heartbeat| heartbeat.instance).collect();
        silent.retain(|heartbeat| heartbeat.has_claims);
        let ours_astray = heartbeats.iter().any(|it| it.instance == ours && it.has_claims);
        if !ours_astray {
            self.subscriptions.forget_left(asked);
        } else if !left.is_empty() {
            let give_back = |Stray { fence, group, ordered, counts, in_callback, .. }| Settle {
                fence,
                group: group.id,
                hold: None,
                ordered,
                owes: false,
                run: ordered.then_some(RunPart::Front { crashed: false }),
                outcome: release(counts, in_callback),
            };
            let (strays, _) = strays(&instance, &left, &[]).await?;
            instance.store.settle(&Vec::from_iter(strays.into_iter().map(give_back)), &[]).await?;
        }

        let by_group: HashMap<_, _> = all.iter().map(|it| (&it.subscription.group, it)).collect();
        let mut go_on = ours_astray || !silent.is_empty();
        while go_on {
            let (strays, more) = strays(&instance, &groups, &silent).await?;
            let rows = match instance.hooks.hears_failures() {
                true => {
                    instance
                        .store
                        .without_payloads(strays.iter().map(|it| it.fence.row).collect())
                        .await?
                }
                false => HashMap::new(),
            };
            let recover = |stray: &Stray| {
                let row = rows.get(&stray.fence.row);
                Some(by_group.get(&stray.group)?.recover(stray, stray.owner != ours, row))
            };
            let mut batch = strays.iter().filter_map(recover).collect();
            let messages = self.subscriptions.shared.settler.write(&mut batch).await?;
            if let Some(repeats) = (messages > 0).then(|| self.log.admit()).flatten() {
                tracing::warn!(messages, repeats, "took back messages that nobody was working on");
            }
            let ran_alone = |it: &Stray| {
                it.owner != ours && !it.in_callback && it.counts.crashes >= CRASHES_TO_ISOLATE
            };
            self.found_culprit |= strays.iter().any(ran_alone);
            go_on = messages > 0 && more;
        }
        if self.found_culprit {
            instance.store.clear_suspects().await?;
            self.found_culprit = false;
        }
        Ok(())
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
