//! Keeping long runs in memory while they wait, so that each resume does not replay all before it.
//!
//! It is only a cache. A run that is not here, or that went on elsewhere, catches up from its records.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::drive::Program;
use crate::workflow::execution::Execution;

/// A shorter run replays in less time than a resume takes anyway.
const LEAST_STEPS: usize = 32;
const MOST_BYTES: usize = 32 << 20;
/// What a step's name and record are taken to need.
const BYTES_PER_STEP: usize = 400;

pub(super) struct Parked {
    pub(super) execution: Arc<Execution>,
    pub(super) program: Program,
    pub(super) input_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Cache {
    /// Oldest first, with its weight.
    by_age: BTreeMap<u64, (Parked, usize)>,
    ages: HashMap<u64, u64>,
    next_age: u64,
    bytes: usize,
}

impl Cache {
    pub(super) fn take(&mut self, id: u64) -> Option<Parked> {
        let (parked, weight) = self.by_age.remove(&self.ages.remove(&id)?)?;
        self.bytes -= weight;
        Some(parked)
    }

    /// Returns what has to leave, for [`discard`] once the cache is unlocked.
    pub(super) fn put(&mut self, parked: Parked) -> Vec<Parked> {
        let (id, state) = (parked.execution.id, parked.execution.lock());
        let (steps, results) = (state.history.len(), state.history.bytes);
        drop(state);
        if steps < LEAST_STEPS {
            return vec![parked];
        }
        // The function may still hold all that it was given.
        let weight = steps * BYTES_PER_STEP + results + parked.input_bytes;
        let mut evicted = Vec::from_iter(self.take(id));
        while self.bytes + weight > MOST_BYTES
            && let Some((_, (oldest, _))) = self.by_age.first_key_value()
        {
            evicted.extend(self.take(oldest.execution.id));
        }
        self.next_age += 1;
        self.bytes += weight;
        self.ages.insert(id, self.next_age);
        self.by_age.insert(self.next_age, (parked, weight));
        evicted
    }
}

/// Their destructors are users' code, which must not fail the run that happens to evict them.
pub(super) fn discard(evicted: Vec<Parked>) {
    evicted.into_iter().for_each(|parked| drop(catch_unwind(AssertUnwindSafe(|| drop(parked)))));
}
