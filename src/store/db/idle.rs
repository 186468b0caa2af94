//! Open connections that are not in use, and the limit on them. The databases of one server may share these.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sqlx::{Connection, MySqlConnection};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::store::error::within;

/// A connection that one database has used so often, and so lately, is worth leaving to it: the next
/// would have to switch it, and prepare its statements again.
const BUSY_USES: u32 = 16;
const BUSY_WITHIN: Duration = Duration::from_millis(50);

/// A small pool of our own connections.
#[derive(Debug)]
pub(super) struct Stock {
    idle: Mutex<Vec<Idle>>,
    pub(super) limit: usize,
    /// Held for as long as a connection is in use.
    pub(super) permits: Semaphore,
    /// Databases that are slow need one of these too, so that together they leave most to the others.
    pub(super) slow_permits: Semaphore,
    max_idle: Duration,
}

#[derive(Debug)]
pub(super) struct Idle {
    pub(super) conn: MySqlConnection,
    pub(super) usage: Usage,
    since: Instant,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub(super) opened: Instant,
    /// Whose database it is in, if that is certain, and how often that one has used it in a row.
    pub(super) user: Option<u64>,
    pub(super) uses: u32,
}

impl Stock {
    pub(super) fn new(limit: usize, max_idle: Duration) -> Arc<Self> {
        let stock = Arc::new(Self {
            idle: Mutex::default(),
            limit,
            permits: Semaphore::new(limit),
            slow_permits: Semaphore::new((limit / 3).max(1)),
            max_idle,
        });
        tokio::spawn(close_stale(Arc::downgrade(&stock), max_idle));
        stock
    }

    /// Finds a connection for the holder of a permit: one of its own database, or else another's. With `None`
    /// it may open one. Those that were opened before `distrusted` may lead to a former primary.
    pub(super) fn take(&self, user: u64, distrusted: Option<Instant>) -> Option<Idle> {
        let trusted = |it: &Idle| distrusted.is_none_or(|at| it.usage.opened > at);
        let own = |it: &Idle| it.usage.user == Some(user);
        let busy = |it: &Idle| it.usage.uses >= BUSY_USES && it.since.elapsed() < BUSY_WITHIN;
        let mut idle = self.idle.lock();
        idle.retain(|it| it.since.elapsed() < self.max_idle * 3 / 2 && (trusted(it) || !own(it)));
        let full = idle.len() > self.permits.available_permits();
        let place = (idle.iter().rposition(own))
            .or_else(|| idle.iter().rposition(|it| trusted(it) && !busy(it)))
            .or_else(|| idle.iter().position(trusted).or(Some(0)).filter(|_| full))?;
        Some(idle.remove(place)).filter(trusted)
    }

    pub(super) fn put(&self, conn: MySqlConnection, usage: Usage) {
        self.idle.lock().push(Idle { conn, usage, since: Instant::now() });
    }

    /// Says goodbye, or the server would log each as an aborted connection.
    pub(super) async fn close(&self, which: impl Fn(&Idle) -> bool) {
        let idle: Vec<Idle> = self.idle.lock().extract_if(.., |idle| which(idle)).collect();
        let goodbye = |idle: Idle| within(Duration::from_secs(1), idle.conn.close());
        join_all(idle.into_iter().map(goodbye)).await;
    }
}

async fn close_stale(stock: Weak<Stock>, max_idle: Duration) {
    loop {
        sleep(max_idle / 2).await;
        let Some(stock) = stock.upgrade() else { return };
        stock.close(|idle| idle.since.elapsed() >= max_idle).await;
    }
}
