//! The admin API for runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::client::check_signal;
use super::names::{run_key, runs_topic};
use crate::admin::{
    Admin, By, Cursor, Filter, Phase, RunInfo, RunPage, RunStatus, Status, StepInfo,
};
use crate::limits::check_count;
use crate::store::Audit;
use crate::store::workflow::{RUNS, Repair};
use crate::{Encode, Error};

const LONGEST_PAGE: usize = 1000;
const LONGEST_SEARCH: Duration = Duration::from_secs(1);
const MOST_WAITS: usize = 100;

impl Admin {
    /// The names of the workflows that have been registered or started, in order.
    ///
    /// The runs of one are the messages of the topic `workflow:NAME`, which is what
    /// [`stats`](Self::stats) counts and [`pause`](Self::pause) takes.
    pub async fn workflows(&self) -> Result<Vec<String>, Error> {
        let topics = self.store.catalog().await?.topics.into_keys();
        Ok(topics.filter_map(|topic| topic.strip_prefix(RUNS).map(String::from)).collect())
    }

    /// Up to `limit` runs of a workflow, of at most 1,000, newest first. For more, pass the page's `next`
    /// as `after`.
    pub async fn runs(
        &self,
        workflow: &str,
        status: Option<RunStatus>,
        mut after: Option<Cursor>,
        limit: usize,
    ) -> Result<RunPage, Error> {
        let all = Filter::new().topic(runs_topic::<()>(workflow)?.name());
        let filter = match status {
            None => all,
            Some(RunStatus::Pending) => all.status(Status::Pending).phase(Phase::Ready),
            Some(RunStatus::Waiting) => all.status(Status::Pending).phase(Phase::Delayed),
            Some(RunStatus::Running) => all.status(Status::Running),
            Some(RunStatus::Stuck) => all.status(Status::Dead),
            Some(RunStatus::Done) => all.status(Status::Done),
            Some(RunStatus::Failed | RunStatus::Cancelled) => all.status(Status::Closed),
        };
        let (began, mut runs) = (Instant::now(), Vec::<RunInfo>::new());
        loop {
            let page = self.list(&filter, after, limit - runs.len()).await?;
            // A wildcard subscription has copies of these messages.
            let ours = page
                .entries
                .iter()
                .filter(|it| it.state.group.as_ref().is_none_or(|it| it == crate::DEFAULT_GROUP));
            let ids: Vec<u64> = ours.map(|entry| entry.id).collect();
            let mut found = self.store.runs_by_id(&ids).await?;
            found.retain(|run| status.is_none_or(|status| run.status == status));
            found.sort_by_cached_key(|run| ids.iter().position(|id| *id == run.id));
            runs.extend(found);
            after = page.next;
            if after.is_none() || runs.len() >= limit || began.elapsed() >= LONGEST_SEARCH {
                return Ok(RunPage { runs, next: after });
            }
        }
    }

    /// One run, with its result or with what it waits for. `None` if it is unknown or purged.
    pub async fn run(&self, workflow: &str, key: &str) -> Result<Option<RunInfo>, Error> {
        let found = self.store.find_runs(&[Arc::new(run_key(workflow, key)?)]).await?;
        let Some(mut run) = found.into_iter().flatten().map(|it| it.info).next() else {
            return Ok(None);
        };
        if !run.status.is_finished() {
            run.waiting_for = self.store.run_steps(run.id, 0, MOST_WAITS, true).await?;
        }
        Ok(Some(run))
    }

    /// The runs that have this key: at most one for each workflow.
    pub async fn find_runs(&self, key: &str) -> Result<Vec<RunInfo>, Error> {
        let mut runs = Vec::new();
        for message in self.find_by_key(key).await? {
            if let Some(workflow) = message.topic.strip_prefix(RUNS) {
                runs.extend(self.run(workflow, key).await?);
            }
        }
        Ok(runs)
    }

    /// Up to `limit` steps of the run with this id, of at most 1,000, oldest first. For more, pass the last
    /// [`position`](StepInfo::position) as `after`.
    pub async fn timeline(
        &self,
        run: u64,
        after: Option<u32>,
        limit: usize,
    ) -> Result<Vec<StepInfo>, Error> {
        check_count("the limit", limit, 1..=LONGEST_PAGE)?;
        Ok(self.store.run_steps(run, after.unwrap_or(0), limit, false).await?)
    }

    /// Cancels a run, also one that is stuck. Steps that are under way finish, no other starts, and its
    /// compensations run. It is refused for a run that has finished.
    pub async fn cancel_run(&self, workflow: &str, key: &str, by: &By) -> Result<(), Error> {
        self.repair(workflow, key, ("cancel run", ""), Repair::Cancel, by).await
    }

    /// Has a stuck run go on, or a failed run go on from the step that failed, with fresh retries.
    ///
    /// It is refused for any other run, and for a failed run that its compensations have undone.
    pub async fn retry_run(&self, workflow: &str, key: &str, by: &By) -> Result<(), Error> {
        self.repair(workflow, key, ("retry run", ""), Repair::Retry, by).await
    }

    /// Sends a signal to a run. For JSON that is already text, pass a [`Raw`](crate::Raw).
    ///
    /// If the run is stuck on a signal of this name that cannot be decoded, this one replaces that, and
    /// the run goes on. It is refused for a run that has finished, or has not been started.
    pub async fn signal_run(
        &self,
        workflow: &str,
        key: &str,
        signal: &str,
        payload: &impl Encode,
        by: &By,
    ) -> Result<(), Error> {
        let repair = Repair::Signal(signal.into(), check_signal(signal, payload)?.0);
        self.repair(workflow, key, ("signal run", &format!(" signal={signal:?}")), repair, by).await
    }

    async fn repair(
        &self,
        workflow: &str,
        key: &str,
        (action, detail): (&'static str, &str),
        repair: Repair,
        by: &By,
    ) -> Result<(), Error> {
        let run = run_key(workflow, key)?;
        by.check()?;
        let audit = Audit::new(by, action, format!("workflow={workflow:?} key={key:?}{detail}"));
        self.store.repair_run(&run, &repair, &audit).await
    }
}
