//! How each of a bridge's loops is doing.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Error;
use crate::failure::describe;
use crate::throttle::Throttle;

const STARTING: &str = "it is starting";
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

/// Whether a bridge can do its work, from [`Bridge::health`](super::Bridge::health).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BridgeHealth {
    /// No link has a problem.
    pub healthy: bool,
    /// Each connection to the broker, and each background loop.
    pub links: Vec<LinkHealth>,
}

/// How one connection or loop of a bridge is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LinkHealth {
    /// Such as `publisher`, or `consumer of` and a queue's name.
    pub name: String,
    /// What keeps it from working now.
    pub problem: Option<String>,
    /// When it last began or stopped working, by this machine's clock.
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
}

#[derive(Debug)]
pub(crate) struct Link {
    pub(super) name: String,
    state: Mutex<State>,
    changed: Notify,
    throttle: Throttle,
}

#[derive(Debug)]
struct State {
    problem: Option<String>,
    since: Instant,
    /// The same moment by the clock, kept so that each look at the health gives the same time.
    changed_at: SystemTime,
    logged: bool,
}

impl Link {
    pub(super) fn new(name: String) -> Self {
        let problem = Some(STARTING.to_owned());
        let state = Mutex::new(State {
            problem,
            since: Instant::now(),
            changed_at: SystemTime::now(),
            logged: false,
        });
        Self { name, state, changed: Notify::new(), throttle: Throttle::default() }
    }

    pub(super) fn up(&self) {
        let mut state = self.state.lock();
        if state.problem.take().is_some() {
            (state.since, state.changed_at) = (Instant::now(), SystemTime::now());
            self.changed.notify_waiters();
        }
        if std::mem::take(&mut state.logged) {
            tracing::info!(link = ?self.name, "the bridge works again");
        }
    }

    pub(super) fn down(&self, problem: String) {
        let starting = self.is_starting();
        let mut state = self.state.lock();
        if let Some(repeats) = self.throttle.admit() {
            state.logged = true;
            tracing::warn!(link = ?self.name, ?problem, repeats, "the bridge is held up and will try again");
        }
        if state.problem.replace(problem).is_none() {
            (state.since, state.changed_at) = (Instant::now(), SystemTime::now());
        }
        if starting {
            self.changed.notify_waiters();
        }
    }

    pub(super) fn is_starting(&self) -> bool {
        self.state.lock().problem.as_deref() == Some(STARTING)
    }

    /// Records a problem, and waits longer the longer it has lasted.
    pub(super) async fn back_off(&self, problem: String) {
        self.down(problem);
        let lasted = self.state.lock().since.elapsed();
        let wait = (lasted / 4).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        tokio::time::sleep(wait.mul_f64(0.75 + fastrand::f64() / 2.0)).await;
    }

    /// Records a loop's round, which says whether more work waits, and sleeps until the next.
    pub(super) async fn pace(&self, round: Result<bool, Error>, interval: Duration) {
        match round {
            Ok(more) => {
                self.up();
                if !more {
                    tokio::time::sleep(interval).await;
                }
            }
            Err(error) => self.back_off(describe(&error)).await,
        }
    }

    /// Returns once it works or its first attempt has failed, or after `longest`.
    pub(super) async fn recovery(&self, longest: Duration) {
        let changed = self.changed.notified();
        if self.problem().is_some() {
            let _ = tokio::time::timeout(longest, changed).await;
        }
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.state.lock().problem.clone()
    }

    /// How long it has worked without a break.
    pub(super) fn uptime(&self) -> Option<Duration> {
        let state = self.state.lock();
        state.problem.is_none().then(|| state.since.elapsed())
    }

    pub(super) fn health(&self) -> LinkHealth {
        let state = self.state.lock();
        LinkHealth {
            name: self.name.clone(),
            problem: state.problem.clone(),
            since: state.changed_at,
        }
    }
}
