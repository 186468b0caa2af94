//! A topic's bounded in-memory channel, from a commit to this instance's claim loop.
//!
//! It is only a shortcut. Whatever does not fit, or is dropped from it, is found in its lane.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::budget::Spent;
use crate::chunks::fitting;
use crate::store::Offer;

/// The most sends in one claim. Each adds a condition that the server tests on every row.
const MOST_SENDS: usize = 64;

#[derive(Debug)]
pub(crate) struct Channel {
    pub(super) capacity: usize,
    /// Until then, messages come so fast that a pass over the lane is cheaper than a hand-off.
    streaming: Mutex<Instant>,
    offers: Mutex<VecDeque<(Offer, Spent)>>,
}

impl Channel {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, streaming: Mutex::new(Instant::now()), offers: Mutex::default() }
    }

    /// Returns whether all of them fitted.
    pub(super) fn push(&self, new: Vec<(Offer, Spent)>) -> bool {
        let mut offers = self.offers.lock();
        let (room, count) = (self.capacity - offers.len(), new.len());
        offers.extend(new.into_iter().take(room));
        count <= room
    }

    pub(super) fn is_streaming(&self) -> bool {
        *self.streaming.lock() > Instant::now()
    }

    pub(crate) fn expect_stream(&self, time: Duration) {
        *self.streaming.lock() = Instant::now() + time;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.offers.lock().is_empty()
    }

    pub(crate) fn take(&self, rows: usize, bytes: usize) -> Vec<Offer> {
        let mut offers = self.offers.lock();
        let (mut sends, mut nonce) = (0, None);
        let few_sends = offers.iter().take(rows).take_while(|(offer, _)| {
            sends += usize::from(nonce.replace(offer.nonce) != Some(offer.nonce));
            sends <= MOST_SENDS
        });
        let count = fitting(few_sends.map(|(offer, _)| offer.content.bytes()), bytes);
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
