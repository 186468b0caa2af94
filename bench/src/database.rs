//! The server, and the throwaway database that each trial gets.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, MySqlPool, Row};
use url::Url;

const LONGEST_REST: Duration = Duration::from_secs(60);

pub struct Server {
    url: Url,
    pool: MySqlPool,
}

impl Server {
    pub async fn connect(url: &Url) -> Result<Self> {
        let mut url = url.clone();
        url.set_path("");
        let pool = pool(&url, 1).await?;
        Ok(Self { url, pool })
    }

    /// The settings that move the figures most.
    pub async fn describe(&self) -> Result<String> {
        let sql = "SELECT CAST(CONCAT(VERSION(), ', log_bin ', @@log_bin, ', sync_binlog ', @@sync_binlog,
            ', innodb_flush_log_at_trx_commit ', @@innodb_flush_log_at_trx_commit,
            ', buffer pool ', @@innodb_buffer_pool_size DIV 1048576, ' MiB') AS CHAR)";
        let server: String = sqlx::query_scalar(sql).fetch_one(&self.pool).await?;
        let cores = std::thread::available_parallelism()?;
        Ok(format!("Server {server}. The client has {cores} cores."))
    }

    pub async fn create_database(&self) -> Result<Database> {
        let name = format!("mq_bench_{:016x}", fastrand::u64(..));
        let create = format!("CREATE DATABASE {name}");
        self.pool.execute(AssertSqlSafe(create)).await?;
        let mut url = self.url.clone();
        url.set_path(&name);
        Ok(Database { name, url })
    }

    pub async fn drop_database(&self, database: &Database) -> Result<()> {
        let drop = format!("DROP DATABASE {}", database.name);
        self.pool.execute(AssertSqlSafe(drop)).await?;
        Ok(())
    }
}

#[derive(Clone)]
pub struct Database {
    name: String,
    pub url: Url,
}

impl Database {
    pub async fn connect(&self) -> Result<MySqlConnection> {
        Ok(MySqlConnection::connect(self.url.as_str()).await?)
    }

    /// Waits out InnoDB's purge and writes dirty pages, so that nobody pays for the set-up.
    pub async fn rest(&self) -> Result<()> {
        let mut connection = self.connect().await?;
        let deadline = Instant::now() + LONGEST_REST;
        let mut before = String::new();
        while Instant::now() < deadline {
            let state = purge_state(&mut connection).await?;
            if state == before {
                break;
            }
            before = state;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }

        // FOR EXPORT flushes these tables alone, and needs no change to the server's settings.
        let list = "SELECT CAST(GROUP_CONCAT(table_name) AS CHAR)
            FROM information_schema.tables WHERE table_schema = DATABASE()";
        let tables: String = sqlx::query_scalar(list).fetch_one(&mut connection).await?;
        let flush = format!("FLUSH TABLES {tables} FOR EXPORT; UNLOCK TABLES");
        connection.execute(AssertSqlSafe(flush)).await?;
        Ok(())
    }
}

/// Opens every connection now, so that no measurement includes a login.
pub async fn pool(url: &Url, connections: usize) -> Result<MySqlPool> {
    MySqlPoolOptions::new()
        .min_connections(connections as u32)
        .max_connections(connections as u32)
        .connect(url.as_str())
        .await
        .context("could not connect to the server")
}

/// The line that says how far InnoDB's purge has come.
async fn purge_state(connection: &mut MySqlConnection) -> Result<String> {
    let row = connection.fetch_one("SHOW ENGINE INNODB STATUS").await?;
    let status: &[u8] = row.try_get_unchecked("Status")?;
    let status = String::from_utf8_lossy(status);
    let line = status.lines().find(|line| line.starts_with("Purge done"));
    Ok(line.context("InnoDB reports no purge state")?.to_owned())
}
