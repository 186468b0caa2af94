//! Throwaway databases, and waiting for conditions.

mod keyspaces;
pub(crate) mod logs;
pub(crate) mod proxy;
pub(crate) mod state;
pub(crate) mod worker;

use std::fmt::Debug;
use std::sync::Arc;
pub(crate) use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
pub(crate) use reliable_mq::*;
use sqlx::mysql::{MySqlConnectOptions, MySqlPoolOptions};
use sqlx::{AssertSqlSafe, ConnectOptions, MySqlPool, Row};
pub(crate) use sqlx::{Connection, Executor};
pub(crate) use tokio::time::sleep;
pub(crate) use tokio_util::sync::CancellationToken as Gate;

pub(crate) const JOBS: Topic<u64> = Topic::new("jobs");
/// For messages that show that an instance has been working, when nothing else should happen.
pub(crate) const OTHER: Topic<u64> = Topic::new("other");
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

pub(crate) const PENDING: u8 = 0;
pub(crate) const RUNNING: u8 = 1;
pub(crate) const DONE: u8 = 2;
pub(crate) const DEAD: u8 = 3;

pub(crate) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// The first is quick enough for every run. `FULL_SIZE=1` chooses the second.
pub(crate) fn sized<T>(quick: T, full: T) -> T {
    if std::env::var("FULL_SIZE").is_ok_and(|value| value == "1") { full } else { quick }
}

fn deadline() -> Duration {
    // A statement through vtgate costs several times as much.
    Duration::from_secs(sized(60, 900)) * if keyspaces::vtgate().is_some() { 3 } else { 1 }
}

pub(crate) fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    config.retry = Fixed::new(ms(10)).into();
    change(&mut config);
    config
}

pub(crate) fn server() -> MySqlConnectOptions {
    let url = std::env::var("DATABASE_URL").expect("run scripts/test, or set DATABASE_URL");
    url.parse().unwrap()
}

/// For a child process, which has only the name of its test's database.
pub(crate) fn options_of(database: &str) -> MySqlConnectOptions {
    keyspaces::vtgate().unwrap_or_else(server).database(database)
}

pub(crate) struct Db {
    pub(crate) name: String,
    pub(crate) pool: MySqlPool,
    server: MySqlConnectOptions,
    /// The same as `pool`, unless that goes through vtgate.
    direct: MySqlPool,
    queues: Mutex<Vec<Queue>>,
}

impl Db {
    pub(crate) async fn empty() -> Self {
        Self::empty_on(server()).await
    }

    pub(crate) async fn empty_on(server: MySqlConnectOptions) -> Self {
        let name = match keyspaces::vtgate() {
            Some(_) => keyspaces::borrow().await,
            None => format!("mq_test_{:016x}", uuid::Uuid::new_v4().as_u64_pair().1),
        };
        let mut conn = server.connect().await.unwrap();
        let create = format!("DROP DATABASE IF EXISTS {name}; CREATE DATABASE {name}");
        conn.execute(AssertSqlSafe(create)).await.unwrap();
        conn.close().await.unwrap();
        let pool_on = |server: MySqlConnectOptions| {
            MySqlPoolOptions::new().max_connections(24).connect_lazy_with(server.database(&name))
        };
        let direct = pool_on(server.clone());
        let pool = keyspaces::vtgate().map_or_else(|| direct.clone(), pool_on);
        Self { name, pool, server, direct, queues: Mutex::default() }
    }

    /// With the schema, and a table `effects` for handlers to write to.
    pub(crate) async fn new() -> Self {
        Self::on(server()).await
    }

    pub(crate) async fn on(server: MySqlConnectOptions) -> Self {
        let db = Self::empty_on(server).await;
        migrate(&db.direct).await.unwrap();
        db.run("CREATE TABLE effects (seq SERIAL, grp VARCHAR(20) NOT NULL DEFAULT '', n BIGINT NOT NULL)").await;
        db
    }

    /// A dump, and then `migrate`.
    pub(crate) async fn restored(dump: &str) -> Self {
        let db = Self::empty().await;
        db.run(dump).await;
        db.upgrade().await;
        db
    }

