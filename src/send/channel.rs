//! The bounded in-memory channel from a commit to this instance's consumers.
//!
//! It is only a shortcut. Whatever does not fit, or is dropped from it, is found by the scan.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Priority;
use crate::budget::{Budget, Spent};
use crate::store::{Draft, Due, Offer};
use crate::watch::{ByPriority, Watch};

/// The server tests each row of a hand-off against every send in it.
const MOST_SENDS: usize = 64;

#[derive(Debug)]
pub(crate) struct Channel {
    pub(crate) new: ByPriority,
    pub(crate) unsorted: Arc<Watch>,
    capacity: usize,
    /// Open while the topic's only group is subscribed here. Other topics are routed first.
    open: AtomicBool,
    /// Until then, messages come so fast that a pass over the lane is cheaper than a hand-off.
    streaming: Mutex<Instant>,
    offers: Mutex<VecDeque<(Offer, Spent)>>,
    arrived: Notify,
}

/// What one send will put into a channel when its transaction commits.
#[derive(Debug)]
pub(super) struct Offers {
    channel: Arc<Channel>,
    offers: Vec<(Offer, Spent)>,
    /// The priorities of due messages that have no offer.
    left_out: BTreeSet<Priority>,
    delayed: bool,
    ordered: bool,
    /// Just before the insert, from which their place in the lane follows.
    sent: Instant,
}

impl Offers {
    pub(super) fn pack(
        channel: Arc<Channel>,
        messages: impl Iterator<Item = (u64, Draft)>,
        (nonce, sent): (Option<u64>, Instant),
        budget: &Arc<Budget>,
    ) -> Self {
        let mut packed = Self {
            channel,
            offers: Vec::new(),
            left_out: BTreeSet::new(),
            delayed: false,
            ordered: false,
            sent,
        };
        for (id, Draft { content, due, priority, expiry }) in messages {
            if content.ordering_key.is_some() {
                packed.ordered = true;
            } else if due != Due::Now {
                packed.delayed = true;
            } else if priority == Priority::Normal
                && expiry.is_none()
                && !packed.left_out.contains(&priority)
                && packed.offers.len() < packed.channel.capacity
                && let Some(nonce) = nonce
                && let Some(spent) = budget.try_spend(content.bytes())
            {
                packed.offers.push((Offer { id, nonce, content }, spent));
            } else {
                packed.left_out.insert(priority);
            }
        }
        packed
    }

    /// The after-commit hook. It never waits, and tells of high priorities first.
    pub(super) fn deliver_all(mut all: Vec<Self>) {
        for packed in &mut all {
            if packed.left_out.remove(&Priority::High) {
                packed.channel.new[Priority::High].nudge_for(packed.sent.elapsed());
            }
        }
        let low = all.iter_mut().filter_map(|packed| {
            packed.left_out.remove(&Priority::Low).then(|| packed.channel.clone())
        });
        let low: Vec<Arc<Channel>> = low.collect();
        all.into_iter().for_each(Self::deliver);
        low.iter().for_each(|channel| channel.new[Priority::Low].nudge());
    }

    fn deliver(self) {
        let channel = &self.channel;
        let mut left_out = !self.left_out.is_empty();
        if !self.offers.is_empty() {
            let mut offers = channel.offers.lock();
            let open = channel.open.load(Relaxed);
            let room = if open { channel.capacity - offers.len() } else { 0 };
            left_out |= self.offers.len() > room;
            offers.extend(self.offers.into_iter().take(room));
            channel.arrived.notify_one();
        }
        if left_out {
            channel.new[Priority::Normal].nudge_for(self.sent.elapsed());
        }
        if self.delayed {
            channel.new.hurry();
        }
        if self.ordered {
            channel.unsorted.nudge();
        }
    }
}

impl Channel {
    pub(crate) fn new(new: ByPriority, unsorted: Arc<Watch>, capacity: usize) -> Self {
        Self {
            new,
            unsorted,
            capacity,
            open: AtomicBool::new(false),
            streaming: Mutex::new(Instant::now()),
            offers: Mutex::default(),
            arrived: Notify::new(),
        }
    }

    /// For a transaction that has no hook: the scan keeps a close watch for a while.
    pub(super) fn expect_commit(&self, drafts: impl Iterator<Item = Draft>) {
        let lanes = drafts.map(|draft| draft.content.ordering_key.is_some());
        for ordered in lanes.collect::<HashSet<bool>>() {
            if ordered { self.unsorted.hurry() } else { self.new.hurry() }
        }
    }

    pub(super) fn wants_offers(&self) -> bool {
        self.open.load(Relaxed) && *self.streaming.lock() <= Instant::now()
    }

    pub(crate) fn expect_stream(&self, time: Duration) {
        *self.streaming.lock() = Instant::now() + time;
    }

    pub(crate) fn set_open(&self, open: bool) {
        if self.open.swap(open, Relaxed) && !open {
            self.clear();
            self.new[Priority::Normal].nudge();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.offers.lock().is_empty()
    }

    /// Waits until there is an offer.
    pub(crate) async fn filled(&self) {
        while self.is_empty() {
            self.arrived.notified().await;
        }
    }

    pub(crate) fn take(&self, rows: usize, bytes: usize) -> Vec<Offer> {
        let mut offers = self.offers.lock();
        let (mut sends, mut nonce) = (0, None);
        let few_sends = offers.iter().take(rows).take_while(|(offer, _)| {
            sends += usize::from(nonce.replace(offer.nonce) != Some(offer.nonce));
            sends <= MOST_SENDS
        });
        let count =
            crate::limits::fitting(few_sends.map(|(offer, _)| offer.content.bytes()), bytes);
        offers.drain(..count).map(|(offer, _)| offer).collect()
    }

    /// Drops the offers of messages that were claimed another way.
    pub(crate) fn forget(&self, ids: impl Iterator<Item = u64>) {
        let mut offers = self.offers.lock();
        if !offers.is_empty() {
            let ids: HashSet<u64> = ids.collect();
            offers.retain(|(offer, _)| !ids.contains(&offer.id));
        }
    }

    pub(crate) fn clear(&self) {
        *self.offers.lock() = VecDeque::new();
    }
}
