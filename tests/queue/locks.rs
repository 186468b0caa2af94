//! Consuming beside the application's own transactions.

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

#[tokio::test]
async fn nothing_waits_for_an_open_sender_at_either_isolation_level() {
    for level in [
        "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
    ] {
        let db = Db::new().await;
        let (proxy, sender) =
            (Proxy::to(&db).await, db.queue_on(db.pool_after(level), |_| ()).await);
        let queue = db.queue_on(proxy.pool.clone(), |config| config.purge_interval = ms(20)).await;
        let handler = |message: Message<u64>| async move {
            if message.retry_count == 0 && message.payload.is_multiple_of(7) {
                Err("again".into())
            } else {
                Ok(())
            }
        };

        // Open rows lie before, between and after the committed ones, in every lane.
        let mut open = Vec::new();
        let message = |n: u64| match n % 40 {
            0..30 => Outgoing::new(&n),
            30..35 => Outgoing::new(&n).dedup_key(n.to_string()),
            _ => Outgoing::new(&n).ordering_key((n % 2).to_string()),
        };
        for round in 0..4 {
            let mut tx = sender.begin().await.unwrap();
            sender
                .send_all(&mut tx, &JOBS, (round * 80..round * 80 + 40).map(message))
                .await
                .unwrap();
            open.push(tx);
            if round % 2 == 0 {
                let subscription = queue.subscribe(&JOBS).group(round.to_string());
                subscription
                    .concurrency(40)
                    .retention(Duration::ZERO)
                    .handle(handler)
                    .await
                    .unwrap();
            }
            db.wait_count("TRUE", 0).await;
            in_time(send_all(&sender, (round * 80 + 40..round * 80 + 80).map(message))).await;
        }
        db.wait_count("TRUE", 0).await;
        for tx in open {
            tx.commit().await.unwrap();
        }
        db.wait_count("TRUE", 0).await;
        assert_eq!(proxy.errors(), [0; 0]);
    }
}

#[tokio::test]
async fn a_locked_row_holds_up_neither_a_claim_nor_a_settle() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    send_range(&queue, 0..30).await;
    let mut locker = db.pool.begin().await.unwrap();
    locker.execute("SELECT id FROM mq_message WHERE id = 5 AND copy = 0 FOR UPDATE").await.unwrap();

    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(30)).await;
    seen.reach(29).await;
    locker
        .execute("SELECT id FROM mq_message WHERE id = 20 AND copy = 0 FOR UPDATE")
        .await
        .unwrap();
    gate.cancel();
    db.wait_status(DONE, 28).await;
    locker.commit().await.unwrap();
    db.wait_status(DONE, 30).await;
    assert_eq!((seen.sorted(), proxy.errors()), (range(30), vec![]));
}

#[tokio::test]
async fn a_claim_keeps_no_lock_on_the_rows_that_it_passes_over() {
    let db = Db::new().await;
    send_range(&db.queue().await, 0..101).await;
    let mut locker = db.pool.begin().await.unwrap();
    locker.execute("SET SESSION innodb_lock_wait_timeout = 1").await.unwrap();
    for id in 1..=100 {
        let lock = sqlx::query("SELECT 1 FROM mq_message WHERE id = ? AND copy = 0 FOR UPDATE");
        lock.bind(id).execute(&mut *locker).await.unwrap();
    }

    // The claim of the one free message stays open.
    let proxy = Proxy::to(&db).await;
    let stalled = proxy.once("mq:claim", Fault::Swallow);
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let seen = record(queue.subscribe(&JOBS)).await;
    in_time(stalled.cancelled()).await;
    let postpone =
        format!("UPDATE mq_message SET {} WHERE id = 1 AND copy = 0", state::due("'2100-01-01'"));
    locker.execute(sqlx::AssertSqlSafe(postpone)).await.unwrap();
    locker.commit().await.unwrap();
    proxy.down();
    proxy.up();
    seen.reach(99).await;
}

#[tokio::test]
async fn work_flows_while_an_old_snapshot_stays_open() {
    let db = Db::new().await;
    let mut snapshot =
        db.pool.begin_with("START TRANSACTION WITH CONSISTENT SNAPSHOT").await.unwrap();
    // vtgate begins a transaction only with its first statement.
    snapshot.execute("SELECT id FROM mq_message").await.unwrap();
    let (queue, sender) = (db.queue().await, db.queue().await);
    let mut late = db.pool.begin().await.unwrap();
    sender.send(&mut late, &JOBS, &0).await.unwrap();
    db.plant(20_000, "topic, payload", "'jobs', n").await;
    let seen = record(queue.subscribe(&JOBS).concurrency(8)).await;
    seen.take(20_000).await;
    for n in 1..20 {
        send(&sender, n).await;
        assert_eq!(seen.take(1).await, [n]);
    }
    late.commit().await.unwrap();
    assert_eq!(seen.take(1).await, [0]);
    assert!(snapshot.fetch_all("SELECT id FROM mq_message").await.unwrap().is_empty());
}

#[tokio::test]
async fn a_locked_range_of_one_topic_stalls_no_other() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(2)).await;
    send_range(&queue, 0..2).await;
    seen.reach(2).await;
    // Rows of a topic in between, so that the locked gap does not reach the other topic's lanes.
    db.run("INSERT INTO mq_message (topic, payload) VALUES ('k', ''), ('l', '')").await;
    let mut locker = db
        .pool_after("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        .begin()
        .await
        .unwrap();
    locker
        .execute("SELECT id FROM mq_message FORCE INDEX (by_lane) WHERE topic = 'k' FOR UPDATE")
        .await
        .unwrap();
    gate.cancel();

    for _ in 0..3 {
        db.round_trip(&queue).await;
    }
    assert_eq!(db.count("topic = 'jobs' AND status = 1").await, 2);
    locker.commit().await.unwrap();
    db.wait_count("topic = 'jobs' AND status = 2", 2).await;
}