    /// On the server itself, since vtgate cannot.
    pub(crate) async fn upgrade(&self) {
        migrate(&self.direct).await.unwrap();
    }

    pub(crate) fn options(&self) -> MySqlConnectOptions {
        keyspaces::vtgate().unwrap_or_else(|| self.server.clone()).database(&self.name)
    }

    /// For a program that the test starts.
    #[allow(dead_code, reason = "only other test programs start one")]
    pub(crate) fn url(&self) -> String {
        self.options().to_url_lossy().into()
    }

    pub(crate) async fn pool_of(&self, connections: u32) -> MySqlPool {
        MySqlPoolOptions::new()
            .max_connections(connections)
            .connect_with(self.options())
            .await
            .unwrap()
    }

    /// For the test's queues, and for its own statements too.
    pub(crate) fn use_pool(&mut self, pool: MySqlPool) {
        (self.direct, self.pool) = (pool.clone(), pool);
    }

    /// A pool whose every connection first runs `sql`.
    pub(crate) fn pool_after(&self, sql: &'static str) -> MySqlPool {
        MySqlPoolOptions::new()
            .max_connections(24)
            .after_connect(move |conn, _| {
                Box::pin(async move { conn.execute(sql).await.map(drop) })
            })
            .connect_lazy_with(self.options())
    }

    pub(crate) async fn queue(&self) -> Queue {
        self.queue_with(|_| ()).await
    }

    pub(crate) async fn queue_with(&self, change: impl FnOnce(&mut Config)) -> Queue {
        self.queue_on(self.pool.clone(), change).await
    }

    pub(crate) async fn queue_on(
        &self,
        pool: MySqlPool,
        change: impl FnOnce(&mut Config),
    ) -> Queue {
        let queue = Queue::with_config(pool, config(change)).await.unwrap();
        self.queues.lock().push(queue.clone());
        queue
    }

    pub(crate) async fn run(&self, sql: impl Into<String>) {
        self.direct.execute(AssertSqlSafe(sql.into())).await.unwrap();
    }

    pub(crate) async fn texts(&self, sql: impl Into<String>, column: usize) -> Vec<String> {
        let rows = self.direct.fetch_all(AssertSqlSafe(sql.into())).await.unwrap();
        rows.iter().map(|row| row.get_unchecked(column)).collect()
    }

    pub(crate) async fn numbers(&self, sql: impl Into<String>) -> Vec<u64> {
        self.texts(sql, 0).await.iter().map(|text| text.parse().unwrap()).collect()
    }

    pub(crate) async fn number(&self, sql: impl Into<String>) -> u64 {
        self.numbers(sql).await[0]
    }

    pub(crate) async fn count(&self, condition: &str) -> u64 {
        self.number(format!("SELECT COUNT(*) FROM mq_message WHERE {condition}")).await
    }

    pub(crate) async fn wait_count(&self, condition: &str, count: u64) {
        wait_for(count, async || self.count(condition).await).await;
    }

    pub(crate) async fn wait_status(&self, status: u8, count: u64) {
        self.wait_count(&format!("status = {status}"), count).await;
    }

    pub(crate) async fn effects(&self) -> Vec<u64> {
        self.numbers("SELECT n FROM effects ORDER BY n").await
    }

    /// The errors that a message keeps, newest first.
    pub(crate) async fn failures(&self, id: u64) -> Vec<String> {
        let query = sqlx::query("SELECT failures FROM mq_message WHERE id = ?").bind(id);
        let json: Option<String> = query.fetch_one(&self.pool).await.unwrap().get_unchecked(0);
        let entries: Vec<admin::FailureRecord> =
            serde_json::from_str(json.as_deref().unwrap_or("[]")).unwrap();
        entries.into_iter().map(|entry| entry.error).collect()
    }

