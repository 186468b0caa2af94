//! Three nodes of Group Replication or Galera, and moving the writer between them.

use std::net::TcpListener;

use anyhow::Context;
use futures_util::future::try_join_all;
use sqlx::{Connection, Executor};

use super::database::{Database, Node};
use super::service::Service;
use super::wait_for;
use crate::Topology;
use crate::history::{Event, Recorder};

const NOBODY: u32 = 65534;

pub(super) struct Cluster {
    pub(super) topology: Topology,
    name: uuid::Uuid,
    /// Galera's, for each node: to the group, for an incremental transfer, and for a whole one.
    ports: Vec<u16>,
    /// The password of Group Replication's recovery account.
    password: String,
}

impl Cluster {
    pub(super) fn new(topology: Topology) -> Self {
        // Below the ports that clients are given, and apart from those of the scripts.
        let first = fastrand::u16(5000..9000);
        let free = (first..).filter(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
        let password = format!("{:x}", uuid::Uuid::new_v4().as_u64_pair().1);
        Self { topology, name: uuid::Uuid::new_v4(), ports: free.take(9).collect(), password }
    }

    fn options(&self, index: usize) -> Vec<String> {
        let options = match self.topology {
            Topology::GroupReplication => format!(
                "--server-id={id} --report-host=127.0.0.1 --gtid-mode=ON --enforce-gtid-consistency=ON
                --plugin-load-add=group_replication.so --loose-group-replication-group-name={name}
                --loose-group-replication-start-on-boot=OFF --loose-group-replication-communication-stack=MYSQL
                --loose-group-replication-recovery-get-public-key=ON
                --loose-group-replication-member-expel-timeout=0",
                id = index + 1,
                name = self.name,
            ),
            Topology::Galera => format!(
                "--wsrep-on=ON --wsrep-provider={provider} --binlog-format=ROW --innodb-autoinc-lock-mode=2
                --wsrep-auto-increment-control=OFF --wsrep-node-name=node{index}
                --wsrep-cluster-address=gcomm://127.0.0.1:{a},127.0.0.1:{b},127.0.0.1:{c}
                --wsrep-node-address=127.0.0.1:{group} --wsrep-sst-receive-address=127.0.0.1:{whole}
                --wsrep-provider-options=gmcast.listen_addr=tcp://127.0.0.1:{group};ist.recv_addr=127.0.0.1:{part}",
                provider = std::env::var("GALERA_PROVIDER").unwrap_or_default(),
                a = self.ports[0],
                b = self.ports[3],
                c = self.ports[6],
                group = self.ports[index * 3],
                part = self.ports[index * 3 + 1],
                whole = self.ports[index * 3 + 2],
            ),
        };
        options.split_whitespace().map(String::from).collect()
    }

    /// The first node is the writer.
    pub(super) async fn form(&self, services: [Service; 3]) -> anyhow::Result<Vec<Node>> {
        match self.topology {
            Topology::GroupReplication => self.form_group(services).await,
            Topology::Galera => self.form_galera(services).await,
        }
    }

    async fn form_group(&self, services: [Service; 3]) -> anyhow::Result<Vec<Node>> {
        let start = async |(index, service)| Node::start(service, &self.options(index)).await;
        let nodes = try_join_all(services.into_iter().enumerate().map(start)).await?;
        let account = format!(
            "SET sql_log_bin = 0; CREATE USER recovery@'127.0.0.1' IDENTIFIED BY '{}';
            GRANT REPLICATION SLAVE, CONNECTION_ADMIN, GROUP_REPLICATION_STREAM ON *.* TO recovery@'127.0.0.1'",
            self.password
        );
        try_join_all(nodes.iter().map(|node| node.run(&account))).await?;
        nodes[0].run("SET GLOBAL group_replication_bootstrap_group = ON").await?;
        for node in &nodes {
            self.join_group(node, &nodes).await?;
        }
        Ok(nodes)
    }

    async fn join_group(&self, node: &Node, all: &[Node]) -> anyhow::Result<()> {
        let address = |node: &Node| format!("127.0.0.1:{}", node.admin.get_port());
        node.run(format!(
            "SET GLOBAL group_replication_local_address = '{own}', GLOBAL group_replication_group_seeds = '{seeds}';
            START GROUP_REPLICATION USER = 'recovery', PASSWORD = '{password}';
            SET GLOBAL group_replication_bootstrap_group = OFF",
            own = address(node),
            seeds = all.iter().map(address).collect::<Vec<_>>().join(","),
            password = self.password,
        ))
        .await?;
        wait_for("a node to join", || self.member(node, "member_state = 'ONLINE'")).await
    }

    async fn member(&self, node: &Node, condition: &str) -> Option<()> {
        let sql = format!(
            "SELECT 1 FROM performance_schema.replication_group_members WHERE member_id = @@server_uuid AND {condition}"
        );
        node.run(sql).await.ok()?.pop().map(drop)
    }

    async fn form_galera(&self, services: [Service; 3]) -> anyhow::Result<Vec<Node>> {
        let mut nodes: Vec<Node> = Vec::new();
        for (index, mut service) in services.into_iter().enumerate() {
            // rsync, which copies the data to a joiner, does not stay root.
            service.user = rustix::process::geteuid().is_root().then_some(NOBODY);
            let mut options = self.options(index);
            options.push(if index == 0 { "--wsrep-new-cluster" } else { "--read-only" }.into());
            let mut node = Node::start(service, &options).await?;
            if let Some(first) = nodes.first() {
                // The accounts came with the data.
                node.admin = first.admin.clone().port(node.admin.get_port());
            }
            synced(&node).await?;
            nodes.push(node);
        }
        Ok(nodes)
    }

    /// A node is writable until it has joined, so it starts read-only.
    async fn rejoin(&self, index: usize, all: &[Node]) -> anyhow::Result<()> {
        let mut options = self.options(index);
        let is_group = self.topology == Topology::GroupReplication;
        options.push(if is_group { "--super-read-only" } else { "--read-only" }.into());
        all[index].service.lock().await.start(&options).await?;
        if is_group { self.join_group(&all[index], all).await } else { synced(&all[index]).await }
    }
}

async fn synced(node: &Node) -> anyhow::Result<()> {
    let sql = "SELECT variable_value FROM information_schema.global_status
        WHERE variable_name = 'wsrep_local_state_comment'";
    let is_synced = || async { (node.run(sql).await.ok()? == ["Synced"]).then_some(()) };
    wait_for("a node to catch up", is_synced).await
}

impl Database {
    /// Kills the writer or demotes it, with its connections left open. Returns when all three are well.
    pub(crate) async fn move_writer(&self, kill: bool, recorder: &Recorder) -> anyhow::Result<()> {
        let cluster = self.cluster.as_ref().context("this fault needs --cluster")?;
        let old = self.nodes.iter().position(|node| std::ptr::eq(node, self.writer())).unwrap_or(0);
        let next = &self.nodes[(old + 1) % self.nodes.len()];
        if kill {
            self.nodes[old].service.lock().await.kill().await?;
        }
        match cluster.topology {
            Topology::GroupReplication if kill => {}
            Topology::GroupReplication => {
                let id = next.run("SELECT @@server_uuid").await?.concat();
                // Without a timeout it would wait for every open transaction.
                next.run(format!("SELECT group_replication_set_as_primary('{id}', 3)")).await?;
            }
            Topology::Galera => {
                if !kill {
                    self.nodes[old].run("SET GLOBAL read_only = ON").await?;
                }
                // The read waits until the node has applied all that the old writer committed.
                let promote = "SET wsrep_sync_wait = 1; SELECT COUNT(*) FROM faults.probe; SET GLOBAL read_only = OFF";
                wait_for("a quorum", || async { next.run(promote).await.ok() }).await?;
            }
        }
        let port = wait_for("a new writer", || self.find_writer(old)).await?;
        recorder.record(Event::Writable);
        self.port.send_replace(port);
        if kill { cluster.rejoin(old, &self.nodes).await } else { Ok(()) }
    }

    /// The port of the other node that takes a write from the application's account.
    async fn find_writer(&self, old: usize) -> Option<u16> {
        for (_, node) in self.nodes.iter().enumerate().filter(|(index, _)| *index != old) {
            let port = node.admin.get_port();
            let mut conn =
                sqlx::MySqlConnection::connect(&self.application_url(port)).await.ok()?;
            let wrote = conn.execute("INSERT INTO probe VALUES ()").await;
            let _ = conn.close().await;
            if wrote.is_ok() {
                return Some(port);
            }
        }
        None
    }
}
