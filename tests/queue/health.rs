//! Work that stops or is given up shows in health and in the log.

use crate::support::logs::logged;
use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

async fn failing(queue: &Queue) -> Vec<&'static str> {
    let health = queue.health().await;
    let loops: Vec<_> = health.loops.iter().filter(|it| it.failing).map(|it| it.name).collect();
    assert!(loops.is_empty() || !health.healthy);
    loops
}

#[tokio::test]
async fn a_purge_that_fails_on_one_lane_is_unhealthy_and_purges_the_others() {
    let db = Db::new().await;
    db.run(
        "CREATE TRIGGER keep BEFORE DELETE ON mq_message FOR EACH ROW
        IF OLD.topic = 'jobs' THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'kept'; END IF",
    )
    .await;
    let queue = db.queue_with(|config| config.purge_interval = ms(50)).await;
    for topic in [JOBS, OTHER] {
        record(queue.subscribe(&topic).retention(ms(1))).await;
    }
    send(&queue, 1).await;
    wait_for(vec!["purge"], async || failing(&queue).await).await;
    db.plant(5, "topic, payload", "'other', n").await;
    db.wait_count("topic = 'other'", 0).await;

    db.run("DROP TRIGGER keep").await;
    db.wait_count("TRUE", 0).await;
    wait_for(true, async || queue.health().await.healthy).await;
}

#[tokio::test]
async fn a_reset_or_one_subscriptions_claim_that_always_fails_is_unhealthy() {
    let db = Db::new().await;
    db.run(
        "CREATE TRIGGER keep BEFORE UPDATE ON mq_message FOR EACH ROW
        IF OLD.topic = 'jobs' THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'kept'; END IF",
    )
    .await;
    let queue = db.queue_with(|config| config.stuck_timeout = ms(1500)).await;
    record(queue.subscribe(&JOBS)).await;
    db.plant(1, "topic, payload, status, owner, group_id", "'jobs', 7, 1, 1, 1").await;
    wait_for(vec!["stuck-message reset"], async || failing(&queue).await).await;

    send(&queue, 1).await;
    wait_for(true, async || failing(&queue).await.contains(&"claim")).await;
    db.round_trip(&queue).await;
    let health = queue.health().await;
    let claim = health.loops.iter().find(|it| it.name == "claim").unwrap();
    assert!(claim.failing && claim.last_error.as_ref().unwrap().contains("\"jobs\""));
}

#[tokio::test]
async fn health_returns_after_an_outage_without_waiting_for_the_next_purge() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |config| config.purge_interval = HOUR).await;
    proxy.down();
    wait_for(true, async || failing(&queue).await.contains(&"purge")).await;
    proxy.up();
    wait_for(true, async || queue.health().await.healthy).await;
}

#[tokio::test]
async fn every_death_is_logged_with_its_reason() {
    let (db, lines) = (Db::new().await, logged("\"dying\""));
    let queue = db.queue().await;
    let handler = |message: Message<u64>| async move {
        Err(Failure::permanent(format!("reason <{}>", message.payload)))
    };
    queue.subscribe(&Topic::new("dying")).handle(handler).await.unwrap();
    let reasons = || {
        let deaths = lines().into_iter().filter(|line| line.contains("ERROR")).collect::<String>();
        (0..60).filter(|n| deaths.contains(&format!("<{n}>"))).count()
    };
    db.plant(50, "topic, payload", "'dying', n").await;
    wait_for(50, async || reasons()).await;

    db.plant(10, "topic, payload", "'dying', n + 50").await;
    db.wait_status(DEAD, 60).await;
    queue.shutdown().await;
    assert_eq!(reasons(), 60);
}

#[tokio::test]
async fn each_topic_that_nobody_consumes_gets_one_warning() {
    let (db, lines) = (Db::new().await, logged("ordr.created"));
    let queue = db.queue_with(|config| config.purge_interval = HOUR).await;
    record(queue.subscribe(&Topic::new("ordr.*"))).await;
    let (topic, warnings) = (Topic::new("ordr.created"), async || queue.health().await.warnings);
    for n in 0..3 {
        let mut tx = queue.begin().await.unwrap();
        queue.send(&mut tx, &topic, &n).await.unwrap();
        tx.commit().await.unwrap();
        wait_for(1, async || warnings().await.len()).await;
    }
    assert!(warnings().await[0].contains("ordr.created"));
    assert_eq!(lines().len(), 1);

    // By plain SQL too, and the warning ends when someone subscribes.
    let watcher = db.queue_with(|config| config.purge_interval = ms(50)).await;
    db.plant(1, "topic, payload", "'typo', n").await;
    wait_for(2, async || watcher.health().await.warnings.len()).await;
    record(watcher.subscribe(&topic)).await;
    wait_for(1, async || watcher.health().await.warnings.len()).await;
}

#[tokio::test]
async fn a_statement_that_always_times_out_is_no_outage() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let quick =
        |config: &mut Config| (config.stuck_timeout, config.purge_interval) = (ms(1500), ms(1));
    let queue = db.queue_on(proxy.pool.clone(), quick).await;
    let (swallowed, log) = Log::pair();
    proxy.rule(move |sql| {
        sql.contains("DELETE FROM mq_minute").then(|| (log.push(0), Fault::Swallow).1)
    });
    let handler = |_| async move {
        // Each run lasts until one more statement has timed out.
        let until = swallowed.len() + 2;
        while swallowed.len() < until {
            sleep(ms(10)).await;
        }
        Err("always".into())
    };
    queue.subscribe(&JOBS).max_retries(0).handle(handler).await.unwrap();
    send(&queue, 1).await;
    db.wait_status(DEAD, 1).await;
}