    /// Inserts `count` rows by plain SQL. `values` may use `n`, which counts from 0.
    pub(crate) async fn plant(&self, count: u64, columns: &str, values: &str) {
        let digit = "(SELECT 0 d UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4
            UNION SELECT 5 UNION SELECT 6 UNION SELECT 7 UNION SELECT 8 UNION SELECT 9)";
        let places = 0..=(count - 1).max(1).ilog10();
        let sum: Vec<_> = places.clone().map(|p| format!("t{p}.d * {}", 10u64.pow(p))).collect();
        let tables: Vec<_> = places.map(|p| format!("{digit} t{p}")).collect();
        let (sum, tables) = (sum.join(" + "), tables.join(", "));
        let (more_columns, more_values) = state::derived(columns);
        self.run(format!(
            "INSERT INTO mq_message ({columns}{more_columns})
            WITH planted (place, {columns}) AS (SELECT n, {values} FROM (SELECT {sum} AS n FROM {tables}) ns WHERE n < {count})
            SELECT {columns}{more_values} FROM planted ORDER BY place"
        ))
        .await;
    }

    /// Plants dead letters of `jobs`. Their group's id and their error are SQL, and may use `n`.
    pub(crate) async fn plant_dead(&self, count: u64, group: &str, error: &str) {
        let failure = format!("JSON_OBJECT('at', '2020-01-01T00:00:00Z', 'error', {error})");
        let values = format!("'jobs', n, 3, {group}, JSON_ARRAY({failure})");
        self.plant(count, "topic, payload, status, group_id, failures", &values).await;
    }

    /// Returns once the scan, a claim and a settle of `queue` have each run after this call.
    pub(crate) async fn round_trip(&self, queue: &Queue) {
        queue.subscribe(&OTHER).replace().handle(|_| async { Ok(()) }).await.unwrap();
        for _ in 0..2 {
            self.run("INSERT INTO mq_message (topic, payload) VALUES ('other', '0')").await;
            self.wait_count("topic = 'other' AND status <> 2", 0).await;
        }
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        // The test's runtime cannot run now, and its open transactions would block the drop.
        let (name, server) = (self.name.clone(), self.server.clone());
        let failed = std::thread::panicking();
        let cleanup = async move {
            let mut conn = server.connect().await?;
            let unfinished = format!(
                "SELECT CAST(CONCAT_WS(' ', id, topic, 'status', status, failures) AS CHAR)
                FROM {name}.mq_message WHERE status <> 2 AND {failed} LIMIT 10"
            );
            for row in conn.fetch_all(AssertSqlSafe(unfinished)).await.unwrap_or_default() {
                eprintln!("not done: {}", row.get_unchecked::<String, _>(0));
            }
            // Those of a keyspace are its tablet's.
            if keyspaces::vtgate().is_some() {
                return conn.close().await;
            }
            let sessions =
                format!("SELECT id FROM information_schema.processlist WHERE db = '{name}'");
            for _ in 0..20 {
                for row in conn.fetch_all(AssertSqlSafe(sessions.clone())).await? {
                    let id: u64 = row.get_unchecked(0);
                    let _ = conn.execute(AssertSqlSafe(format!("KILL {id}"))).await;
                }
                let drop = format!("SET lock_wait_timeout = 1; DROP DATABASE {name}");
                if conn.execute(AssertSqlSafe(drop)).await.is_ok() {
                    break;
                }
            }
            conn.close().await
        };
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _ = std::thread::spawn(move || runtime().block_on(cleanup)).join();
        if keyspaces::vtgate().is_some() {
            keyspaces::give_back(self.name.clone(), self.queues.lock().clone());
        }
    }
}

pub(crate) async fn wait_for<T: PartialEq + Debug>(expected: T, mut read: impl AsyncFnMut() -> T) {
    let began = Instant::now();
    loop {
        let actual = read().await;
        if actual == expected {
            return;
        }
        assert!(began.elapsed() < deadline(), "waited for {expected:?}, but it is {actual:?}");
        sleep((began.elapsed() / 10).clamp(ms(5), ms(100))).await;
    }
}

pub(crate) async fn in_time<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(deadline(), future.into_future()).await.expect("it did not finish")
}

pub(crate) async fn send(queue: &Queue, payload: u64) -> u64 {
    send_all(queue, [Outgoing::new(&payload)]).await[0].id
}

pub(crate) async fn send_range(queue: &Queue, payloads: std::ops::Range<u64>) -> Vec<Sent> {
    send_all(queue, payloads.map(|n| Outgoing::new(&n))).await
}

