//! How each loop is doing: its health, its backoff, and logging its faults without a storm.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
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
    last_success: Option<SystemTime>,
    last_error: Option<(SystemTime, String)>,
}

/// Whether a queue can do its work, from [`Queue::health`](crate::Queue::health).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// The database answers, no loop is failing, and the queue has not been shut down.
    pub healthy: bool,
    /// Why the database did not answer, if it did not.
    pub database_error: Option<String>,
    /// Each background loop of this instance.
    pub loops: Vec<LoopHealth>,
}

/// How one background loop is doing. Times are by this machine's clock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LoopHealth {
    /// Such as `heartbeat`, `scan`, `claim` or `settle`.
    pub name: &'static str,
    /// Its last three rounds or more have failed, the latest within the last minute.
    pub failing: bool,
    /// `None` if it has had no work yet.
    #[serde(with = "humantime_serde")]
    pub last_success: Option<SystemTime>,
    /// When it last failed.
    #[serde(with = "humantime_serde")]
    pub last_error_at: Option<SystemTime>,
    /// Why it last failed.
    pub last_error: Option<String>,
}

/// The pulses of one instance.
#[derive(Debug, Default)]
pub(crate) struct Pulses(Mutex<Vec<Arc<Pulse>>>);

impl Pulses {
    pub(crate) fn add(&self, task: &'static str) -> Arc<Pulse> {
        let pulse =
            Arc::new(Pulse { task, throttle: Throttle::default(), state: Mutex::default() });
        self.0.lock().push(pulse.clone());
        pulse
    }

    pub(crate) fn health(&self, ping: sqlx::Result<()>, shut_down: bool) -> Health {
        let loops: Vec<LoopHealth> = self.0.lock().iter().map(|pulse| pulse.health()).collect();
        Health {
            healthy: ping.is_ok() && !shut_down && !loops.iter().any(|each| each.failing),
            database_error: ping.err().map(|error| describe(&error)),
            loops,
        }
    }
}

impl Pulse {
    fn health(&self) -> LoopHealth {
        let state = self.state.lock();
        let (last_error_at, last_error) = state.last_error.clone().unzip();
        // A loop whose work another instance took may never run again to clear its count.
        let recent =
            last_error_at.is_some_and(|at| at.elapsed().unwrap_or_default().as_secs() < 60);
        let failing = state.failures >= 3 && recent;
        LoopHealth {
            name: self.task,
            failing,
            last_success: state.last_success,
            last_error_at,
            last_error,
        }
    }

    /// Records the result of one round. After an error it waits, so that the caller can just loop.
    pub(crate) async fn check<T>(&self, result: Result<T, sqlx::Error>) -> Option<T> {
        match result {
            Ok(value) => {
                let mut state = self.state.lock();
                (state.failures, state.last_success) = (0, Some(SystemTime::now()));
                if std::mem::take(&mut state.reported) {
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
        let (mut state, task, error) = (self.state.lock(), self.task, describe(error));
        if let Some(repeats) = self.throttle.admit() {
            state.reported = true;
            tracing::warn!(task, ?error, repeats, "a database call failed and will be repeated");
        }
        state.last_error = Some((SystemTime::now(), error));
        let backoff = FIRST_BACKOFF * (1 << state.failures.min(8));
        state.failures = state.failures.saturating_add(1);
        backoff.min(LONGEST_BACKOFF)
    }
}
