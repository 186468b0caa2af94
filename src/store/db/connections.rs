//! The queue's own connections, which a busy application pool cannot starve.
//!
//! A sqlx pool would ping on each acquire and release, and could not drop everything after a failover.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sqlx::mysql::MySqlRow;
use sqlx::{ConnectOptions, Connection, MySqlConnection, MySqlPool};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::idle::{Idle, Stock, Usage};
use super::random::random_id;
use super::sharing::{Host, Purpose, Sharing};
use crate::store::Result;
use crate::store::error::{Error, within};
use crate::store::server::Server;
use crate::store::sql::{execute, fetch};
use crate::store::vitess::own_results_sql;

const ATTEMPTS: u32 = 4;
/// A database counts as slow for a while after a call has taken this long and then failed.
const SLOW_CALL: Duration = Duration::from_millis(900);
const SLOW_FOR: Duration = Duration::from_secs(10);

/// One transaction or statement, run on a connection that it borrows.
pub(crate) type Work<'c, T> = BoxFuture<'c, Result<T>>;

/// A connection, marked with a lifetime so that [`Work`] may borrow from its caller too.
pub(crate) struct Conn<'a>(MySqlConnection, [&'a (); 0]);

impl std::ops::Deref for Conn<'_> {
    type Target = MySqlConnection;

    fn deref(&self) -> &MySqlConnection {
        &self.0
    }
}

impl std::ops::DerefMut for Conn<'_> {
    fn deref_mut(&mut self) -> &mut MySqlConnection {
        &mut self.0
    }
}

#[derive(Debug)]
pub(crate) struct Connections {
    shared: Arc<Shared>,
    stock: Arc<Stock>,
    /// How much of the stock this database may use, if others use it too.
    share: Option<Semaphore>,
    slow_until: Mutex<Instant>,
    deadline: Duration,
}

#[derive(Debug)]
struct Shared {
    /// Tells this database's connections from those of others.
    id: u64,
    pool: MySqlPool,
    sharing: Option<Arc<Sharing>>,
    host: Option<Arc<Host>>,
    /// What sets a session up, or why there can be none.
    session: Result<String, String>,
    is_vitess: bool,
    /// Half the session's `wait_timeout`, so that the server never hangs up first.
    max_idle: Duration,
    outages: AtomicU64,
    /// Connections that were open then can no longer be trusted.
    distrusted: Mutex<Option<Instant>>,
}

impl Shared {
    fn distrust(&self) {
        *self.distrusted.lock() = Some(Instant::now());
        self.host.iter().for_each(|host| host.distrust());
    }

    fn distrusted(&self) -> Option<Instant> {
        self.host.as_ref().and_then(|host| host.distrusted()).max(*self.distrusted.lock())
    }
}

impl Connections {
    pub(crate) fn new(
        pool: &MySqlPool,
        server: &Server,
        stuck_timeout: Duration,
        sharing: Option<&Arc<Sharing>>,
        purpose: Purpose,
        count: usize,
    ) -> Self {
        // Short, so that a frozen or vanished host keeps no locks.
        let seconds = stuck_timeout.as_secs().clamp(3, 60);
        // A session on Vitess is set up for one shard.
        let sharing = sharing.filter(|_| server.vitess.is_none());
        let shared = Shared {
            id: random_id(),
            pool: pool.clone(),
            sharing: sharing.cloned(),
            host: sharing.map(|sharing| sharing.host(pool)),
            session: server.session_sql(seconds),
            is_vitess: server.vitess.is_some(),
            max_idle: Duration::from_secs(seconds) / 2,
            outages: AtomicU64::new(0),
            distrusted: Mutex::default(),
        };
        let deadline = (stuck_timeout / 2).clamp(Duration::from_secs(5), Duration::from_secs(60));
        Self::of(Arc::new(shared), Some(purpose), count, deadline)
    }

    /// One more connection, with a deadline of its own. With no purpose, no other database shares it.
    pub(crate) fn sibling(&self, purpose: Option<Purpose>, deadline: Duration) -> Self {
        Self::of(self.shared.clone(), purpose, 1, deadline)
    }

    /// More connections, for work that must not take these.
    pub(crate) fn further(&self, purpose: Purpose, count: usize) -> Self {
        Self::of(self.shared.clone(), Some(purpose), count, self.deadline)
    }

    fn of(shared: Arc<Shared>, purpose: Option<Purpose>, count: usize, deadline: Duration) -> Self {
        let common = shared.sharing.as_ref().zip(purpose);
        let common = common.map(|(all, purpose)| {
            all.stock(
                &shared.pool,
                shared.session.as_deref().unwrap_or_default(),
                purpose,
                shared.max_idle,
            )
        });
        let share = common.as_ref().map(|stock| Semaphore::new(count.min(stock.limit.div_ceil(2))));
        let stock = common.unwrap_or_else(|| Stock::new(count, shared.max_idle));
        Self { shared, stock, share, slow_until: Mutex::new(Instant::now()), deadline }
    }

    pub(crate) fn outages(&self) -> u64 {
        self.shared.outages.load(SeqCst)
    }

    /// Counts an outage, after which no connection that is open now is used again.
    pub(crate) fn start_over(&self) {
        self.shared.outages.fetch_add(1, SeqCst);
        self.shared.distrust();
    }

    /// Takes note of an error that any connection to this database has met.
    pub(crate) fn observe(&self, error: &Error) {
        self.shared.outages.fetch_add(error.is_outage().into(), SeqCst);
        // The others may lead to the same former primary, or over the same dead route.
        if error.is_read_only() || error.is_disconnect() {
            self.shared.distrust();
        }
    }