pub(crate) async fn send_all(
    queue: &Queue,
    messages: impl IntoIterator<Item = Outgoing<u64>>,
) -> Vec<Sent> {
    let mut tx = queue.begin().await.unwrap();
    let sent = queue.send_all(&mut tx, &JOBS, messages).await.unwrap();
    tx.commit().await.unwrap();
    sent
}

pub(crate) fn range(count: u64) -> Vec<u64> {
    (0..count).collect()
}

pub(crate) async fn write_effect(conn: &mut sqlx::MySqlConnection, n: u64) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO effects (n) VALUES (?)").bind(n).execute(conn).await.map(drop)
}

/// Has the server roll `victim` back, by a real deadlock whose error is then ignored.
pub(crate) async fn lose_to_deadlock(db: &MySqlPool, victim: &mut sqlx::MySqlConnection) {
    let mut rival = db.begin().await.unwrap();
    // InnoDB rolls back the transaction that has written less.
    let weight = vec!["('rival', 0)"; 300].join(",");
    rival
        .execute(AssertSqlSafe(format!("INSERT INTO effects (grp, n) VALUES {weight}")))
        .await
        .unwrap();
    rival.execute("INSERT INTO effects VALUES (1000001, 'rival', 0)").await.unwrap();
    victim.execute("INSERT INTO effects VALUES (1000002, 'victim', 0)").await.unwrap();
    let (won, lost) = tokio::join!(
        rival.execute("INSERT INTO effects VALUES (1000002, 'rival', 0)"),
        victim.execute("INSERT INTO effects VALUES (1000001, 'victim', 0)"),
    );
    won.unwrap();
    assert!(lost.unwrap_err().to_string().contains("1213"));
    rival.rollback().await.unwrap();
}

/// What handlers have seen.
#[derive(Debug)]
pub(crate) struct Log<T = u64>(Arc<Mutex<Vec<T>>>);

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Log<T> {
    /// Two handles: one to look at, and one for a handler to take.
    pub(crate) fn pair() -> (Self, Self) {
        let log = Self(Arc::default());
        (log.clone(), log)
    }

    pub(crate) fn push(&self, item: T) -> Result<(), Failure> {
        self.0.lock().push(item);
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub(crate) async fn reach(&self, count: usize) {
        wait_for(count, async || self.len().min(count)).await;
    }

    pub(crate) async fn take(&self, count: usize) -> Vec<T> {
        self.reach(count).await;
        std::mem::take(&mut self.0.lock())
    }
}

impl<T: Clone> Log<T> {
    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().clone()
    }

    pub(crate) fn sorted(&self) -> Vec<T>
    where
        T: Ord,
    {
        let mut all = self.all();
        all.sort();
        all
    }
}

/// Subscribes with a handler that succeeds, and logs its payloads.
pub(crate) async fn record(subscription: SubscribeBuilder<u64>) -> Log {
    let (seen, log) = Log::pair();
    subscription.handle(|message| async move { log.push(message.payload) }).await.unwrap();
    seen
}

/// Subscribes with a handler that logs its payload and then waits for the gate to open.
pub(crate) async fn record_and_wait(subscription: SubscribeBuilder<u64>) -> (Log, Gate) {
    let ((seen, log), gate) = (Log::pair(), Gate::new());
    let opened = gate.clone();
    let handler = |message: Message<u64>| async move {
        log.push(message.payload)?;
        opened.cancelled().await;
        Ok(())
    };
    subscription.handle(handler).await.unwrap();
    (seen, gate)
}

/// Subscribes with a handler that never returns. The logs are of its starts and its cancellations.
pub(crate) async fn record_and_hang(subscription: SubscribeBuilder<u64>) -> (Log, Log) {
    struct Cancelled(Log, u64);

    impl Drop for Cancelled {
        fn drop(&mut self) {
            self.0.push(self.1).unwrap();
        }
    }

    let ((started, start), (cancelled, cancel)) = (Log::pair(), Log::pair());
    let handler = |message: Message<u64>| async move {
        let _cancelled = Cancelled(cancel, message.payload);
        start.push(message.payload)?;
        std::future::pending().await
    };
    subscription.handle(handler).await.unwrap();
    (started, cancelled)
}
