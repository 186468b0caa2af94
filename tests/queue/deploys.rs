//! Instances of different versions, and instances that come and go.

use crate::support::*;

const NEW_SHAPE: Topic<String> = Topic::new("jobs");

async fn old_instances(db: &Db, count: usize) -> Vec<Queue> {
    let mut queues = Vec::new();
    for _ in 0..count {
        let queue = db.queue().await;
        record(queue.subscribe(&JOBS).concurrency(8).max_retries(3)).await;
        queues.push(queue);
    }
    queues
}

async fn wait_for_instances(db: &Db, count: u64) {
    let running = "SELECT COUNT(*) FROM mq_instance WHERE group_ids <> '[]'";
    wait_for(count, async || db.number(running).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_that_only_the_new_instance_can_decode_reach_it_with_no_retry_used() {
    let db = Db::new().await;
    old_instances(&db, 3).await;
    let ((seen, log), new) = (Log::pair(), db.queue().await);
    let handler = |message: Message<String>| async move { log.push(message.retry_count) };
    new.subscribe(&NEW_SHAPE).max_retries(3).handle(handler).await.unwrap();
    wait_for_instances(&db, 4).await;

    db.plant(200, "topic, payload", r#"'jobs', CONCAT('"', n, '"')"#).await;
    db.plant(20, "topic, payload, ordering_key", r#"'jobs', CONCAT('"', n, '"'), n % 5"#).await;
    wait_for((0, 220), async || (db.count("status < 2").await, seen.len())).await;
    assert_eq!(seen.all(), [0; 220]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_no_instance_can_decode_uses_its_retries_and_dies() {
    let db = Db::new().await;
    let old = old_instances(&db, 3).await;
    wait_for_instances(&db, 3).await;
    db.plant(5, "topic, payload", "'jobs', 'nonsense'").await;
    db.wait_count("status = 3 AND retry_count = 3", 5).await;
    assert!(db.failures(1).await[0].starts_with("the payload cannot be decoded"));
    drop(old);
}

#[tokio::test]
async fn an_instance_that_has_crashed_is_not_waited_for_to_decode_a_message() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.stuck_timeout = ms(1500)).await;
    record(queue.subscribe(&JOBS).max_retries(0)).await;
    // Its heartbeat would seem live for an hour, as after a step back of the database's clock.
    db.run(
        "INSERT INTO mq_instance (id, host, pid, server, group_ids, expires_at)
        VALUES (1, 'gone', 1, '', '[1]', UTC_TIMESTAMP() + INTERVAL 1 HOUR)",
    )
    .await;
    db.plant(1, "topic, payload", "'jobs', 'nonsense'").await;
    db.wait_status(DEAD, 1).await;
}

#[tokio::test]
async fn a_message_that_a_restart_interrupts_goes_behind_what_is_due() {
    let db = Db::new().await;
    db.plant(4, "topic, payload", "'jobs', n").await;
    let (started, log) = Log::pair();
    let handler = |message: Message<u64>| async move {
        log.push(message.payload)?;
        if message.payload == 0 { std::future::pending().await } else { Ok(()) }
    };
    for starts in [1, 5] {
        let queue = db.queue_with(|config| config.shutdown_grace = ms(10)).await;
        queue.subscribe(&JOBS).handle(handler.clone()).await.unwrap();
        started.reach(starts).await;
        queue.shutdown().await;
    }
    assert_eq!(started.all(), [0, 1, 2, 3, 0]);
    assert_eq!(db.count("status = 0 AND retry_count = 0 AND crash_count = 0").await, 1);
    assert_eq!(db.failures(1).await, ["interrupted: its subscription ended while it ran"]);
}
