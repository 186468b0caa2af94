//! A subscription's handler and options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::handler::{BatchHandler, Callback};
use super::rules::policy::Policy;
use super::slots::Slots;
use crate::store::GroupLimits;
use crate::time::Micros;

/// Everything that `.replace()` replaces.
pub(super) struct Plan {
    pub(super) handler: BatchHandler,
    pub(super) callback: Option<Callback>,
    pub(super) concurrency: usize,
    pub(super) batch_size: usize,
    pub(super) batch_wait: Duration,
    /// A batch may have several messages of one ordering key.
    pub(super) runs: bool,
    pub(super) timeout: Duration,
    pub(super) retention: Option<Duration>,
    pub(super) limits: GroupLimits,
    pub(super) policy: Policy,
    /// Where the group starts, if it is new.
    pub(super) since: Option<Micros>,
    /// The concurrency that a pattern's subscriptions share. `None` for a subscription to one topic.
    pub(super) slots: Option<Arc<Slots>>,
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}