    /// Waits until this database may use one more connection.
    async fn permits(&self) -> impl Sized {
        let (mut own, mut slow) = (None, None);
        if let Some(share) = &self.share {
            own = Some(share.acquire().await);
            if *self.slow_until.lock() > Instant::now() {
                slow = Some(self.stock.slow_permits.acquire().await);
            }
        }
        (self.stock.permits.acquire().await, slow, own)
    }

    /// Runs `work` once. After an error or a dropped future the connection is closed, which rolls
    /// back whatever it had begun.
    pub(crate) async fn run<'a, T>(
        &self,
        work: impl for<'c> FnOnce(&'c mut Conn<'a>) -> Work<'c, T>,
    ) -> Result<T> {
        let (_permits, began) = (self.permits().await, Instant::now());
        // Boxed, or the futures of users' programs would nest past the compiler's limit.
        let work = Box::pin(within(self.deadline, async {
            let (conn, usage) = self.connection().await?;
            let mut conn = Conn(conn, []);
            let value = work(&mut conn).await?;
            self.stock.put(conn.0, Usage { uses: usage.uses.saturating_add(1), ..usage });
            Ok::<T, Error>(value)
        }));
        // One slow statement is no outage. It is one if the server does not answer a ping either.
        let mut answers = false;
        let ping = async {
            sleep(self.deadline / 2).await;
            answers = Box::pin(self.ping()).await.is_ok();
            std::future::pending().await
        };
        let result = tokio::select! { biased; result = work => result, never = ping => never };
        match &result {
            Err(Error::TimedOut(_)) if !answers => self.start_over(),
            Err(error) => self.observe(error),
            Ok(_) => {}
        }
        if result.is_err() && began.elapsed() >= SLOW_CALL {
            *self.slow_until.lock() = Instant::now() + SLOW_FOR;
        }
        result
    }

    /// Runs `sql` once, and returns its rows.
    pub(crate) async fn fetch(&self, sql: impl Into<String> + Send) -> Result<Vec<MySqlRow>> {
        self.run(|conn| Box::pin(fetch(conn, sql))).await
    }

    /// Runs `sql` once, and returns how many rows it matched.
    pub(crate) async fn execute(&self, sql: impl Into<String> + Send) -> Result<u64> {
        self.run(|conn| Box::pin(execute(conn, sql))).await
    }

    async fn ping(&self) -> Result<()> {
        let mut conn = connect(&self.shared.pool).await?;
        execute(&mut conn, "DO 0").await?;
        Ok(conn.close().await?)
    }

    /// For calls that a user awaits: repeats `work` after a conflict or a broken connection.
    pub(crate) async fn insist<'a, T>(
        &self,
        work: impl for<'c> Fn(&'c mut Conn<'a>) -> Work<'c, T>,
    ) -> Result<T> {
        for attempt in 1..ATTEMPTS {
            match self.run(&work).await {
                Err(error) if error.is_conflict() || error.is_outage() || error.is_disconnect() => {
                    sleep(Duration::from_millis(20) * attempt).await;
                }
                result => return result,
            }
        }
        self.run(work).await
    }

    async fn connection(&self) -> Result<(MySqlConnection, Usage)> {
        let (user, distrusted) = (Some(self.shared.id), self.shared.distrusted());
        match self.stock.take(self.shared.id, distrusted) {
            Some(idle) if idle.usage.user == user => Ok((idle.conn, idle.usage)),
            Some(idle) => self.switch(idle).await,
            None => {
                let usage = Usage { opened: Instant::now(), user, uses: 0 };
                let mut session = self.shared.session.clone().map_err(Error::Refused)?;
                session.extend(self.shared.is_vitess.then(own_results_sql));
                let mut conn = connect(&self.shared.pool).await?;
                execute(&mut conn, session).await?;
                Ok((conn, usage))
            }
        }
    }

    /// Takes over another database's connection.
    async fn switch(&self, idle: Idle) -> Result<(MySqlConnection, Usage)> {
        let Idle { mut conn, usage, .. } = idle;
        // A prepared statement would go on using the database that it was prepared in.
        conn.clear_cached_statements().await?;
        let name =
            self.shared.pool.connect_options().get_database().map(|it| it.replace('`', "``"));
        let user = |user| Usage { user, uses: 0, ..usage };
        match execute(&mut conn, format!("USE `{}`", name.unwrap_or_default())).await {
            Ok(_) => Ok((conn, user(Some(self.shared.id)))),
            Err(error) if error.is_disconnect() => Err(error),
            // A database that is gone must not cost the others their connections.
            Err(error) => {
                self.stock.put(conn, user(None));
                Err(Error::Connect(error.into()))
            }
        }
    }

    /// Those that another database has used since are left to that one.
    pub(crate) async fn close_idle(&self) {
        self.stock.close(|idle| idle.usage.user.is_none_or(|user| user == self.shared.id)).await;
    }
}

/// Reads the pool's options anew, because applications rotate passwords through them.
pub(crate) async fn connect(pool: &MySqlPool) -> Result<MySqlConnection> {
    let options = (*pool.connect_options()).clone();
    options
        .charset("utf8mb4")
        .collation("utf8mb4_general_ci")
        .set_names(true)
        .pipes_as_concat(false)
        .found_rows(true)
        .statement_cache_capacity(32)
        .disable_statement_logging()
        .connect()
        .await
        .map_err(Error::Connect)
}
