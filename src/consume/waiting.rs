//! Claimed messages that have not started, and how many more are worth claiming.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Hold;
use super::pacing::Permit;
use super::plan::Plan;
use crate::budget::Spent;
use crate::store::Row;

/// Claim ahead only what the handlers will start within this time.
const HORIZON: Duration = Duration::from_millis(100);
const MOST_AHEAD: usize = 4000;
/// A message that has not started after this long is given back, for other instances to take.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Delivery {
    pub(super) hold: Hold,
    pub(super) row: Row,
    pub(super) since: Instant,
    /// How long it had been due by then.
    pub(super) lag: Duration,
    /// When it expires, by this machine's clock and never too late.
    pub(super) deadline: Option<Instant>,
    /// Its share of a rate limit.
    pub(super) permit: Option<Arc<Permit>>,
    pub(super) _spent: Spent,
}

impl Delivery {
    fn is_stale(&self, plan: &Plan, now: Instant) -> bool {
        now - self.since >= plan.batch_wait + PATIENCE
            || !self.hold.is_safe()
            || self.permit.as_ref().is_some_and(|permit| permit.until <= now)
    }
}

#[derive(Debug, Default)]
pub(super) struct Waiting {
    deliveries: VecDeque<Delivery>,
    /// Calls of the handler that are running.
    running: usize,
    /// The mean time of recent calls, and how many messages have been timed.
    pace: Option<(Duration, usize)>,
    /// Claims stopped at the byte budget, so a batch cannot grow any more.
    pub(super) out_of_bytes: bool,
}

impl Waiting {
    pub(super) fn extend(&mut self, deliveries: impl Iterator<Item = Delivery>) {
        self.deliveries.extend(deliveries);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.deliveries.is_empty()
    }

    /// How many more messages idle handlers could start at once, and how many more to claim ahead.
    pub(super) fn room(&self, plan: &Plan) -> (usize, usize) {
        let slots = plan.concurrency.saturating_sub(self.running).saturating_mul(plan.batch_size);
        let queued = self.deliveries.len();
        let ahead = self.ahead(plan);
        let free = ahead.saturating_sub(queued.saturating_sub(slots));
        // Refilling only from half empty keeps the batches large.
        (slots.saturating_sub(queued), if free * 2 >= ahead { free } else { 0 })
    }

    fn ahead(&self, plan: &Plan) -> usize {
        let Some((mean, timed)) = self.pace.filter(|_| !self.is_slow()) else {
            return 0;
        };
        let calls = plan.concurrency as f64 * HORIZON.as_secs_f64() / mean.as_secs_f64();
        // A few quick calls prove little, so it grows with the evidence.
        ((calls * plan.batch_size as f64) as usize).min(timed.saturating_mul(4)).min(MOST_AHEAD)
    }

    /// Whether a call is expected to outlast the horizon.
    pub(super) fn is_slow(&self) -> bool {
        self.pace.is_none_or(|(mean, _)| mean > HORIZON)
    }

    pub(super) fn forget_pace(&mut self) {
        self.pace = None;
    }

    /// Takes the messages for one call, if a call may start now.
    pub(super) fn start(&mut self, plan: &Plan, now: Instant) -> Option<Vec<Delivery>> {
        let first = self.deliveries.front()?;
        if self.running >= plan.concurrency || first.is_stale(plan, now) {
            return None;
        }
        // A suspect runs alone, so that it takes no batch down with it.
        let plain = self.deliveries.iter().take(plan.batch_size);
        let plain = plain.take_while(|delivery| !delivery.hold.is_suspect()).count();
        let full = plain == plan.batch_size || plain < self.deliveries.len() || self.out_of_bytes;
        if !full && now - first.since < plan.batch_wait {
            return None;
        }
        self.running += 1;
        Some(self.deliveries.drain(..plain.max(1)).collect())
    }

    pub(super) fn finish(&mut self, took: Duration, messages: usize) {
        self.running -= 1;
        let (mean, timed) = self.pace.unwrap_or((took, 0));
        self.pace = Some(((mean * 15 + took) / 16, timed.saturating_add(messages)));
    }

    /// When the first message next needs attention: to start its batch, or to be given back.
    pub(super) fn alarm(&self, plan: &Plan) -> Option<Instant> {
        let batch_due = self.deliveries.front()?.since + plan.batch_wait;
        Some(if self.running < plan.concurrency && batch_due > Instant::now() {
            batch_due
        } else {
            batch_due + PATIENCE
        })
    }

    /// Takes everything, if `all` or if the first message has waited too long or may be gone.
    pub(super) fn take_stale(&mut self, plan: &Plan, all: bool) -> VecDeque<Delivery> {
        if self.deliveries.front().is_none_or(|first| !all && !first.is_stale(plan, Instant::now()))
        {
            return VecDeque::new();
        }
        self.forget_pace();
        std::mem::take(&mut self.deliveries)
    }
}
