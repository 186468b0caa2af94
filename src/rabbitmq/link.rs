//! How each of a bridge's loops is doing.

use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use tokio::sync::Notify;
use tokio::time::Instant;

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
    /// Each connection to the broker, each forwarder, and each background loop.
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
    /// When the problem counts as over, if nothing will say so.
    until: Option<Instant>,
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
            until: None,
            since: Instant::now(),
            changed_at: SystemTime::now(),
            logged: false,
        });
        Self { name, state, changed: Notify::new(), throttle: Throttle::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.until.is_some_and(|until| until <= Instant::now()) {
            self.recover(&mut state);
        }
        state
    }

    fn recover(&self, state: &mut State) {
        state.until = None;
        if state.problem.take().is_some() {
            (state.since, state.changed_at) = (Instant::now(), SystemTime::now());
            self.changed.notify_waiters();
        }
        if std::mem::take(&mut state.logged) {
            tracing::info!(link = ?self.name, "the bridge works again");
        }
    }

    pub(super) fn up(&self) {
        self.recover(&mut self.state());
    }

    pub(super) fn down(&self, problem: String) {
        if let Some(repeats) = self.throttle.admit() {
            self.state().logged = true;
            tracing::warn!(link = ?self.name, ?problem, repeats, "the bridge is held up and will try again");
        }
        self.show(problem);
    }

    /// As [`down`](Self::down), for a problem that is logged elsewhere.
    pub(super) fn show(&self, problem: String) {
        let starting = self.is_starting();
        let mut state = self.state();
        if state.problem.replace(problem).is_none() {
            (state.since, state.changed_at) = (Instant::now(), SystemTime::now());
        }
        if starting {
            self.changed.notify_waiters();
        }
    }

    /// For a problem that only a message can find. Its messages may be closed, or go to another
    /// instance, so it lapses unless it is met again.
    pub(super) fn down_for(&self, problem: String, span: Duration) {
        self.down(problem);
        let mut state = self.state();
        state.until = state.until.max(Some(Instant::now() + span));
    }

    pub(super) fn is_starting(&self) -> bool {
        self.state().problem.as_deref() == Some(STARTING)
    }

    /// The longer, the longer the problem has lasted.
    pub(super) fn backoff(&self) -> Duration {
        let wait = (self.state().since.elapsed() / 4).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        wait.mul_f64(0.75 + fastrand::f64() / 2.0)
    }

    /// Returns once it works or its first attempt has failed, or after `longest`.
    pub(super) async fn recovery(&self, longest: Duration) {
        let changed = self.changed.notified();
        if self.problem().is_some() {
            let _ = tokio::time::timeout(longest, changed).await;
        }
    }

    pub(super) fn problem(&self) -> Option<String> {
        self.state().problem.clone()
    }

    /// How long it has worked without a break.
    pub(super) fn uptime(&self) -> Option<Duration> {
        let state = self.state();
        state.problem.is_none().then(|| state.since.elapsed())
    }

    pub(super) fn health(&self) -> LinkHealth {
        let state = self.state();
        LinkHealth {
            name: self.name.clone(),
            problem: state.problem.clone(),
            since: state.changed_at,
        }
    }
}
