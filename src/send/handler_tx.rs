//! Tying a handler's transactions to its messages.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Outbox, RunPosition};
use crate::store::TxClaim;

/// Ties a handler's transactions to its message.
pub(crate) struct HandlerTx {
    /// `None` for a message that a test made up, which has no row.
    pub(super) claim: Option<TxClaim>,
    /// If the message is part of a run of its ordering key.
    pub(crate) position: Option<RunPosition>,
    pub(crate) outbox: Arc<Outbox>,
    outcome: Mutex<TxOutcome>,
}

/// What became of the transactions of one delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TxOutcome {
    /// None was begun, or the last was rolled back on purpose.
    Unused,
    /// Dropped, still open, or its commit failed.
    Unfinished,
    Committed,
}

/// Written out, because the outbox holds the payloads of other messages.
impl fmt::Debug for HandlerTx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outcome().fmt(f)
    }
}

impl HandlerTx {
    #[cfg(any(feature = "testing", feature = "workflow"))]
    pub(crate) fn new(claim: Option<TxClaim>, outbox: Arc<Outbox>) -> Arc<Self> {
        Self::in_run(claim, None, outbox)
    }

    pub(crate) fn in_run(
        claim: Option<TxClaim>,
        position: Option<RunPosition>,
        outbox: Arc<Outbox>,
    ) -> Arc<Self> {
        Arc::new(Self { claim, position, outbox, outcome: Mutex::new(TxOutcome::Unused) })
    }

    pub(crate) fn outcome(&self) -> TxOutcome {
        *self.outcome.lock()
    }

    #[cfg(feature = "workflow")]
    pub(crate) fn claim(&self) -> Option<TxClaim> {
        self.claim.clone()
    }

    /// The handler has ended its claim by a write of its own.
    #[cfg(feature = "workflow")]
    pub(crate) fn settled(&self) {
        self.record(TxOutcome::Committed);
    }

    pub(super) fn record(&self, outcome: TxOutcome) {
        self.position
            .iter()
            .filter(|_| outcome == TxOutcome::Committed)
            .for_each(RunPosition::commit);
        let mut current = self.outcome.lock();
        if *current != TxOutcome::Committed {
            *current = outcome;
        }
    }
}
