//! The bridge's loops over the database, which show in its own health as well as in the queue's.

use std::sync::Arc;
use std::time::Duration;

use super::link::Link;
use super::shared::Shared;
use crate::Error;
use crate::failure::describe;
use crate::runner::Task;

pub(super) trait Poll: Send + 'static {
    /// Does one batch, and returns whether more is waiting.
    fn run_once(&mut self) -> impl Future<Output = Result<bool, Error>> + Send;
}

/// Runs `poll` until the bridge stops. `kind` names it to the queue, and `name` to the bridge.
pub(super) fn spawn(
    shared: &Shared,
    kind: &'static str,
    name: String,
    interval: Duration,
    poll: impl Poll,
) {
    let link = shared.link(name);
    link.up();
    shared.run(kind, Polling { poll, link, interval, more: false });
}

struct Polling<P> {
    poll: P,
    link: Arc<Link>,
    interval: Duration,
    more: bool,
}

impl<P: Poll> Task for Polling<P> {
    type Error = Error;

    async fn run_once(&mut self) -> Result<(), Error> {
        self.more =
            self.poll.run_once().await.inspect_err(|error| self.link.show(describe(error)))?;
        self.link.up();
        Ok(())
    }

    async fn wait(&mut self) {
        if !self.more {
            tokio::time::sleep(self.interval).await;
        }
    }
}
