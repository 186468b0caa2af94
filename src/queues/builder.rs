//! The builder that `Queues::builder` returns.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use sqlx::MySqlPool;
use tokio::time::timeout;

use super::Queues;
use super::start::{Customize, FirstAttempt, Recipe};
use crate::admin::Admins;
use crate::store::{DEFAULT_CONNECTIONS, LEAST_CONNECTIONS, Sharing};
use crate::{Config, Error, Queue, QueueBuilder, limits};

/// With many databases, the default `scan_interval` is this for each, which makes 100 scans a second.
const SCAN_SPACING: Duration = Duration::from_millis(10);
/// How long a start waits for the last databases, once no other is getting ready.
const PATIENCE: Duration = Duration::from_secs(3);

/// The settings of [`Queues`].
#[must_use = "there are no queues until `.start(...)` is awaited"]
pub struct QueuesBuilder {
    databases: Vec<(String, MySqlPool)>,
    config: Config,
    connections: usize,
    migrates: bool,
    customize: Customize,
}

impl QueuesBuilder {
    pub(super) fn new(databases: Vec<(String, MySqlPool)>) -> Self {
        Self {
            databases,
            config: Config::default(),
            connections: DEFAULT_CONNECTIONS,
            migrates: false,
            customize: Box::new(|_, builder| builder),
        }
    }

    /// The settings of every queue. With over ten databases, a `scan_interval` that is left at its
    /// default becomes 10 ms for each.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// The most connections that the queues keep to one server, beside your pools. Default: 24. Least: 10.
    pub fn connections(self, connections: usize) -> Self {
        Self { connections, ..self }
    }

    /// Calls [`migrate`](crate::migrate) on each database before its queue starts.
    pub fn migrate(self) -> Self {
        Self { migrates: true, ..self }
    }

    /// Passes each database's name and builder through `customize`, to add layers and hooks.
    pub fn customize(
        self,
        customize: impl Fn(&str, QueueBuilder) -> QueueBuilder + Send + Sync + 'static,
    ) -> Self {
        Self { customize: Box::new(customize), ..self }
    }

    /// Opens a queue in each database, and calls `setup` with its name and the queue, to subscribe.
    ///
    /// A database that cannot be opened, or whose `setup` fails, is tried again in the background with a
    /// new queue. It shows in the log and in [`health`](Queues::health) meanwhile. One that does not
    /// answer delays this call by three seconds.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a bad name or setting, or if `setup` gives it. If no database
    /// starts at all, the error of one of them.
    pub async fn start<F, Fut>(mut self, setup: F) -> Result<Queues, Error>
    where
        F: FnOnce(String, Queue) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Error>> + Send + 'static,
    {
        limits::check_count("connections", self.connections, LEAST_CONNECTIONS..=10_000)?;
        self.config.check()?;
        if self.config.scan_interval == Config::default().scan_interval {
            let spread = SCAN_SPACING.saturating_mul(self.databases.len() as u32);
            self.config.scan_interval = self.config.scan_interval.max(spread);
        }
        let sharing = Arc::new(Sharing::new(self.connections));
        let queues = Queues {
            admins: Admins::sharing(sharing.clone()),
            recipe: Arc::new(Recipe {
                config: self.config,
                migrates: self.migrates,
                customize: self.customize,
                setup: Box::new(move |name, queue| Box::pin(setup.clone()(name, queue))),
                sharing,
                thread: Arc::default(),
                #[cfg(feature = "cron")]
                schedules: Arc::default(),
            }),
            databases: Arc::default(),
            shutdown: Default::default(),
            running: Default::default(),
        };
        // Or a dropped future would leave queues that nobody can stop.
        let unless_started = queues.shutdown.clone().drop_guard();
        let attempts = self.databases.into_iter().map(|(name, pool)| queues.launch(name, pool));
        if let Err(error) = first_attempts(attempts.collect::<Result<_, _>>()?).await {
            queues.shutdown().await;
            return Err(error);
        }
        unless_started.disarm();
        Ok(queues)
    }
}

async fn first_attempts(mut attempts: Vec<FirstAttempt>) -> Result<(), Error> {
    let (mut started, mut failure) = (false, None);
    while !attempts.is_empty() {
        let patience = if started { PATIENCE } else { Duration::MAX };
        let Ok((attempt, _, rest)) = timeout(patience, select_all(attempts)).await else { break };
        attempts = rest;
        match attempt.unwrap_or(Err(Error::ShutDown)) {
            Ok(_) => started = true,
            Err(mistake @ Error::InvalidInput(_)) => return Err(mistake),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.filter(|_| !started).map_or(Ok(()), Err)
}

impl fmt::Debug for QueuesBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuesBuilder").field("config", &self.config).finish_non_exhaustive()
    }
}
