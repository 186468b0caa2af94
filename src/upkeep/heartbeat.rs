//! Telling other instances that our claims are still being worked on.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::consume::Subscriptions;
use crate::store::{GroupId, Rivals};

/// Since when, and until when, heartbeats have succeeded without a gap.
#[derive(Debug, Default)]
pub(super) struct Contact(Mutex<Option<(Instant, Instant)>>);

impl Contact {
    /// An outage long enough to expire the others' heartbeats leaves a gap of over half the timeout
    /// in ours. After one, they get a whole timeout to come back.
    pub(super) fn is_unbroken(&self, stuck_timeout: Duration) -> bool {
        self.0.lock().is_some_and(|(since, last)| {
            last - since >= stuck_timeout && last.elapsed() < stuck_timeout / 2
        })
    }

    fn record(&self, stuck_timeout: Duration) {
        let (mut span, now) = (self.0.lock(), Instant::now());
        let unbroken = span.filter(|(_, last)| now - *last < stuck_timeout / 2);
        *span = Some((unbroken.map_or(now, |(since, _)| since), now));
    }
}

pub(super) async fn run(subscriptions: Arc<Subscriptions>, contact: Arc<Contact>) {
    let (instance, mut changes) = (&subscriptions.instance, subscriptions.consuming());
    let (runner, stuck_timeout) =
        (instance.monitor.runner("heartbeat", ""), instance.config.stuck_timeout);
    let mut rivals = Rivals::default();
    loop {
        let began = Instant::now();
        changes.mark_unchanged();
        let groups: Vec<GroupId> = subscriptions.by_group().into_keys().collect();
        let beat = instance.store.beat(instance.id, &groups, stuck_timeout, &mut rivals).await;
        if rivals.complaint().is_some() {
            // Our locks mean nothing on the other server, so claims stop at once.
            instance.renew(began);
        }
        if runner.attempt(async { beat }).await.is_some() {
            // A tenth short, so that we give up our claims before anyone may take them.
            instance.renew(began + stuck_timeout * 9 / 10);
            contact.record(stuck_timeout);
            // It also says which groups we run, so a change is told at once.
            let _ = timeout_at(began + instance.config.heartbeat(), changes.changed()).await;
        }
    }
}
