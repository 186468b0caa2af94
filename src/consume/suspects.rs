//! Running messages that have been in crashes so that the next crash points at one of them.
//!
//! An instance runs one suspect at a time, beside its other work. One that crashes even then is
//! isolated: the instance runs nothing else while it has it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{
    OwnedRwLockReadGuard, OwnedRwLockWriteGuard, OwnedSemaphorePermit, RwLock, Semaphore,
};
use tokio::time::{Instant, timeout};

/// How long other work is held back at first, while the calls that are running finish.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_PATIENCE: Duration = Duration::from_secs(600);
/// After waiting in vain, other work gets this many times as long.
const REST_FACTOR: u32 = 4;

#[derive(Debug)]
pub(super) struct Suspects {
    /// Has one permit, for the suspect that runs.
    one: Arc<Semaphore>,
    /// Every ordinary call holds a read lock on it, and an isolated message holds the write lock.
    gate: Arc<RwLock<()>>,
    /// When to try isolating again, and how long to wait then.
    next_try: Mutex<(Instant, Duration)>,
}

/// The right to run one suspect.
#[derive(Debug)]
pub(super) struct Containment {
    _one: OwnedSemaphorePermit,
    alone: Option<OwnedRwLockWriteGuard<()>>,
}

/// The right to run one ordinary call.
pub(super) type Admission = OwnedRwLockReadGuard<()>;

impl Containment {
    pub(super) fn is_isolation(&self) -> bool {
        self.alone.is_some()
    }
}

impl Suspects {
    pub(super) fn new() -> Self {
        let next_try = Mutex::new((Instant::now(), FIRST_PATIENCE));
        Self { one: Arc::new(Semaphore::new(1)), gate: Arc::default(), next_try }
    }

    pub(super) fn may_contain(&self) -> bool {
        self.one.available_permits() > 0
    }

    pub(super) fn may_isolate(&self) -> bool {
        self.may_contain() && self.next_try.lock().0 <= Instant::now()
    }

    pub(super) fn contain(&self) -> Option<Containment> {
        Some(Containment { _one: self.one.clone().try_acquire_owned().ok()?, alone: None })
    }

    /// Stops new calls and waits for the running ones. It gives up if they take too long, and waits
    /// twice as long at the next try.
    pub(super) async fn isolate(&self) -> Option<Containment> {
        let (containment, (_, patience)) = (self.contain()?, *self.next_try.lock());
        let alone = timeout(patience, self.gate.clone().write_owned()).await.ok();
        *self.next_try.lock() = match alone {
            Some(_) => (Instant::now(), FIRST_PATIENCE),
            None => (Instant::now() + patience * REST_FACTOR, (patience * 2).min(LONGEST_PATIENCE)),
        };
        Some(Containment { alone: Some(alone?), ..containment })
    }

    /// `None` while a message is isolated, or is about to be.
    pub(super) fn try_admit(&self) -> Option<Admission> {
        self.gate.clone().try_read_owned().ok()
    }

    pub(super) async fn admit(&self) -> Admission {
        self.gate.clone().read_owned().await
    }
}
