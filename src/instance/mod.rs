//! What every part of one queue shares, and whether its heartbeat protects its claims.

mod member;
mod thread;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashSet;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::Config;
use crate::health::Monitor;
use crate::hooks::Hooks;
use crate::send::Outbox;
use crate::store::{self, Store};
use crate::telemetry::Meters;
use crate::wake::Scan;
pub(crate) use member::Member;
pub(crate) use thread::Thread;

#[derive(Debug)]
pub(crate) struct Instance {
    pub(crate) config: Config,
    /// Its name, if it is one of several.
    pub(crate) database: Option<String>,
    pub(crate) thread: Arc<Thread>,
    pub(crate) store: Arc<Store>,
    pub(crate) outbox: Arc<Outbox>,
    pub(crate) hooks: Arc<Hooks>,
    pub(crate) scan: Scan,
    pub(crate) monitor: Monitor,
    pub(crate) meters: Meters,
    pub(crate) shutdown: CancellationToken,
    /// Tells that a group has a backfill to work off.
    pub(crate) backfills: Notify,
    /// The tokens of the claims that are in memory.
    pub(crate) tokens: DashSet<u64>,
    /// The other instances whose heartbeat has stopped.
    pub(crate) silent: Mutex<HashSet<u64>>,
    /// Until when the last heartbeat keeps others away from our claims.
    alive_until: watch::Sender<Instant>,
    /// How often a heartbeat has come too late, after which older claims may be gone.
    lapses: AtomicU64,
    next_token: AtomicU64,
}

/// A claim's token. It stays registered for as long as any message of the claim is in memory.
#[derive(Debug)]
pub(crate) struct Token {
    pub(crate) value: u64,
    lapses: u64,
    instance: Arc<Instance>,
}

impl Instance {
    pub(crate) fn new(
        config: Config,
        store: Arc<Store>,
        hooks: Hooks,
        member: Option<Member>,
        shutdown: CancellationToken,
    ) -> Arc<Self> {
        let hooks = Arc::new(hooks);
        let (database, thread) = member.map(|it| (it.name, it.thread)).unzip();
        crate::telemetry::describe_metrics();
        Arc::new(Self {
            outbox: Arc::new(Outbox::new(store.clone(), &config, hooks.clone())),
            hooks,
            scan: Scan::default(),
            monitor: Monitor::new(database.as_deref()),
            database,
            thread: thread.unwrap_or_default(),
            meters: Meters::default(),
            backfills: Notify::new(),
            tokens: DashSet::new(),
            silent: Mutex::default(),
            alive_until: watch::Sender::new(Instant::now()),
            lapses: AtomicU64::new(0),
            next_token: AtomicU64::new(store::random_id()),
            config,
            store,
            shutdown,
        })
    }

    /// Takes note of a heartbeat.
    pub(crate) fn renew(&self, until: Instant) {
        self.lapses.fetch_add(u64::from(!self.is_alive()), Relaxed);
        self.alive_until.send_replace(until);
    }

    /// Registered before the claim is sent, or the stuck-message reset could take its rows back.
    pub(crate) fn token(self: &Arc<Self>) -> Token {
        let value = self.next_token.fetch_add(1, Relaxed);
        self.tokens.insert(value);
        Token { value, lapses: self.lapses.load(Relaxed), instance: self.clone() }
    }

    fn is_alive(&self) -> bool {
        *self.alive_until.borrow() > Instant::now()
    }

    /// Waits for a live heartbeat. Without one, others would take whatever we claim.
    pub(crate) async fn alive(&self) {
        let _ = self.alive_until.subscribe().wait_for(|until| *until > Instant::now()).await;
    }
}

impl Token {
    /// The heartbeat has not lapsed since the claim, so nobody can have taken it.
    pub(crate) fn is_safe(&self) -> bool {
        self.instance.is_alive() && self.instance.lapses.load(Relaxed) == self.lapses
    }

    /// Waits until it is not safe, or will not be within `notice` unless a heartbeat succeeds.
    pub(crate) async fn lapses_within(&self, notice: Duration) {
        while self.is_safe() {
            let until = *self.instance.alive_until.borrow();
            match until.checked_sub(notice).filter(|at| *at > Instant::now()) {
                Some(at) => sleep_until(at).await,
                None => return,
            }
        }
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.instance.tokens.remove(&self.value);
    }
}
