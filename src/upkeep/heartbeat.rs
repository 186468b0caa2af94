//! Telling other instances that our claims are still being worked on.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::consume::Instance;
use crate::pulse::Pulse;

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

pub(super) async fn run(instance: Arc<Instance>, contact: Arc<Contact>) {
    let (pulse, stuck_timeout) = (Pulse::new("heartbeat"), instance.config.stuck_timeout);
    loop {
        let began = Instant::now();
        if pulse.check(instance.store.beat(instance.id, stuck_timeout).await).await.is_some() {
            // A tenth short, so that we give up our claims before anyone may take them.
            instance.alive_until.send_replace(began + stuck_timeout * 9 / 10);
            contact.record(stuck_timeout);
            sleep_until(began + instance.config.heartbeat()).await;
        }
    }
}
