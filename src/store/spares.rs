//! Passing a connection from one handler's transaction straight to the next.
//!
//! A trip through the pool costs two pings and four statements, which is more than a small
//! transaction does itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::Lease;

/// However busy the subscription, a connection goes back to the pool this often.
const LONGEST_LOAN: Duration = Duration::from_millis(200);
/// A connection that no handler takes goes back after once or twice this.
const UNWANTED_AFTER: Duration = Duration::from_millis(2);
/// A wait this long means that the pool is too small for its users, so nothing is kept for a while.
const SLOW_ACQUIRE: Duration = Duration::from_millis(50);
const RELIEF: Duration = Duration::from_secs(1);

/// One subscription's connections that are between two transactions.
#[derive(Debug, Default)]
pub(crate) struct Spares(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    leases: Vec<(Lease, Instant)>,
    reaping: bool,
    asked: bool,
}

impl Spares {
    pub(super) fn wants(&self, lease: &Lease) -> bool {
        lease.acquired.elapsed() < LONGEST_LOAN
    }

    pub(super) fn take(&self) -> Option<Lease> {
        let mut state = self.0.lock();
        state.asked = true;
        state.leases.pop().map(|(lease, _)| lease)
    }

    /// Whether any handler has begun a transaction.
    pub(crate) fn were_asked_for(&self) -> bool {
        self.0.lock().asked
    }

    pub(super) fn put(self: &Arc<Self>, lease: Lease) {
        let mut state = self.0.lock();
        state.leases.push((lease, Instant::now()));
        if !std::mem::replace(&mut state.reaping, true) {
            tokio::spawn(self.clone().reap());
        }
    }

    /// Dropping a lease cleans its connection and returns it.
    async fn reap(self: Arc<Self>) {
        loop {
            sleep(UNWANTED_AFTER).await;
            let mut state = self.0.lock();
            state.leases.retain(|(_, since)| since.elapsed() < UNWANTED_AFTER);
            state.reaping = !state.leases.is_empty();
            if !state.reaping {
                return;
            }
        }
    }
}

/// Whether anyone has lately had to wait for the pool.
#[derive(Debug, Default)]
pub(super) struct Pressure(Mutex<Option<Instant>>);

impl Pressure {
    pub(super) fn is_high(&self) -> bool {
        self.0.lock().is_some_and(|felt| felt.elapsed() < RELIEF)
    }

    pub(super) async fn watch<T>(&self, acquire: impl Future<Output = T>) -> T {
        let mut acquire = std::pin::pin!(acquire);
        loop {
            match timeout(SLOW_ACQUIRE, &mut acquire).await {
                Ok(acquired) => return acquired,
                Err(_) => *self.0.lock() = Some(Instant::now()),
            }
        }
    }
}
