//! How much a subscription claims, and what it keeps of a claim until the handlers start.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::hold::Claim;
use super::instance::Ticket;
use super::pacing::Permit;
use super::subscription::Subscription;
use super::verdict::MOST_UNSETTLED;
use super::waiting::{Delivery, PATIENCE};
use crate::store::{Claimant, Row};
use crate::time::Micros;

impl Subscription {
    pub(super) fn claimant(&self, ticket: &Ticket) -> Claimant {
        let (plan, waiting) = (self.plan(), self.waiting.lock());
        Claimant {
            group: self.group.clone(),
            owner: self.instance.store.instance,
            starts_within: plan.batch_wait
                + PATIENCE
                + PATIENCE.max(*self.pacing.latency.lock() * 2),
            started: self.pacing.reports(),
            token: ticket.token,
            slow: plan.batch_wait > PATIENCE || waiting.is_slow(),
            transactional: self.spares.were_asked_for(),
            limits: plan.limits,
            idle: waiting.room(&plan).0,
        }
    }

    pub(super) fn room_for_claim(&self) -> usize {
        let plan = self.plan();
        let mut waiting = self.waiting.lock();
        waiting.out_of_bytes = self.instance.ahead.left() == 0;
        let (idle, ahead) = waiting.room(&plan);
        if self.unsettled.load(Relaxed) >= MOST_UNSETTLED {
            0
        } else if waiting.out_of_bytes {
            idle
        } else {
            idle.saturating_add(ahead)
        }
    }

    /// The database's clock read `now` at some moment after `asked`.
    pub(super) fn accept(
        &self,
        rows: Vec<Row>,
        (asked, now): (Instant, Micros),
        claim: Arc<Claim>,
        permit: Option<Arc<Permit>>,
    ) {
        let since = Instant::now();
        self.waiting.lock().extend(rows.into_iter().map(|row| Delivery {
            hold: claim.hold(&row),
            _spent: self.instance.ahead.spend(row.content.bytes()),
            deadline: row.terms.expires_at.and_then(|at| asked.checked_add(at.since(now))),
            lag: now.since(row.execute_at.max(row.created_at)),
            permit: permit.clone(),
            row,
            since,
        }));
    }

    pub(super) fn release_waiting(&self, all: bool) {
        let plan = self.plan();
        let stale = self.waiting.lock().take_stale(&plan, all);
        for delivery in stale {
            self.instance.settler.submit(delivery.hold.release());
        }
    }
}
