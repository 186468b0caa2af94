//! Showing a bridge's problems in its queue's health, and to `doctor`, which sees only the database.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::shared::Shared;
use crate::runner::Task;
use crate::store;

const INTERVAL: Duration = Duration::from_millis(500);
/// The record of a process that has crashed counts for no longer than this.
const RECORD_LASTS: Duration = Duration::from_secs(30);
const LAST_WRITE_PATIENCE: Duration = Duration::from_secs(2);

/// Keeps the database's record current until the bridge stops, and then deletes it.
pub(super) async fn record(shared: Arc<Shared>) {
    let (runner, id) = (shared.runner("bridge problems"), uuid::Uuid::new_v4().as_u64_pair().1);
    let mut task = Record { shared: &shared, id, written: Some(Vec::new()), at: Instant::now() };
    while shared.stop.run_until_cancelled(runner.round(&mut task)).await.is_some() {}
    let _ = timeout(LAST_WRITE_PATIENCE, task.run_once()).await;
}

struct Record<'a> {
    shared: &'a Shared,
    id: u64,
    /// `None` after a write whose outcome is unknown.
    written: Option<Vec<String>>,
    at: Instant,
}

impl Task for Record<'_> {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        self.shared.deaths.flush();
        let problems = self.shared.problems();
        let ageing = !problems.is_empty() && self.at.elapsed() > RECORD_LASTS / 3;
        if ageing || self.written.as_ref() != Some(&problems) {
            self.written = None;
            self.shared.store.record_problems(self.id, &problems, RECORD_LASTS).await?;
            (self.written, self.at) = (Some(problems), Instant::now());
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(INTERVAL).await;
    }
}
