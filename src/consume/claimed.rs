//! A claim on one message, from the moment it is won until it is settled.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::subscription::Subscription;
use super::suspects::Containment;
use super::unpack;
use crate::instance::Token;
use crate::send::RunPosition;
use crate::store::{Counts, Fence, Marks, Row, Stray};
use crate::time::Micros;
use crate::{Delivery, Failure, FailureKind, Priority};

#[derive(Debug)]
pub(crate) struct Claim {
    pub(super) fence: Fence,
    pub(super) counts: Counts,
    pub(super) bytes: usize,
    pub(super) ordered: bool,
    /// When it has ended, the router still has something to do for it. See [`Marks::DEBTS`].
    pub(super) owes: bool,
    pub(super) execute_at: Micros,
    pub(super) priority: Priority,
    /// Empty if it has none.
    pub(super) tenant: Vec<u8>,
    /// It counts towards its tenant's concurrency.
    pub(super) counted: bool,
    /// If it is part of a run of its ordering key.
    pub(super) position: Option<RunPosition>,
    pub(super) batch: Arc<Batch>,
    /// Only if the queue has an `on_failure` hook.
    pub(super) delivery: Option<Box<Delivery>>,
}

/// What the messages that were claimed together share.
#[derive(Debug)]
pub(super) struct Batch {
    pub(super) subscription: Arc<Subscription>,
    /// They were claimed for their dead-letter callback.
    pub(super) in_callback: bool,
    pub(super) containment: Option<Containment>,
    /// `None` for a claim that is being taken back.
    pub(super) token: Option<Token>,
    _task: TaskTrackerToken,
}

impl Batch {
    pub(super) fn new(
        subscription: &Arc<Subscription>,
        token: Option<Token>,
        in_callback: bool,
        containment: Option<Containment>,
    ) -> Arc<Self> {
        let (subscription, _task) = (subscription.clone(), subscription.tasks.token());
        Arc::new(Self { subscription, in_callback, containment, token, _task })
    }

    pub(super) fn claim(self: &Arc<Self>, row: &Row) -> Claim {
        Claim {
            fence: Fence { row: row.id, token: self.token.as_ref().map_or(0, |token| token.value) },
            counts: row.counts,
            bytes: row.content.bytes(),
            ordered: row.content.ordering_key.is_some(),
            owes: row.content.marks.has(Marks::DEBTS),
            execute_at: row.execute_at,
            priority: row.priority,
            tenant: row.content.tenant.clone().unwrap_or_default(),
            counted: row.counted,
            position: None,
            batch: self.clone(),
            delivery: unpack::delivery(&self.subscription, row),
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if self.containment.take().is_some() {
            self.subscription.wake();
        }
    }
}

impl Claim {
    /// Takes over a claim that nobody works on.
    pub(super) fn stray(subscription: &Arc<Subscription>, stray: &Stray) -> Self {
        let Stray { fence, counts, bytes, ordered, execute_at, in_callback, .. } = *stray;
        // Priority and debts only say which lane to wake after the settle. The scan makes up for a wrong one.
        let (priority, batch) =
            (Priority::Normal, Batch::new(subscription, None, in_callback, None));
        Self {
            tenant: Vec::new(),
            counted: false,
            fence,
            counts,
            bytes,
            ordered,
            owes: false,
            execute_at,
            priority,
            position: None,
            batch,
            delivery: None,
        }
    }

    /// Tells the queue's `on_failure` hooks.
    pub(super) fn report(&self, failure: &Failure) {
        if let Some(delivery) = &self.delivery
            && failure.kind() != FailureKind::Postponed
        {
            self.batch.subscription.instance.hooks.failed(delivery, failure);
        }
    }

    /// Tells the claim loop that this claim has ended, in case it waits for a global or tenant concurrency.
    pub(super) fn free_slot(&self) {
        let subscription = &self.batch.subscription;
        if self.counted && subscription.freed_tenants.lock().insert(self.tenant.clone()) {
            subscription.lanes.queued[self.priority].nudge(Duration::ZERO);
        }
        if !subscription.freed.swap(true, Relaxed) {
            subscription.wake();
        }
    }

    pub(super) fn is_safe(&self) -> bool {
        self.batch.token.as_ref().is_some_and(Token::is_safe)
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.batch.containment.is_some()
    }
}
