//! What all subscriptions of one queue share.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashSet;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::calls::Calls;
use super::meter::Meters;
use super::scan::Scan;
use super::settle::{self, Settler};
use super::{Verdict, plan};
use crate::Config;
use crate::budget::Budget;
use crate::health::Monitor;
use crate::runner::Runner;
use crate::send::Outbox;
use crate::store::{self, Fence, Store, Stray};

#[derive(Debug)]
pub(crate) struct Instance {
    pub(crate) config: Config,
    pub(crate) store: Arc<Store>,
    pub(crate) outbox: Arc<Outbox>,
    /// Until when the last heartbeat keeps others away from our claims.
    alive_until: watch::Sender<Instant>,
    /// Goes up when a heartbeat comes too late, after which older claims may be gone.
    term: AtomicU64,
    /// The tokens of the claims that are in memory.
    pub(crate) tokens: DashSet<u64>,
    pub(crate) calls: Calls,
    /// The other instances whose heartbeat has stopped.
    pub(crate) silent: Mutex<HashSet<u64>>,
    pub(super) shutdown: CancellationToken,
    pub(crate) monitor: Monitor,
    pub(crate) meters: Meters,
    pub(super) scan: Scan,
    pub(super) settler: Settler,
    /// The bytes that are claimed and not yet started.
    pub(super) ahead: Arc<Budget>,
    /// One suspect at a time, so that a crash points at one message.
    pub(super) suspect: Arc<Semaphore>,
    pub(super) settles: Arc<Runner>,
    next_token: AtomicU64,
}

/// Keeps a token registered for as long as any message of its claim is in memory.
#[derive(Debug)]
pub(super) struct Ticket {
    pub(super) token: u64,
    term: u64,
    instance: Arc<Instance>,
}

impl Instance {
    pub(crate) fn new(config: Config, store: Arc<Store>, shutdown: CancellationToken) -> Arc<Self> {
        let monitor = Monitor::default();
        Arc::new(Self {
            outbox: Arc::new(Outbox::new(store.clone(), &config)),
            store,
            alive_until: watch::Sender::new(Instant::now()),
            term: AtomicU64::new(0),
            tokens: DashSet::new(),
            calls: Calls::default(),
            silent: Mutex::default(),
            shutdown,
            scan: Scan::default(),
            settler: Settler::new(),
            ahead: Budget::new(config.channel_bytes),
            suspect: Arc::new(Semaphore::new(1)),
            settles: monitor.runner("settle", ""),
            next_token: AtomicU64::new(store::random_id()),
            config,
            monitor,
            meters: Meters::default(),
        })
    }

    pub(crate) async fn scan(self: Arc<Self>) {
        self.monitor.runner("scan", "").run(self.scan.task(&self.store)).await;
    }

    pub(crate) async fn settle(self: Arc<Self>) {
        self.settler.run(&self).await;
    }

    /// Writes verdicts now, passing over locked and lost rows. Returns how many were written.
    pub(crate) async fn write(&self, verdicts: Vec<Verdict>) -> store::Result<usize> {
        if verdicts.is_empty() {
            return Ok(0);
        }
        Ok(settle::write(&self.store, &verdicts).await?.written.iter().flatten().count())
    }

    /// Gives back claims of subscriptions that have ended.
    pub(crate) async fn release(&self, strays: &[Stray]) -> store::Result<()> {
        if !strays.is_empty() {
            let fences: Vec<Fence> = strays.iter().map(|stray| stray.fence).collect();
            self.store
                .settle(&fences, |index| plan::release(strays[index].counts, strays[index].dead))
                .await?;
        }
        Ok(())
    }

    /// Takes note of a heartbeat.
    pub(crate) fn renew(&self, until: Instant) {
        self.term.fetch_add(u64::from(!self.is_alive()), Relaxed);
        self.alive_until.send_replace(until);
    }

    pub(crate) fn close(&self) {
        self.settler.close();
    }

    /// Registered before the claim is sent, or upkeep could take its rows for strays.
    pub(super) fn ticket(self: &Arc<Self>) -> Ticket {
        let token = self.next_token.fetch_add(1, Relaxed);
        self.tokens.insert(token);
        let instance = self.clone();
        Ticket { token, term: self.term.load(Relaxed), instance }
    }

    pub(super) fn is_alive(&self) -> bool {
        *self.alive_until.borrow() > Instant::now()
    }

    /// Waits for a live heartbeat. Without one, others would take whatever we claim.
    pub(super) async fn alive(&self) {
        let mut until = self.alive_until.subscribe();
        let _ = until.wait_for(|until| *until > Instant::now()).await;
    }
}

impl Ticket {
    /// The heartbeat has not lapsed since the claim, so nobody can have taken it.
    pub(super) fn is_safe(&self) -> bool {
        self.instance.is_alive() && self.instance.term.load(Relaxed) == self.term
    }

    /// Waits until it is not safe.
    pub(super) async fn lapsed(&self) {
        while self.is_safe() {
            let until = *self.instance.alive_until.borrow();
            sleep_until(until).await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.instance.tokens.remove(&self.token);
    }
}
