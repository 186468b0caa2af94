//! Sharing the queue's own connections between the databases of one server.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::MySqlPool;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::idle::Stock;

/// Two for each [`Purpose`], so that one database can never hold all of those.
pub(crate) const LEAST_CONNECTIONS: usize = 10;
pub(crate) const DEFAULT_CONNECTIONS: usize = 24;
const OPENING_AT_ONCE: usize = 4;
/// A queue that takes longer than this to open lets the next one begin beside it.
const LONGEST_TURN: Duration = Duration::from_secs(1);

/// One database that keeps failing costs the others their connections no more often than this.
const DISTRUST_EVERY: Duration = Duration::from_secs(10);

/// Each has connections of its own, because a call for one purpose may wait for a call for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    Work,
    Heartbeat,
    Publishing,
    Peeks,
    Admin,
}

/// Connections with the same address, account, protection and settings can stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Login {
    host: String,
    port: u16,
    socket: Option<PathBuf>,
    user: String,
    ssl_mode: u8,
    session: String,
}

#[derive(Debug)]
pub(crate) struct Sharing {
    /// For each login.
    connections: usize,
    stocks: Mutex<HashMap<(Login, Purpose), Weak<Stock>>>,
    hosts: Mutex<HashMap<(String, u16), Arc<Host>>>,
}

#[derive(Debug)]
pub(super) struct Host {
    opening: Semaphore,
    distrusted: Mutex<Option<Instant>>,
}

impl Host {
    /// One database notices a failover for all. The others might only read, which a former primary allows.
    pub(super) fn distrust(&self) {
        let mut last = self.distrusted.lock();
        if last.is_none_or(|at| at.elapsed() >= DISTRUST_EVERY) {
            *last = Some(Instant::now());
        }
    }

    pub(super) fn distrusted(&self) -> Option<Instant> {
        *self.distrusted.lock()
    }
}

impl Sharing {
    pub(crate) fn new(connections: usize) -> Self {
        Self { connections, stocks: Mutex::default(), hosts: Mutex::default() }
    }

    pub(super) fn stock(
        &self,
        pool: &MySqlPool,
        session: &str,
        purpose: Purpose,
        max_idle: Duration,
    ) -> Arc<Stock> {
        let options = pool.connect_options();
        let login = Login {
            host: options.get_host().into(),
            port: options.get_port(),
            socket: options.get_socket().cloned(),
            user: options.get_username().into(),
            ssl_mode: options.get_ssl_mode() as u8,
            session: session.into(),
        };
        let lesser = (self.connections / 8).max(2);
        let limit = if purpose == Purpose::Work { self.connections - 4 * lesser } else { lesser };
        let mut stocks = self.stocks.lock();
        let known = stocks.entry((login, purpose)).or_default();
        let stock = known.upgrade().unwrap_or_else(|| Stock::new(limit, max_idle));
        *known = Arc::downgrade(&stock);
        stock
    }

    pub(super) fn host(&self, pool: &MySqlPool) -> Arc<Host> {
        let options = pool.connect_options();
        let address = (options.get_host().to_owned(), options.get_port());
        let new =
            || Host { opening: Semaphore::new(OPENING_AT_ONCE), distrusted: Mutex::default() };
        self.hosts.lock().entry(address).or_insert_with(|| Arc::new(new())).clone()
    }

    /// Runs `open`, which makes connections of its own, beside only a few others on its server.
    pub(crate) async fn in_turn<T>(&self, pool: &MySqlPool, open: impl Future<Output = T>) -> T {
        let host = self.host(pool);
        let (turn, mut open) = (host.opening.acquire().await, Box::pin(open));
        if let Ok(opened) = timeout(LONGEST_TURN, &mut open).await {
            return opened;
        }
        drop(turn);
        open.await
    }
}
