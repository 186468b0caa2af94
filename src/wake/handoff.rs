//! Step 2 of a message's path: its commit wakes this instance's consumers.
//!
//! A plain message goes into its topic's channel with its payload, so that claiming it takes one round
//! trip. For any other, the loop that serves its lane is told to look. Other instances learn of all of
//! them from their [`Scan`](super::Scan).

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::TopicLanes;
use crate::Priority;
use crate::budget::{Budget, Spent};
use crate::store::{BRIEF_CLAIM_ROWS, Draft, Due, Marks, Offer};

/// The messages of one send, kept until its transaction commits.
#[derive(Debug)]
pub(crate) struct Handoff {
    topic: Arc<TopicLanes>,
    /// A random number that the send writes into its rows' `token`, if they may go through the channel. The
    /// claim checks it, because after a failover the same id may belong to another message.
    pub(crate) nonce: Option<u64>,
    /// Just before the insert. It tells how far back in their lane the rows may lie.
    began: Instant,
    /// The messages for the channel, each with its share of the memory budget.
    offers: Vec<(Offer, Spent)>,
    /// The priorities of the due messages that have no offer.
    left_out: BTreeSet<Priority>,
    /// Which other kinds of message the send had. Each kind waits in a lane of its own.
    delayed: bool,
    ordered: bool,
    of_tenant: bool,
    debounced: bool,
}

impl Handoff {
    /// For a send of so many messages. `hooked` says that we will see its commit.
    pub(crate) fn new(topic: Arc<TopicLanes>, messages: usize, hooked: bool) -> Self {
        // A large batch, or a stream of small ones, is cheaper to claim briefly from the lane.
        let pays = messages < BRIEF_CLAIM_ROWS && !topic.channel.is_streaming();
        let offered = hooked && pays && topic.direct().is_some();
        Self {
            topic,
            // Never 0, and below 2^63, because Vitess reads every parameter as signed.
            nonce: offered.then(|| crate::store::random_id() | 1 << 62),
            began: Instant::now(),
            offers: Vec::new(),
            left_out: BTreeSet::new(),
            delayed: false,
            ordered: false,
            of_tenant: false,
            debounced: false,
        }
    }

    /// Adds a message that was stored.
    pub(crate) fn add(
        &mut self,
        id: u64,
        Draft { content, due, priority, expiry, .. }: Draft,
        budget: &Arc<Budget>,
    ) {
        if content.ordering_key.is_some() {
            self.ordered = true;
        } else if content.marks.has(Marks::DEBOUNCED) {
            self.debounced = true;
        } else if due != Due::Now {
            self.delayed = true;
        } else if content.tenant.is_some() {
            self.of_tenant = true;
        } else if priority == Priority::Normal
            && expiry.is_none()
            && !self.left_out.contains(&priority)
            && self.offers.len() < self.topic.channel.capacity
            && let Some(nonce) = self.nonce
            && let Some(spent) = budget.try_spend(content.bytes())
        {
            self.offers.push((Offer { id, nonce, content }, spent));
        } else {
            self.left_out.insert(priority);
        }
    }

    /// What `Tx::commit` calls once it has succeeded. It never waits, and wakes higher priorities first.
    pub(crate) fn deliver(mut sends: Vec<Self>) {
        for priority in Priority::HIGHEST_FIRST {
            for Self { topic, offers, left_out, began, .. } in &mut sends {
                let mut in_lane = left_out.contains(&priority);
                if priority == Priority::Normal && !offers.is_empty() {
                    in_lane |=
                        topic.direct().is_none() || !topic.channel.push(std::mem::take(offers));
                    topic.arrivals.notify_waiters();
                }
                if in_lane {
                    topic.new[priority].nudge(began.elapsed());
                }
            }
        }
        for Self { topic, delayed, ordered, debounced, of_tenant, began, .. } in sends {
            if debounced {
                topic.new_keyed.nudge(began.elapsed());
            }
            if delayed {
                topic.new[Priority::Normal].hurry();
            }
            if ordered {
                topic.new_ordered.nudge(began.elapsed());
            }
            if of_tenant {
                topic.new_tenant.nudge(began.elapsed());
            }
        }
    }

    /// For a transaction whose commit we will not see. Its lanes are scanned more often for a while.
    pub(crate) fn expect_commit(self) {
        if self.delayed || !self.left_out.is_empty() {
            self.topic.new[Priority::Normal].hurry();
        }
        if self.debounced {
            self.topic.new_keyed.hurry();
        }
        if self.ordered {
            self.topic.new_ordered.hurry();
        }
        if self.of_tenant {
            self.topic.new_tenant.hurry();
        }
    }
}
