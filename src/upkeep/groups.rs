//! Checking that the groups of our subscriptions still exist.

use std::sync::Arc;

use tokio::time::sleep;

use crate::consume::Subscriptions;
use crate::runner::Task;
use crate::store;

pub(super) struct Groups(pub(super) Arc<Subscriptions>);

impl Task for Groups {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        self.0.check_groups().await
    }

    async fn wait(&mut self) {
        sleep(super::pace(&self.0.instance)).await;
    }
}
