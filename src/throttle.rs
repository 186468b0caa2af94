//! Logging a fault that repeats without a storm of lines.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const QUIET_FOR: Duration = Duration::from_secs(30);

/// Lets one log line through, and then none for a while.
#[derive(Debug, Default)]
pub(crate) struct Throttle(Mutex<(Option<Instant>, u64)>);

impl Throttle {
    /// If a line may be logged now, how many were held back since the last.
    pub(crate) fn admit(&self) -> Option<u64> {
        let (logged, held_back) = &mut *self.0.lock();
        if logged.is_some_and(|at| at.elapsed() < QUIET_FOR) {
            *held_back += 1;
            return None;
        }
        *logged = Some(Instant::now());
        Some(std::mem::take(held_back))
    }
}
