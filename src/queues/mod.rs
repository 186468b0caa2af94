//! A queue in each of several databases.

mod builder;
mod start;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sqlx::MySqlPool;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admin::Admins;
use crate::{Error, Health, Queue, ShuttingDown};
pub use builder::QueuesBuilder;
use start::{Database, FirstAttempt, Recipe};

/// A [`Queue`] in each of [several databases](crate::guide::databases), by name. Clones are cheap.
///
/// The databases of one server share the queue's own connections, and one that is down or slow holds
/// up no other. Only [`shutdown`](Self::shutdown) stops them.
#[derive(Clone)]
pub struct Queues {
    recipe: Arc<Recipe>,
    databases: Arc<Mutex<BTreeMap<String, Database>>>,
    admins: Admins,
    shutdown: CancellationToken,
    running: TaskTracker,
}

impl Queues {
    /// Begins with a name and a pool for each database. A name is yours to choose.
    pub fn builder(
        databases: impl IntoIterator<Item = (impl Into<String>, MySqlPool)>,
    ) -> QueuesBuilder {
        QueuesBuilder::new(databases.into_iter().map(|(name, pool)| (name.into(), pool)).collect())
    }

    /// One database's queue, to send with.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] for an unknown name, and [`Error::Database`], with the reason, while its
    /// queue has not started.
    pub fn get(&self, name: &str) -> Result<Queue, Error> {
        let queue = self.databases.lock().get(name).map(Database::queue);
        let queue =
            queue.ok_or_else(|| Error::NotFound(format!("there is no database {name:?}")))?;
        queue.map_err(|why| {
            let why = std::io::Error::other(format!("database {name:?} has not started: {why}"));
            Error::Database(why.into())
        })
    }

    /// Starts a queue in one more database, as in the others, and waits for the first attempt.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a name that is not valid or is taken, and [`Error::ShutDown`]. After
    /// a failure of the attempt itself the database stays, and is tried again.
    pub async fn add(&self, name: impl Into<String>, pool: MySqlPool) -> Result<Queue, Error> {
        self.launch(name.into(), pool)?.await.unwrap_or(Err(Error::ShutDown))
    }

    fn launch(&self, name: String, pool: MySqlPool) -> Result<FirstAttempt, Error> {
        let mut databases = self.databases.lock();
        if self.shutdown.is_cancelled() {
            return Err(Error::ShutDown);
        }
        self.admins.add(name.clone(), pool.clone())?;
        let (recipe, stop) = (self.recipe.clone(), self.shutdown.child_token());
        let (database, first) = Database::start(recipe, name.clone(), pool, stop, &self.running);
        databases.insert(name, database);
        Ok(first)
    }

    /// Shuts one database's queue down, and forgets it. Returns whether there was one.
    pub async fn remove(&self, name: &str) -> bool {
        let database = {
            let mut databases = self.databases.lock();
            self.admins.remove(name);
            databases.remove(name)
        };
        let Some(database) = database else { return false };
        database.stop().await;
        true
    }

    /// Looks into all the databases, also those whose queue has not started.
    pub fn admin(&self) -> Admins {
        self.admins.clone()
    }

    /// Each database's [`health`](Queue::health), within two seconds. One that has not started says why.
    pub async fn health(&self) -> BTreeMap<String, Health> {
        let queues: Vec<_> =
            self.databases.lock().iter().map(|(name, it)| (name.clone(), it.queue())).collect();
        let health = queues.into_iter().map(|(name, queue)| async move {
            let health = match queue {
                Ok(queue) => queue.health().await,
                Err(why) => crate::health::Monitor::default().health(Some(why), false),
            };
            (name, health)
        });
        join_all(health).await.into_iter().collect()
    }

    /// [Shuts every queue down](Queue::shutdown) at once, and stops trying those that have not started.
    pub async fn shutdown(&self) {
        self.shutdown.cancel();
        self.running.close();
        self.running.wait().await;
        self.admins.disconnect().await;
    }

    /// As [`Queue::shutdown_on`], for every queue.
    pub fn shutdown_on(&self, signal: impl Future + Send + 'static) -> ShuttingDown {
        ShuttingDown::on(signal, self.shutdown.clone())
    }
}

impl fmt::Debug for Queues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queues").field("databases", &self.admins.names()).finish_non_exhaustive()
    }
}
