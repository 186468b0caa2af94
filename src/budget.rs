//! Counting what is held in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A number of bytes that a whole queue shares.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// Gives its bytes back when it is dropped.
#[derive(Debug)]
pub(crate) struct Spent {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        let used = AtomicUsize::new(0);
        Arc::new(Self { limit, used })
    }

    pub(crate) fn left(&self) -> usize {
        self.limit.saturating_sub(self.used.load(Relaxed))
    }

    /// Counts bytes that are in memory already, even past the limit.
    pub(crate) fn spend(self: &Arc<Self>, bytes: usize) -> Spent {
        self.used.fetch_add(bytes, Relaxed);
        let budget = self.clone();
        Spent { budget, bytes }
    }

    pub(crate) fn try_spend(self: &Arc<Self>, bytes: usize) -> Option<Spent> {
        let spent = self.spend(bytes);
        (self.used.load(Relaxed) <= self.limit).then_some(spent)
    }
}

impl Drop for Spent {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
