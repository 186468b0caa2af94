//! Stopping the calls whose message another instance has taken or an operator has cancelled, and giving
//! up on those that block their thread.

use std::sync::Arc;

use crate::consume::Subscriptions;
use crate::instance::Instance;
use crate::runner::Task;
use crate::store::{self, Fence};

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("{0} calls of handlers block their thread past their timeout, and cannot be cancelled")]
    Blocked(usize),
}

pub(super) struct Watchdog(pub(super) Arc<Subscriptions>);

impl Task for Watchdog {
    type Error = Error;

    async fn run_once(&mut self) -> Result<(), Error> {
        let (Instance { store, .. }, shared) = (&*self.0.instance, &self.0.shared);
        let blocked = shared.abandon_blocked(store.outages());
        // Younger calls are left alone, so that quick handlers cost no statement.
        let old = shared.calls.older_than(super::pace(&self.0.instance));
        let claims: Vec<Fence> = old.iter().map(|(fence, _)| *fence).collect();
        let revoked = store.revoked(&claims).await?;
        for (call, reason) in
            old.iter().filter_map(|(fence, call)| Some((call, revoked.get(fence)?)))
        {
            call.request(*reason);
        }
        if blocked > 0 { Err(Error::Blocked(blocked)) } else { Ok(()) }
    }

    async fn wait(&mut self) {
        tokio::time::sleep(super::pace(&self.0.instance)).await;
    }
}
