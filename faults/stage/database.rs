//! The database: one server, three nodes of which one takes the writes, or a shard of Vitess.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Context;
use rustix::process::Signal;
use sqlx::mysql::MySqlConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, MySqlConnection, MySqlPool, Row};
use tokio::sync::{Mutex, watch};

use super::cluster::Cluster;
use super::service::Service;
use super::{Clock, Shard, wait_for};
use crate::Topology;
use crate::history::{SECOND, now};

pub(super) const TABLES: &str = "
    CREATE TABLE ledger (tx BIGINT UNSIGNED PRIMARY KEY, customer BIGINT UNSIGNED);
    CREATE TABLE bait (number BIGINT UNSIGNED PRIMARY KEY);
    CREATE TABLE deed (id SERIAL PRIMARY KEY, uid BIGINT UNSIGNED, deed TINYINT UNSIGNED);
    CREATE TABLE probe (id INT AUTO_INCREMENT PRIMARY KEY);
    CREATE TABLE effect (
        id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY, group_name VARCHAR(20), uid BIGINT UNSIGNED)";

pub(crate) struct Database {
    pub(super) nodes: Vec<Node>,
    pub(super) cluster: Option<Cluster>,
    pub(crate) shard: Option<Shard>,
    /// The writer's port, or vtgate's, which the proxies follow.
    pub(super) port: watch::Sender<u16>,
    /// One fault at a time changes the servers.
    pub(crate) turn: Mutex<()>,
    password: String,
}

pub(crate) struct Node {
    pub(super) service: Mutex<Service>,
    pub(super) admin: MySqlConnectOptions,
}

impl Node {
    pub(super) async fn start(mut service: Service, options: &[String]) -> anyhow::Result<Self> {
        let admin = service.start(options).await?.parse::<MySqlConnectOptions>()?;
        Ok(Self { service: Mutex::new(service), admin })
    }

    /// One that another script runs.
    pub(super) fn running_in(directory: PathBuf) -> anyhow::Result<Self> {
        let admin = std::fs::read_to_string(directory.join("url"))?.trim().parse()?;
        Ok(Self { service: Mutex::new(Service::new("scripts/server", directory)), admin })
    }

    /// Runs statements on a new connection, and returns the first column of their rows as text.
    pub(crate) async fn run(&self, sql: impl Into<String>) -> sqlx::Result<Vec<String>> {
        let mut conn = self.admin.connect().await?;
        let rows = conn.fetch_all(AssertSqlSafe(sql.into())).await?;
        let _ = conn.close().await;
        rows.iter().map(|row| row.try_get_unchecked(0)).collect()
    }
}

impl Database {
    pub(super) async fn start(
        topology: Option<Topology>,
        directory: &Path,
    ) -> anyhow::Result<Self> {
        let service = |name: &str| Service::new("scripts/server", directory.join(name));
        let cluster = topology.map(Cluster::new);
        let nodes = match &cluster {
            Some(cluster) => cluster.form(["a", "b", "c"].map(service)).await?,
            None => {
                let mut server = service("server");
                server.clock = Some(Clock::new(directory.join("clock"))?);
                vec![Node::start(server, &[]).await?]
            }
        };
        let port = watch::Sender::new(nodes[0].admin.get_port());
        let password = uuid::Uuid::new_v4().simple().to_string();
        // The least privileges, which also make `read_only` apply to the application.
        nodes[0]
            .run(format!(
                "CREATE DATABASE faults; USE faults; {TABLES};
                CREATE USER app@'127.0.0.1' IDENTIFIED BY '{password}';
                GRANT SELECT, INSERT, UPDATE, DELETE ON faults.* TO app@'127.0.0.1'"
            ))
            .await?;
        let pool = MySqlPool::connect_with(nodes[0].admin.clone().database("faults")).await?;
        reliable_mq::migrate(&pool).await?;
        pool.close().await;
        Ok(Self { nodes, cluster, shard: None, port, turn: Mutex::default(), password })
    }

    pub(super) fn on(shard: Shard) -> anyhow::Result<Self> {
        let (nodes, port) = (shard.nodes()?, watch::Sender::new(shard.vitess.port()));
        let (turn, password) = Default::default();
        Ok(Self { nodes, cluster: None, shard: Some(shard), port, turn, password })
    }

    /// Without TLS, so that a proxy can see a commit.
    pub(super) fn application_url(&self, port: u16) -> String {
        if let Some(shard) = &self.shard {
            return shard.url(port);
        }
        format!("mysql://app:{}@127.0.0.1:{port}/faults?ssl-mode=disabled", self.password)
    }

    pub(crate) fn writer(&self) -> &Node {
        if let Some(shard) = &self.shard {
            return &self.nodes[shard.primary.load(SeqCst)];
        }
        let port = *self.port.borrow();
        self.nodes.iter().find(|node| node.admin.get_port() == port).unwrap_or(&self.nodes[0])
    }

    pub(crate) async fn connect(&self) -> sqlx::Result<MySqlConnection> {
        self.writer().admin.clone().database("faults").connect().await
    }

    /// The pages that the queue's tables have ever used. Their files grow in steps too large to show a trend.
    pub(crate) async fn table_kib(&self) -> u64 {
        const PAGE_KIB: usize = 16;
        let directory = self.writer().service.lock().await.directory.join("data/faults");
        let files = std::fs::read_dir(directory).into_iter().flatten().flatten();
        let ours = files.filter(|file| file.file_name().as_encoded_bytes().starts_with(b"mq_"));
        let used_kib = |bytes: Vec<u8>| {
            // A page that has been written has its number and checksum here.
            let used = bytes.chunks_exact(PAGE_KIB << 10).filter(|page| page[..8] != [0; 8]);
            (used.count() * PAGE_KIB) as u64
        };
        ours.filter_map(|file| std::fs::read(file.path()).ok()).map(used_kib).sum()
    }

    pub(crate) async fn freeze(&self, time: Duration) {
        let service = self.writer().service.lock().await;
        service.signal(Signal::STOP);
        tokio::time::sleep(time).await;
        service.signal(Signal::CONT);
    }

    /// Steps the server's clock to this many seconds from the true time, and waits until it has.
    pub(crate) async fn set_clock(&self, seconds: i64) -> anyhow::Result<()> {
        let clock = self.writer().service.lock().await.clock.clone();
        clock.context("a cluster keeps the true time")?.set(seconds)?;
        let stepped = || async {
            let theirs = self.writer().run("SELECT UNIX_TIMESTAMP()").await.ok()?;
            let offset = theirs.first()?.parse::<i64>().ok()? - now() / SECOND;
            (offset.abs_diff(seconds) <= 1).then_some(())
        };
        wait_for("the server's clock to step", stepped).await
    }

    pub(crate) async fn crash(&self, down_for: Duration) -> anyhow::Result<()> {
        let mut service = self.writer().service.lock().await;
        service.kill().await?;
        tokio::time::sleep(down_for).await;
        service.start(&[]).await.map(drop)
    }
}
