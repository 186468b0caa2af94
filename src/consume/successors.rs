//! Letting a settle claim the next messages of the ordering keys that it passes on.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::claimed::Batch;
use super::rules::pick::pick;
use super::rules::policy::Ending;
use super::subscription::{Subscription, Successors};
use super::unsettled::Unsettled;
use crate::instance::Token;
use crate::store::{Claimant, GroupId, Row};
use crate::time::Micros;

/// The subscriptions that take part in one settle.
pub(super) struct Takers {
    asked: Instant,
    by_group: HashMap<GroupId, (Arc<Subscription>, Token)>,
}

impl Takers {
    pub(super) fn of(batch: &[Unsettled]) -> (Self, Vec<Claimant>) {
        let quick = batch.iter().filter(|it| it.claim.ordered && it.claims_ahead);
        let latest: HashMap<_, _> = quick.map(|it| (it.subscription().group.id, it)).collect();
        let (mut by_group, mut claimants) = (HashMap::new(), Vec::new());
        for (id, unsettled) in latest {
            let subscription = &unsettled.claim.batch.subscription;
            let (instance, settings) = (&subscription.instance, subscription.lanes.settings());
            let token = instance.token();
            // Only a claim from a lane checks a limit, and whatever waits in a lane goes first.
            let unlimited = !settings.fair && !settings.limits.group.any();
            let has_nothing_else = pick(&subscription.due()).is_none();
            if unlimited
                && has_nothing_else
                && token.is_safe()
                && !subscription.stopped.is_cancelled()
            {
                let settles_soon = unsettled.settles_at_once;
                claimants
                    .push(Claimant { settles_soon, ..subscription.claimant(settings, &token) });
                by_group.insert(id, (subscription.clone(), token));
            }
        }
        (Self { asked: Instant::now(), by_group }, claimants)
    }

    /// Passes the claimed rows to their claim loops. Returns those to give back, whose loop has ended.
    pub(super) fn deliver(self, mut rows: Vec<Row>, now: Micros) -> Vec<Unsettled> {
        let mut unwanted = Vec::new();
        for (id, (subscription, token)) in self.by_group {
            let rows = Vec::from_iter(rows.extract_if(.., |row| row.group == id));
            // The loop empties this once more after it was stopped.
            let mut waiting = subscription.successors.lock();
            if subscription.stopped.is_cancelled() {
                let batch = Batch::new(&subscription, Some(token), false, None);
                unwanted.extend(
                    rows.iter().map(|it| Unsettled::new(batch.claim(it), Ending::Released)),
                );
            } else if !rows.is_empty() {
                waiting.push(Successors { rows, asked: self.asked, now, token });
                subscription.wake();
            }
        }
        unwanted
    }
}
