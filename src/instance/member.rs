//! What a queue shares with the others of its [`Queues`](crate::Queues).

use std::sync::Arc;

use super::Thread;
use crate::store::Sharing;

/// What makes a queue one of several.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) sharing: Arc<Sharing>,
    pub(crate) thread: Arc<Thread>,
    #[cfg(feature = "cron")]
    pub(crate) schedules: Arc<crate::cron::Owners>,
}
