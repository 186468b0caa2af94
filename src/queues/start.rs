//! Starting one database's queue, again and again until that works, and stopping it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sqlx::MySqlPool;
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::failure::describe;
use crate::instance::{Member, Thread};
use crate::runner::Runner;
use crate::store::Sharing;
use crate::{Config, Error, Failure, Queue, QueueBuilder};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Each attempt opens several connections.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(super) type Customize = Box<dyn Fn(&str, QueueBuilder) -> QueueBuilder + Send + Sync>;
type Setup = Box<dyn Fn(String, Queue) -> BoxFuture<'static, Result<(), Error>> + Send + Sync>;
pub(super) type FirstAttempt = oneshot::Receiver<Result<Queue, Error>>;

/// How each queue is made.
pub(super) struct Recipe {
    pub(super) config: Config,
    pub(super) migrates: bool,
    pub(super) customize: Customize,
    pub(super) setup: Setup,
    pub(super) sharing: Arc<Sharing>,
    pub(super) thread: Arc<Thread>,
    #[cfg(feature = "cron")]
    pub(super) schedules: Arc<crate::cron::Owners>,
}

pub(super) struct Database {
    /// Its queue, or why it has none yet. The sender is dropped when the queue has stopped.
    state: watch::Receiver<Result<Queue, String>>,
    stop: CancellationToken,
}

impl Database {
    /// Starts its queue in a task of `running`, which ends once `stop` has been cancelled.
    pub(super) fn start(
        recipe: Arc<Recipe>,
        name: String,
        pool: MySqlPool,
        stop: CancellationToken,
        running: &TaskTracker,
    ) -> (Self, FirstAttempt) {
        let (publish, state) = watch::channel(Err("it has not answered yet".into()));
        let (database, (tell, first)) = (Self { state, stop: stop.clone() }, oneshot::channel());
        running.spawn(async move {
            let runner = Runner::new("start", format!("database {name:?}"));
            let (mut tell, mut pause) = (Some(tell), FIRST_PAUSE);
            while let Some(attempt) = recipe.attempt(&name, &pool, &stop).await {
                let state = attempt.as_ref().cloned().map_err(|error| describe(error));
                drop(publish.send_replace(state.clone()));
                tell.take().map(|tell| tell.send(attempt));
                match state {
                    Ok(queue) => {
                        runner.succeeded();
                        stop.cancelled().await;
                        return queue.shutdown().await;
                    }
                    Err(why) => runner.failed(why),
                };
                stop.run_until_cancelled(sleep(pause)).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        });
        (database, first)
    }

    pub(super) fn queue(&self) -> Result<Queue, String> {
        self.state.borrow().clone()
    }

    pub(super) async fn stop(mut self) {
        self.stop.cancel();
        while self.state.changed().await.is_ok() {}
    }
}

impl Recipe {
    /// Leaves nothing running unless it succeeds. `None` if it was stopped.
    async fn attempt(
        &self,
        name: &str,
        pool: &MySqlPool,
        stop: &CancellationToken,
    ) -> Option<Result<Queue, Error>> {
        let mut opened = None;
        let start = async {
            let queue = self.sharing.in_turn(pool, self.open(name, pool)).await?;
            opened = Some(queue.clone());
            (self.setup)(name.into(), queue.clone()).await.map(|()| queue)
        };
        let result = stop.run_until_cancelled(AssertUnwindSafe(start).catch_unwind()).await;
        let result = result.map(|result| {
            result.unwrap_or_else(|panic| Err(Error::invalid(Failure::from_panic(&*panic).reason)))
        });
        if let Some(queue) = opened.filter(|_| !matches!(result, Some(Ok(_)))) {
            queue.shutdown().await;
        }
        result
    }

    async fn open(&self, name: &str, pool: &MySqlPool) -> Result<Queue, Error> {
        if self.migrates {
            crate::migrate(pool).await?;
        }
        let builder = Queue::builder(pool.clone()).config(self.config.clone());
        let member = Member {
            name: name.into(),
            sharing: self.sharing.clone(),
            thread: self.thread.clone(),
            #[cfg(feature = "cron")]
            schedules: self.schedules.clone(),
        };
        (self.customize)(name, builder).build_as(member).await
    }
}
