//! The database itself: its connections and settings, and the application's pool.

pub(super) mod autocommit;
pub(super) mod connections;
mod idle;
pub(super) mod pooled_tx;
pub(super) mod random;
mod rollback;
pub(super) mod server;
pub(super) mod sharing;
pub(super) mod spares;
pub(super) mod sql;
pub(super) mod vitess;
pub(super) mod writers;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::MySqlPool;

use super::dedup::peek::Peeks;
use super::{Result, error, schema};
use autocommit::Autocommit;
use connections::Connections;
use random::random_id;
use server::Server;
use sharing::{Purpose, Sharing};

/// Shared by claims, settles, the scan and upkeep. The heartbeat has one more to itself.
pub(crate) const WORK_CONNECTIONS: usize = 5;
/// For publishes that share a commit. They are opened only once publishes overlap.
pub(crate) const PUBLISHERS: usize = 4;
const ADMIN_CONNECTIONS: usize = 2;
const ADMIN_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Store {
    /// Random, so that each start of a process is a new instance.
    pub(crate) instance: u64,
    pub(super) pool: MySqlPool,
    pub(super) server: Server,
    pub(super) work: Connections,
    pub(super) heartbeat: Connections,
    pub(super) publishing: Connections,
    /// Apart, so that a slow search holds up no message and counts as no outage.
    pub(super) admin: Connections,
    pub(super) peeks: Arc<Peeks>,
    /// Until then, the pool may hold connections to a former primary.
    pub(super) doubt_until: Mutex<Instant>,
    pub(super) pressure: spares::Pressure,
    /// With the number of outages when it was found.
    autocommit: Mutex<Option<(Autocommit, u64)>>,
    trying_autocommit: tokio::sync::Mutex<()>,
}

impl Store {
    /// Refuses a server or schema on which a promise would not hold.
    pub(crate) async fn open(
        pool: MySqlPool,
        stuck_timeout: Duration,
        sharing: Option<&Arc<Sharing>>,
    ) -> Result<Self, crate::Error> {
        let server = schema::check(&pool).await?;
        let new = |patience, purpose, count| {
            Connections::new(&pool, &server, patience, sharing, purpose, count)
        };
        let work = new(stuck_timeout, Purpose::Work, WORK_CONNECTIONS);
        let beat_deadline = (stuck_timeout / 3).max(Duration::from_secs(1));
        let heartbeat = work.sibling(Some(Purpose::Heartbeat), beat_deadline);
        let admin = new(ADMIN_PATIENCE, Purpose::Admin, ADMIN_CONNECTIONS);
        let store = Self {
            instance: random_id(),
            admin,
            publishing: work.further(Purpose::Publishing, PUBLISHERS),
            peeks: Peeks::new(&work),
            pool,
            server,
            work,
            heartbeat,
            doubt_until: Mutex::new(Instant::now()),
            pressure: Default::default(),
            autocommit: Mutex::default(),
            trying_autocommit: Default::default(),
        };
        if !store.spans_shards() {
            store.check_one_writer().await?;
        }
        Ok(store)
    }

    /// Whether the pool names a whole sharded keyspace of Vitess, which can only be sent to.
    pub(crate) fn spans_shards(&self) -> bool {
        self.server.spans_shards()
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.server.vindex.is_some()
    }

    /// The name of this shard of Vitess, unless it is the first or the only one.
    #[cfg(feature = "cron")]
    pub(crate) fn later_shard(&self) -> Option<&str> {
        self.server.vitess.as_ref()?.later_shard()
    }

    /// Goes up each time this instance loses the database.
    pub(crate) fn outages(&self) -> u64 {
        self.work.outages()
    }

    pub(crate) fn pool_has_idle(&self) -> bool {
        self.pool.num_idle() > 0
    }

    /// The largest payload that fits in one of the server's packets.
    pub(crate) fn max_payload_bytes(&self) -> usize {
        self.server.statement_bytes()
    }

    pub(crate) async fn ping(&self, deadline: Duration) -> Result<()> {
        if self.spans_shards() {
            let ping = async { sql::execute(&mut *self.pool.acquire().await?, "DO 0").await };
            return error::within(deadline, ping).await.map(drop);
        }
        let ping = self.work.execute("DO 0");
        error::within(deadline, ping).await.map(drop)
    }

    /// Closes the connections that are not in use. Later calls open new ones.
    pub(crate) async fn disconnect(&self) {
        let all = [&self.work, &self.admin, &self.publishing, &self.peeks.connection];
        futures_util::future::join_all(all.map(Connections::close_idle)).await;
    }
}
