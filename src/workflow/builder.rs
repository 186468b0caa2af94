//! The builder that `Queue::workflow` returns.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::calls::encode;
use super::execution::Defaults;
use super::names::{runs_topic, signals_topic};
use super::runner::Runner;
use super::{Run, Workflow};
use crate::limits::{LONGEST, MILLISECOND, check_duration};
use crate::throttle::Throttle;
use crate::{Decode, Encode, Error, Failure, Layer, Queue, Raw, Retry, SubscribeBuilder, Topic};

/// A delivery of a signal only waits for a commit that it shares with others.
const SIGNALS_AT_ONCE: usize = 256;
/// What a delivery may take beyond its steps, to read and write their records.
const MARGIN: Duration = Duration::from_secs(60);

/// A workflow's options. Give it its function with [`handle`](Self::handle), and await that.
///
/// An option that is left out comes from the queue's [`Config`](crate::Config). The limits count runs
/// that are executing, and each resume after a wait is a start. A run that waits counts for none.
#[must_use = "no run is executed until `.handle(...)` is awaited"]
pub struct WorkflowBuilder<I, O> {
    queue: Queue,
    workflow: Workflow<I, O>,
    runs: SubscribeBuilder<Raw>,
    retry: Option<Retry>,
    max_retries: Option<u32>,
    timeout: Option<Duration>,
    retention: Option<Duration>,
}

macro_rules! as_for_a_subscription {
    ($($option:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("As [`SubscribeBuilder::", stringify!($option), "`].")]
        pub fn $option(self, $($argument: $type),*) -> Self {
            Self { runs: self.runs.$option($($argument),*), ..self }
        }
    )*};
}

impl<I: Decode, O: Encode> WorkflowBuilder<I, O> {
    pub(super) fn new(queue: &Queue, workflow: Workflow<I, O>) -> Self {
        // A bad name is reported by `handle`.
        let runs = queue.subscribe(&runs_topic(workflow.name()).unwrap_or(Topic::new("")));
        let (retry, max_retries, timeout, retention) = Default::default();
        Self { queue: queue.clone(), workflow, runs, retry, max_retries, timeout, retention }
    }

    as_for_a_subscription! {
        concurrency(runs: usize);
        global_concurrency(runs: usize);
        rate_limit(starts: u32, period: Duration);
        tenant_concurrency(runs: usize);
        tenant_rate_limit(starts: u32, period: Duration);
        layer(layer: impl Layer);
        replace();
    }

    /// The wait after each failure of a step.
    pub fn retry(self, policy: impl Into<Retry>) -> Self {
        let policy = policy.into();
        Self { runs: self.runs.retry(policy.clone()), retry: Some(policy), ..self }
    }

    /// How often a step runs again after its first failure, before it has failed for good.
    pub fn max_retries(self, retries: u32) -> Self {
        Self { max_retries: Some(retries), ..self }
    }

    /// Cancels an attempt of a step that runs longer, which is a failure. A run as a whole has no limit.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long a finished run stays, with its result, its steps and its key.
    pub fn retention(self, retention: Duration) -> Self {
        Self { runs: self.runs.retention(retention), retention: Some(retention), ..self }
    }

    /// Starts executing runs. An error from the function fails its run for good.
    ///
    /// # Errors
    ///
    /// Those of [`SubscribeBuilder::handle`].
    pub async fn handle<F, Fut>(self, function: F) -> Result<(), Error>
    where
        F: FnOnce(Run<I>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
    {
        let Self { queue, workflow, runs, .. } = self;
        let (config, signals) = (&queue.instance().config, signals_topic(workflow.name())?);
        let timeout = self.timeout.unwrap_or(config.handler_timeout);
        check_duration("the timeout", timeout, MILLISECOND)?;
        let retry = self.retry.unwrap_or_else(|| config.retry.clone());
        let max_retries = self.max_retries.or(retry.retries()).unwrap_or(config.max_retries);
        let (longest, failure_log) = (timeout.max(config.handler_timeout), Throttle::default());
        let runner = Arc::new(Runner {
            engine: queue.workflows.clone(),
            workflow: workflow.name().into(),
            defaults: Arc::new(Defaults { retry, max_retries, timeout, longest, failure_log }),
            cache: Default::default(),
        });

        let executor = runner.clone();
        let execute = move |message| async move {
            let program = |run| -> futures_util::future::BoxFuture<'static, _> {
                Box::pin(async move { function(run).await.and_then(|result| encode(&result)) })
            };
            executor.execute(message, program).await
        };
        runs.timeout((longest * 2 + MARGIN).min(LONGEST)).handle(execute).await?;

        // A signal that cannot be stored is dead, and must not hold up the run's later ones.
        let signals =
            queue.subscribe(&signals).concurrency(SIGNALS_AT_ONCE).move_on_after_dead_letter();
        let signals = self.retention.into_iter().fold(signals, SubscribeBuilder::retention);
        signals.replace().handle(move |message| async move { runner.deliver(message).await }).await
    }
}

impl<I, O> fmt::Debug for WorkflowBuilder<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkflowBuilder").field("workflow", &self.workflow).finish_non_exhaustive()
    }
}
