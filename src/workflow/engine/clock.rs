//! Telling the database's time between two statements.

use std::time::Duration;

use tokio::time::Instant;

use crate::limits::LONGEST;
use crate::time::Micros;

/// The database's clock, which read `read` at some moment between two of ours.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    read: Micros,
    asked: Instant,
    answered: Instant,
}

impl Clock {
    pub(crate) fn new(read: Micros, asked: Instant) -> Self {
        Self { read, asked, answered: Instant::now() }
    }

    /// The most time that can have passed since it was read.
    pub(crate) fn age(&self) -> Duration {
        self.asked.elapsed()
    }

    /// Never ahead, so that nothing is taken for due too early.
    pub(crate) fn now(&self) -> Micros {
        self.read.plus(self.answered.elapsed())
    }

    /// Never too early, for the same reason.
    pub(crate) fn after(&self, delay: Duration) -> Micros {
        match delay {
            Duration::ZERO => self.now(),
            _ => self.read.plus(self.age()).plus(delay.min(LONGEST)),
        }
    }
}
