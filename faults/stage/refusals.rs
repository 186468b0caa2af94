//! Before the traffic, a cluster is made to take writes on several nodes, which a queue must refuse.

use std::time::Duration;

use anyhow::{bail, ensure};
use reliable_mq::{Config, Error, Queue, Topic};
use sqlx::MySqlPool;
use tokio::net::{TcpListener, TcpStream};

use super::{Database, wait_for};
use crate::Topology;

const TOPIC: Topic<u64> = Topic::new("refusals");

pub(super) async fn demand(database: &Database) -> anyhow::Result<()> {
    let Some(cluster) = &database.cluster else { return Ok(()) };
    let (first, second) = (&database.nodes[0], &database.nodes[1]);
    let (here, there) = (first.admin.get_port(), second.admin.get_port());
    if cluster.topology == Topology::GroupReplication {
        first.run("SELECT group_replication_switch_to_multi_primary_mode()").await?;
        refused(open(database, here).await, "multi-primary")?;
        let id = first.run("SELECT @@server_uuid").await?.concat();
        first
            .run(format!("SELECT group_replication_switch_to_single_primary_mode('{id}')"))
            .await?;
        return Ok(());
    }

    first.run("SET GLOBAL wsrep_auto_increment_control = ON").await?;
    refused(open(database, here).await, "wsrep_auto_increment_control")?;
    first.run("SET GLOBAL wsrep_auto_increment_control = OFF").await?;

    second
        .run("SET wsrep_sync_wait = 1; SELECT 1 FROM faults.probe; SET GLOBAL read_only = OFF")
        .await?;
    refused(open(database, round_robin([here, there]).await?).await, "several nodes")?;

    // Neither has a heartbeat at its start, so each finds out while it runs.
    let (ours, theirs) = (open(database, here).await?, open(database, there).await?);
    subscribe(&ours).await?;
    wait_for("the heartbeat to replicate", || async {
        second.run("SELECT id FROM faults.mq_instance").await.ok()?.pop()
    })
    .await?;
    refused(open(database, there).await, "second server")?;
    subscribe(&theirs).await?;
    for queue in [&ours, &theirs] {
        wait_for("an instance to notice its rival", || async {
            let health = queue.health().await;
            let mut errors = health.loops.iter().filter_map(|each| each.last_error.as_ref());
            (!health.healthy && errors.any(|error| error.contains("second server"))).then_some(())
        })
        .await?;
    }
    first.run("INSERT INTO faults.mq_message (topic, payload) VALUES ('refusals', '1')").await?;
    let status = async || first.run("SELECT status FROM faults.mq_message").await;
    // Ten scans of each instance.
    tokio::time::sleep(Duration::from_secs(1)).await;
    ensure!(status().await? == ["0"], "a message was claimed while two nodes took writes");

    theirs.shutdown().await;
    wait_for("work to resume", || async { (status().await.ok()? == ["2"]).then_some(()) }).await?;
    ours.shutdown().await;
    second.run("SET GLOBAL read_only = ON").await?;
    Ok(())
}

async fn open(database: &Database, port: u16) -> Result<Queue, Error> {
    let mut config = Config::default();
    config.stuck_timeout = Duration::from_secs(3);
    Queue::with_config(MySqlPool::connect_lazy(&database.application_url(port))?, config).await
}

async fn subscribe(queue: &Queue) -> Result<(), Error> {
    queue.subscribe(&TOPIC).handle(|_| async { Ok(()) }).await
}

fn refused(result: Result<Queue, Error>, cause: &str) -> anyhow::Result<()> {
    match result {
        Err(Error::Unsupported(text)) if text.contains(cause) => eprintln!("Refused: {text}"),
        other => bail!("expected a refusal for {cause:?}, and got {other:?}"),
    }
    Ok(())
}

async fn round_robin(ports: [u16; 2]) -> std::io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        for port in ports.into_iter().cycle() {
            let Ok((mut client, _)) = listener.accept().await else { return };
            tokio::spawn(async move {
                let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    Ok(port)
}
