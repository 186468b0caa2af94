//! Claimed messages that have not started.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::claimed::Claim;
use super::pacing::Permit;
use super::plan::Plan;
use super::rules::prefetch::Pace;
use crate::budget::Spent;
use crate::store::Row;

/// A message that could not start for this long is given back, for other instances to take.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);
/// This long after a handler has postponed a tenant, the database knows it, and earlier claims have returned.
const HOLD_REACHES_CLAIMS: Duration = Duration::from_secs(1);

/// A claimed message with its content.
#[derive(Debug)]
pub(super) struct Buffered {
    pub(super) claim: Claim,
    pub(super) row: Row,
    pub(super) claimed_at: Instant,
    /// How long it had been due by then.
    pub(super) lag: Duration,
    /// When it expires, by this machine's clock and never too late.
    pub(super) deadline: Option<Instant>,
    /// Its share of a rate limit.
    pub(super) permit: Option<Arc<Permit>>,
    pub(super) _spent: Spent,
}

impl Buffered {
    /// When its batch starts, full or not. The time that an ordered message has spent behind its key
    /// counts, because what could fill the batch may be waiting behind it in turn.
    fn batch_due(&self, plan: &Plan) -> Instant {
        self.claimed_at
            + plan.batch_wait.saturating_sub(if self.claim.ordered {
                self.lag
            } else {
                Duration::ZERO
            })
    }

    fn is_stale(&self, plan: &Plan, now: Instant) -> bool {
        now >= self.batch_due(plan) + PATIENCE
            || !self.claim.is_safe()
            || self.permit.as_ref().is_some_and(|permit| permit.until <= now)
    }
}

#[derive(Debug, Default)]
pub(super) struct Buffer {
    pub(super) messages: VecDeque<Buffered>,
    pub(super) bytes: usize,
    /// Calls of the handler that are running.
    pub(super) running: usize,
    pub(super) pace: Pace,
    /// The tenants that a handler has just postponed, and until when claims may not know of it.
    held: HashMap<Vec<u8>, Instant>,
}

impl Buffer {
    pub(super) fn push(&mut self, message: Buffered) {
        self.bytes += message.claim.bytes;
        self.messages.push_back(message);
    }

    /// How many messages the next call takes, if one may start now. `full` says that no more can be claimed.
    pub(super) fn next_call(&self, plan: &Plan, full: bool, now: Instant) -> Option<usize> {
        let first = self.messages.front()?;
        if self.running >= plan.concurrency || first.is_stale(plan, now) {
            return None;
        }
        // A suspect runs alone, so that it takes no batch down with it.
        let plain = self
            .messages
            .iter()
            .take(plan.batch_size)
            .take_while(|it| !it.claim.is_suspect())
            .count();
        let full = full || plain == plan.batch_size || plain < self.messages.len();
        (full || now >= first.batch_due(plan)).then_some(plain.max(1))
    }

    pub(super) fn take(&mut self, count: usize) -> Vec<Buffered> {
        let taken: Vec<Buffered> = self.messages.drain(..count).collect();
        self.bytes -= taken.iter().map(|message| message.claim.bytes).sum::<usize>();
        taken
    }

    /// Takes note that a handler has postponed this tenant, and takes its messages.
    pub(super) fn hold(&mut self, tenant: &[u8], delay: Duration) -> Vec<Buffered> {
        let now = Instant::now();
        self.held.insert(tenant.to_vec(), now + delay.min(HOLD_REACHES_CLAIMS));
        self.take_held(now)
    }

    /// Takes the messages of the tenants that have just been postponed.
    pub(super) fn take_held(&mut self, now: Instant) -> Vec<Buffered> {
        if self.held.is_empty() {
            return Vec::new();
        }
        self.held.retain(|_, until| *until > now);
        let is_held = |it: &Buffered| self.held.contains_key(&it.claim.tenant);
        // The sort is stable, so the others keep their order.
        self.messages.make_contiguous().sort_by_key(|it| !is_held(it));
        self.take(self.messages.partition_point(is_held))
    }

    /// When the first message next needs attention: to start its batch, or to be given back.
    pub(super) fn alarm(&self, plan: &Plan, now: Instant) -> Option<Instant> {
        let due = self.messages.front()?.batch_due(plan);
        Some(if self.running < plan.concurrency && due > now { due } else { due + PATIENCE })
    }

    /// Takes everything, if `all` or if the first message has waited too long or may be gone.
    pub(super) fn take_stale(&mut self, plan: &Plan, all: bool, now: Instant) -> Vec<Buffered> {
        if !self.messages.front().is_some_and(|first| all || first.is_stale(plan, now)) {
            return Vec::new();
        }
        self.pace = Pace::default();
        self.take(self.messages.len())
    }
}
