//! Logging faults without a storm, and backing off from them.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::failure::describe;

const QUIET_FOR: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);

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

/// How one kind of background work is doing.
#[derive(Debug)]
pub(crate) struct Pulse {
    task: &'static str,
    throttle: Throttle,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    failures: u32,
    reported: bool,
}

impl Pulse {
    pub(crate) fn new(task: &'static str) -> Self {
        Self { task, throttle: Throttle::default(), state: Mutex::default() }
    }

    /// Records the result of one round. After an error it waits, so that the caller can just loop.
    pub(crate) async fn check<T>(&self, result: Result<T, sqlx::Error>) -> Option<T> {
        match result {
            Ok(value) => {
                if std::mem::take(&mut *self.state.lock()).reported {
                    tracing::info!(task = self.task, "the database answers again");
                }
                Some(value)
            }
            Err(error) => {
                tokio::time::sleep(self.failed(&error)).await;
                None
            }
        }
    }

    fn failed(&self, error: &sqlx::Error) -> Duration {
        let mut state = self.state.lock();
        if let Some(repeats) = self.throttle.admit() {
            state.reported = true;
            let (task, error) = (self.task, describe(error));
            tracing::warn!(task, ?error, repeats, "a database call failed and will be repeated");
        }
        let backoff = FIRST_BACKOFF * (1 << state.failures.min(8));
        state.failures = state.failures.saturating_add(1);
        backoff.min(LONGEST_BACKOFF)
    }
}
