use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::support::proxy::Proxy;
use crate::support::worker::STUCK_TIMEOUT;
use crate::support::*;

fn ordered(n: u64, key: &str) -> Outgoing<u64> {
    Outgoing::new(&n).ordering_key(key)
}

/// Logs every run, and fails for good on payload 1.
async fn die_on_one(subscription: SubscribeBuilder<u64>) -> Log {
    let (seen, log) = Log::pair();
    let handler = |message: Message<u64>| async move {
        log.push(message.payload)?;
        if message.payload == 1 { Err(Failure::permanent("no")) } else { Ok(()) }
    };
    subscription.concurrency(4).handle(handler).await.unwrap();
    seen
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_run_one_at_a_time_and_in_commit_order_across_instances_and_groups() {
    let db = Db::new().await;
    db.run("INSERT INTO effects (seq, n) VALUES (1, 0), (2, 0), (3, 0), (4, 0), (5, 0)").await;
    let ((seen, log), running) = (Log::pair(), Arc::new(Mutex::new(HashSet::new())));
    let handler = |message: Message<u64>| async move {
        let key = (message.group, message.ordering_key.unwrap());
        if !running.lock().insert(key.clone()) {
            return Err(Failure::permanent("two at once"));
        }
        sleep(ms(1)).await;
        running.lock().remove(&key);
        if message.payload.is_multiple_of(9) && message.retry_count == 0 {
            return Err("again".into());
        }
        log.push((key, message.payload))
    };
    let mut queues = Vec::new();
    for group in ["a", "a", "b", "b"] {
        queues.push(db.queue().await);
        let subscription = queues.last().unwrap().subscribe(&JOBS).group(group).concurrency(4);
        subscription.handle(handler.clone()).await.unwrap();
    }
    // Each producer locks the account's row, and sends the next two of its numbers.
    let produce = async |queue: &Queue| {
        for account in (1..=5u64).cycle().take(25) {
            let mut tx = queue.begin().await.unwrap();
            let bump = sqlx::query("UPDATE effects SET n = LAST_INSERT_ID(n + 2) WHERE seq = ?");
            let last = bump.bind(account).execute(&mut *tx).await.unwrap().last_insert_id();
            let messages = [last - 2, last - 1].map(|n| ordered(n, &account.to_string()));
            queue.send_all(&mut tx, &JOBS, messages).await.unwrap();
            tx.commit().await.unwrap();
        }
    };
    join_all(queues.iter().chain(&queues).map(produce)).await;

    db.wait_status(DONE, 800).await;
    let mut runs = seen.all();
    runs.sort_by(|a, b| a.0.cmp(&b.0));
    for runs in runs.chunk_by(|a, b| a.0 == b.0) {
        assert!(runs.iter().map(|run| run.1).eq(0..80), "{runs:?}");
    }
}

#[tokio::test]
async fn different_keys_run_in_parallel() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (seen, _closed) = record_and_wait(queue.subscribe(&JOBS).concurrency(10)).await;
    // The last two keys have the same CRC-32.
    let keys = ["k", "K", "k ", "plumless", "buckeroo"];
    send_all(&queue, (0..15).zip(keys.iter().cycle()).map(|(n, key)| ordered(n, key))).await;
    seen.reach(5).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.sorted(), range(5));
}

#[tokio::test]
async fn a_dead_letter_holds_its_key_until_it_is_resent_closed_or_deleted() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.purge_interval = ms(50)).await;
    let seen = die_on_one(queue.subscribe(&JOBS)).await;
    for release in ["resend", "close", "delete"] {
        // Keys with the same CRC-32, so the free one must not be given the other's next message.
        let (held, free) = ("plumless", "buckeroo");
        send_all(
            &queue,
            [ordered(1, held), ordered(2, held), ordered(10, free), ordered(11, free)],
        )
        .await;
        db.wait_count("status < 2", 1).await;
        db.round_trip(&queue).await;
        assert_eq!(seen.sorted(), [1, 10, 11]);

        let (dead, by) =
            (admin::Filter::new().status(admin::Status::Dead), admin::By::new("a", "b"));
        db.run("UPDATE mq_message SET payload = '0' WHERE status = 3").await;
        match release {
            "resend" => drop(queue.admin().resend(dead, &by).await.unwrap()),
            "close" => drop(queue.admin().close(dead, &by).await.unwrap()),
            _ => db.run("DELETE FROM mq_message WHERE status = 3").await,
        }
        db.wait_count("status < 2", 0).await;
        assert_eq!(seen.take(4).await.last(), Some(&2));
    }
}

#[tokio::test]
async fn a_subscription_may_move_on_after_a_dead_letter() {
    let db = Db::new().await;
    let (queue, (dead, log)) = (db.queue().await, Log::pair());
    let subscription = queue.subscribe(&JOBS).move_on_after_dead_letter();
    let seen =
        die_on_one(subscription.on_dead_letter(|dead| async move { log.push(dead.ordering_key) }))
            .await;
    send_all(&queue, (0..4).map(|n| ordered(n, "k"))).await;
    assert_eq!(seen.take(4).await, range(4));
    assert_eq!(dead.take(1).await, [Some("k".into())]);
    db.wait_count("status = 3 AND holds_key = 0 AND callbacks_left = 0", 1).await;
}

#[tokio::test]
async fn a_locked_message_holds_up_its_own_key_and_no_other() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_all(&queue, [ordered(0, "k"), ordered(1, "k"), ordered(2, "k"), ordered(9, "free")]).await;
    let mut locker = db.pool.begin().await.unwrap();
    locker.execute("SELECT id FROM mq_message WHERE id = 2 AND copy = 0 FOR UPDATE").await.unwrap();
    let seen = record(queue.subscribe(&JOBS).concurrency(4)).await;
    db.wait_status(DONE, 2).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.take(2).await, [0, 9]);
    locker.commit().await.unwrap();
    assert_eq!(seen.take(2).await, [1, 2]);
}

#[tokio::test]
async fn messages_behind_a_stalled_key_leave_the_scans_way() {
    let db = Db::new().await;
    let stalled = sized(20_000, 100_000);
    db.plant(stalled, "topic, payload, ordering_key", "'jobs', n + 1, 'stalled'").await;
    let queue = db.queue().await;
    let seen = die_on_one(queue.subscribe(&JOBS)).await;
    send_all(&queue, [ordered(0, "free"), ordered(0, "free")]).await;
    db.wait_status(DONE, 2).await;
    db.wait_status(DEAD, 1).await;
    assert_eq!(seen.sorted(), [0, 0, 1]);
    assert_eq!(db.count("status = 0").await, stalled - 1);
    db.wait_count(&format!("state = {}", state::BLOCKED), stalled - 1).await;
}

#[tokio::test]
async fn an_instance_that_cannot_renew_its_heartbeat_cancels_only_its_ordered_handlers() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue =
        db.queue_on(proxy.pool.clone(), |config| config.stuck_timeout = STUCK_TIMEOUT).await;
    let (started, cancelled) = record_and_hang(queue.subscribe(&JOBS).concurrency(2)).await;
    send_all(&queue, [ordered(1, "k"), Outgoing::new(&2)]).await;
    started.take(2).await;
    proxy.down();
    assert_eq!(cancelled.take(1).await, [1]);
    proxy.up();
    assert_eq!(started.take(1).await, [1]);
    assert_eq!(db.count("retry_count > 0").await, 0);
}
