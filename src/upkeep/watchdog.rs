//! Stopping calls whose message another instance has taken, or that block their thread for good.

use std::sync::Arc;

use crate::consume::Instance;
use crate::runner::Task;
use crate::store::{self, Fence};

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("{0} calls of handlers block their thread past their timeout, and cannot be cancelled")]
    Blocked(usize),
}

pub(super) struct Watchdog(pub(super) Arc<Instance>);

impl Task for Watchdog {
    type Error = Error;

    async fn run_once(&mut self) -> Result<(), Error> {
        let Instance { calls, store, config, .. } = &*self.0;
        let blocked = calls.abandon_blocked();
        // Nobody takes a younger claim.
        let old = calls.older_than(config.heartbeat());
        let claims: Vec<Fence> = old.iter().map(|(fence, _)| *fence).collect();
        let lost = store.lost_claims(&claims).await?;
        old.iter().filter(|(fence, _)| lost.contains(fence)).for_each(|(_, call)| call.cancel());
        if blocked > 0 { Err(Error::Blocked(blocked)) } else { Ok(()) }
    }

    async fn wait(&mut self) {
        tokio::time::sleep(super::pace(&self.0)).await;
    }
}
