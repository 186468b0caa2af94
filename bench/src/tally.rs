//! Counts how often each message is handled.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::designs::{Design, Handler};

pub const LONGEST_STALL: Duration = Duration::from_secs(60);

pub struct Tally {
    seen: Vec<AtomicBool>,
    distinct: AtomicUsize,
    repeats: AtomicUsize,
    complete: Notify,
}

impl Tally {
    pub fn new(messages: usize) -> Arc<Self> {
        Arc::new(Self {
            seen: (0..messages).map(|_| AtomicBool::new(false)).collect(),
            distinct: AtomicUsize::new(0),
            repeats: AtomicUsize::new(0),
            complete: Notify::new(),
        })
    }

    pub fn record(&self, number: usize) {
        if self.seen[number].swap(true, Relaxed) {
            self.repeats.fetch_add(1, Relaxed);
        } else if self.distinct.fetch_add(1, Relaxed) + 1 == self.seen.len() {
            self.complete.notify_one();
        }
    }

    /// A handler that does nothing but count.
    pub fn handler(self: &Arc<Self>) -> Handler {
        let tally = self.clone();
        Arc::new(move |order| tally.record(order.number))
    }

    /// Waits for every message, stops the consumers, and checks that none came twice.
    pub async fn finish(&self, consumers: &[&dyn Design]) -> Result<()> {
        let waited = self.wait().await;
        // A consumer's own error explains a stall, so it is reported first.
        for consumer in consumers {
            consumer.stop().await?;
        }
        waited?;
        let repeats = self.repeats.load(Relaxed);
        ensure!(repeats == 0, "{repeats} deliveries were repeats");
        Ok(())
    }

    /// Waits until every message has been handled.
    pub async fn wait(&self) -> Result<()> {
        let expected = self.seen.len();
        let mut before = 0;
        while self.distinct.load(Relaxed) < expected
            && timeout(LONGEST_STALL, self.complete.notified()).await.is_err()
        {
            let handled = self.distinct.load(Relaxed);
            ensure!(handled > before, "stalled with {handled} of {expected} messages handled");
            before = handled;
        }
        Ok(())
    }
}
