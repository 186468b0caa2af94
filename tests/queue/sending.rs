use std::collections::BTreeMap;

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

const BLOBS: Topic<Raw> = Topic::new("blobs");

#[tokio::test]
async fn a_message_exists_if_and_only_if_its_transaction_commits() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;

    for (base, commit) in [(100, false), (0, true)] {
        let mut ours = queue.begin().await.unwrap();
        queue.send(&mut ours, &JOBS, &base).await.unwrap();
        queue.send(ours.as_sqlx(), &JOBS, &(base + 1)).await.unwrap();
        let mut plain = db.pool.begin().await.unwrap();
        queue.send_batch(&mut plain, &JOBS, &[base + 2, base + 3]).await.unwrap();
        let conn: &mut sqlx::MySqlConnection = &mut plain;
        queue.send(conn, &JOBS, &(base + 4)).await.unwrap();
        if commit {
            db.round_trip(&queue).await;
            assert_eq!(seen.len(), 0);
            ours.commit().await.unwrap();
            plain.commit().await.unwrap();
        } else {
            ours.rollback().await.unwrap();
        }
    }
    db.wait_count("topic = 'jobs' AND status = 2", 5).await;
    assert_eq!(seen.sorted(), range(5));
    assert_eq!(db.count("topic = 'jobs'").await, 5);
}

#[tokio::test]
async fn a_connection_in_no_transaction_is_an_error() {
    let db = Db::new().await;
    let (queue, mut conn) = (db.queue().await, db.pool.acquire().await.unwrap());
    assert!(matches!(queue.send(&mut conn, &JOBS, &1).await, Err(Error::NotInTransaction)));
    assert!(matches!(
        queue.send_batch(&mut conn, &JOBS, &[1, 2]).await,
        Err(Error::NotInTransaction)
    ));
    assert_eq!(db.count("TRUE").await, 0);
}

#[tokio::test]
async fn a_transaction_begun_by_hand_is_never_committed_by_a_send() {
    let db = Db::new().await;
    let (queue, mut conn) = (db.queue().await, db.pool.acquire().await.unwrap());
    conn.execute("START TRANSACTION").await.unwrap();
    queue.send(&mut conn, &JOBS, &1).await.unwrap();
    assert!(matches!(
        queue.send_batch(&mut conn, &JOBS, &[2, 3]).await,
        Err(Error::InvalidInput(_))
    ));
    assert_eq!(db.count("TRUE").await, 0);
    conn.execute("COMMIT").await.unwrap();
    assert_eq!(db.count("TRUE").await, 1);
}

#[tokio::test]
async fn a_transaction_that_the_server_rolled_back_sends_nothing_and_says_so() {
    let db = Db::new().await;
    let queue = db.queue().await;

    let mut plain = db.pool.begin().await.unwrap();
    lose_to_deadlock(&db.pool, &mut plain).await;
    assert!(matches!(queue.send(&mut plain, &JOBS, &1).await, Err(Error::TransactionLost(_))));
    plain.commit().await.unwrap();

    let mut ours = queue.begin().await.unwrap();
    lose_to_deadlock(&db.pool, &mut ours).await;
    assert!(matches!(queue.send(&mut ours, &JOBS, &2).await, Err(Error::TransactionLost(_))));
    assert!(matches!(ours.commit().await, Err(Error::TransactionLost(_))));

    let (hooks, hook) = Log::pair();
    let mut ours = queue.begin().await.unwrap();
    queue.send(&mut ours, &JOBS, &3).await.unwrap();
    ours.after_commit(|| async move { hook.push(3).unwrap() });
    lose_to_deadlock(&db.pool, &mut ours).await;
    assert!(matches!(ours.commit().await, Err(Error::TransactionLost(_))));

    assert_eq!((db.count("TRUE").await, hooks.len()), (0, 0));
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_is_reported_as_unknown_and_still_delivered() {
    // A node that loses its cluster during a commit gives these errors, and may have passed it on.
    for fault in [Fault::LoseReply, Fault::ErrorAfter(1047), Fault::ErrorAfter(3100)] {
        let db = Db::new().await;
        let proxy = Proxy::to(&db).await;
        let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
        let mut tx = queue.begin().await.unwrap();
        queue.send(&mut tx, &JOBS, &7).await.unwrap();
        proxy.once("COMMIT", fault);
        assert!(matches!(tx.commit().await, Err(Error::CommitUnknown(_))), "{fault:?}");
        assert_eq!(record(queue.subscribe(&JOBS)).await.take(1).await, [7]);
    }
}

#[tokio::test]
async fn hooks_run_in_order_after_a_commit_and_never_after_a_rollback() {
    let db = Db::new().await;
    let pool = db.pool_of(1).await;
    let queue = db.queue_on(pool.clone(), |_| ()).await;
    let (seen, log) = Log::pair();

    for commit in [false, true] {
        let (first, last, pool) = (log.clone(), log.clone(), pool.clone());
        let mut tx = queue.begin().await.unwrap();
        write_effect(&mut tx, 1).await.unwrap();
        tx.after_commit(|| async move {
            // Needs the pool's only connection.
            let rows = sqlx::query_scalar("SELECT COUNT(*) FROM effects").fetch_one(&pool).await;
            first.push(rows.unwrap()).unwrap();
        });
        tx.after_commit(|| async { panic!("a faulty hook") });
        tx.after_commit(|| async move { last.push(2i64).unwrap() });
        if commit { tx.commit().await } else { tx.rollback().await }.unwrap();
    }
    assert_eq!(seen.all(), [1, 2]);
}

#[tokio::test]
async fn the_hook_hands_the_payload_over_in_memory() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let seen = record(queue.subscribe(&JOBS)).await;
    send(&queue, 0).await;
    db.wait_status(DONE, 1).await;

    // With the scan silenced, only the channel can deliver.
    let (silenced, refusal) = Log::pair();
    proxy.rule(move |sql| {
        sql.contains("mq:scan")
            .then(|| refusal.push(0).map_or(Fault::Drop, |()| Fault::Error(1205)))
    });
    silenced.reach(2).await;
    proxy.take_statements();
    send(&queue, 1).await;
    assert_eq!(seen.take(2).await, [0, 1]);
    let statements = proxy.take_statements();
    let reads = statements.iter().filter(|sql| sql.contains("SELECT") && sql.contains("payload"));
    assert_eq!(reads.count(), 0);
}

#[tokio::test]
async fn a_send_undone_by_a_savepoint_is_not_handed_over() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;

    let mut tx = queue.begin().await.unwrap();
    tx.execute("SAVEPOINT before_send").await.unwrap();
    let id = queue.send(&mut tx, &JOBS, &1).await.unwrap().id;
    tx.execute("ROLLBACK TO before_send").await.unwrap();
    // As after a failover, another message gets the same id.
    let insert = sqlx::query("INSERT INTO mq_message (id, topic, payload) VALUES (?, 'jobs', '2')");
    insert.bind(id).execute(&mut *tx).await.unwrap();
    tx.commit().await.unwrap();

    db.wait_status(DONE, 1).await;
    assert_eq!(seen.all(), [2]);
}

#[tokio::test]
async fn a_full_channel_blocks_no_sender_and_loses_nothing() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.channel_capacity = 3).await;
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS)).await;
    for n in 0..50 {
        in_time(send(&queue, n)).await;
    }
    in_time(send_range(&queue, 50..200)).await;
    gate.cancel();
    db.wait_status(DONE, 200).await;
    assert_eq!(seen.sorted(), range(200));
}

#[tokio::test]
async fn a_hand_off_does_not_overtake_a_backlog() {
    let db = Db::new().await;
    db.plant(300, "topic, payload", "'jobs', n").await;
    let queue = db.queue().await;
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS)).await;
    send(&queue, 300).await;
    gate.cancel();
    assert_eq!(seen.take(301).await.last(), Some(&300));
}

#[tokio::test]
async fn bytes_headers_and_times_arrive_the_same_by_hook_and_by_scan() {
    let db = Db::new().await;
    let latin = sqlx::MySqlPool::connect_with(db.options().charset("latin1")).await.unwrap();
    let (queue, sender) = (db.queue().await, db.queue_on(latin, |_| ()).await);
    let topic = Topic::<Raw>::parse("订单 'x' \\ \"y\" ?").unwrap();
    let (seen, log) = Log::pair();
    queue.subscribe(&topic).handle(|message| async move { log.push(message) }).await.unwrap();

    let bytes = Raw((0..=255).collect());
    for (queue, payload) in [(&queue, &bytes), (&sender, &bytes), (&sender, &Raw::default())] {
        let mut tx = queue.begin().await.unwrap();
        let send = queue.send(&mut tx, &topic, payload).header("a", "😀'\\\0").header("", "");
        let sent = send.dedup_key(format!("é{}", fastrand::u64(..))).await.unwrap();
        tx.commit().await.unwrap();

        let message = seen.take(1).await.remove(0);
        assert_eq!((message.id, &message.payload), (sent.id, payload));
        assert_eq!((&*message.topic, &*message.group), (topic.name(), "default"));
        assert_eq!(
            message.headers,
            [("a", "😀'\\\0"), ("", "")].map(|(k, v)| (k.into(), v.into())).into()
        );
        assert!(message.dedup_key.unwrap().starts_with('é'));
        let micros = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', created_at)";
        let created =
            db.number(format!("SELECT {micros} FROM mq_message WHERE id = {}", sent.id)).await;
        assert_eq!(message.created_at, SystemTime::UNIX_EPOCH + Duration::from_micros(created));
        assert_eq!(message.execute_at, message.created_at);
    }
}

#[tokio::test]
async fn plain_sql_sends_from_any_time_zone() {
    let db = Db::new().await;
    let seen = record(db.queue().await.subscribe(&JOBS)).await;
    let far_east = db.pool_after("SET time_zone = '+13:00'");
    far_east.execute("INSERT INTO mq_message (topic, payload) VALUES ('jobs', '5')").await.unwrap();
    assert_eq!(seen.take(1).await, [5]);
}

#[tokio::test]
async fn bad_input_is_refused_with_its_limit_and_the_transaction_goes_on() {
    let db = Db::new().await;
    let queue = db.queue_on(db.pool_after("SET sql_mode = ''"), |_| ()).await;
    let (small, largest) = (Raw::from("x"), Raw(vec![7; 4 << 20]));
    let too_large = Raw(vec![7; (4 << 20) + 1]);
    let long_topic = Topic::new(String::leak("t".repeat(129)));
    let year_10000 = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_800);
    let unencodable = BTreeMap::from([((1, 2), 3)]);

    let mut tx = queue.begin().await.unwrap();
    write_effect(&mut tx, 1).await.unwrap();
    for (result, limit) in [
        (queue.send(&mut tx, &BLOBS, &too_large).await, "4194304"),
        (queue.send(&mut tx, &long_topic, &small).await, "128"),
        (queue.send(&mut tx, &Topic::new(""), &small).await, "1 to 128"),
        (queue.send(&mut tx, &BLOBS, &small).dedup_key("k".repeat(256)).await, "255"),
        (queue.send(&mut tx, &BLOBS, &small).ordering_key("").await, "1 to 255"),
        (queue.send(&mut tx, &BLOBS, &small).header("h", "v".repeat(32 << 10)).await, "32768"),
        (queue.send(&mut tx, &BLOBS, &small).delay(Duration::MAX).await, "100 years"),
        (queue.send(&mut tx, &BLOBS, &small).at(year_10000).await, "9999"),
        (queue.send(&mut tx, &BLOBS, &small).at(SystemTime::UNIX_EPOCH - HOUR).await, "1970"),
        (queue.send(&mut tx, &BLOBS, &small).ordering_key("k").delay(HOUR).await, "delay"),
        (queue.send(&mut tx, &Topic::new("maps"), &unencodable).await, "JSON"),
        (
            queue
                .send_batch(&mut tx, &BLOBS, &[small.clone(), too_large.clone()])
                .await
                .map(|sent| sent[0]),
            "index 1",
        ),
    ] {
        assert!(
            matches!(&result, Err(Error::InvalidInput(text)) if text.contains(limit)),
            "{result:?}"
        );
    }
    let longest = Topic::parse("t".repeat(128)).unwrap();
    queue.send(&mut tx, &longest, &largest).dedup_key("k".repeat(255)).await.unwrap();
    tx.commit().await.unwrap();

    assert_eq!((db.effects().await, db.count("TRUE").await), (vec![1], 1));
    let (seen, log) = Log::pair();
    queue
        .subscribe(&longest)
        .handle(|message| async move { log.push(message.payload) })
        .await
        .unwrap();
    assert!(seen.take(1).await == [largest]);
}

#[tokio::test]
async fn a_lax_sql_mode_cannot_truncate_a_plain_insert() {
    let db = Db::new().await;
    let lax = db.pool_after("SET sql_mode = ''");
    for values in [
        "REPEAT('t', 129), '1', NULL",
        "REPEAT('t', 500), '1', NULL",
        "'t', REPEAT('p', 4194305), NULL",
        "'t', '1', REPEAT('k', 256)",
    ] {
        let sql =
            format!("INSERT INTO mq_message (topic, payload, ordering_key) VALUES ({values})");
        let error = lax.execute(sqlx::AssertSqlSafe(sql)).await.unwrap_err();
        assert!(error.to_string().contains("mq_"), "{error}");
    }
}

#[tokio::test]
async fn a_batch_larger_than_a_packet_is_split_and_stays_atomic() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let payloads: Vec<Raw> = (0..24).map(|n| Raw(vec![n; 3 << 20])).collect();

    let mut tx = db.pool.begin().await.unwrap();
    assert_eq!(queue.send_batch(&mut tx, &BLOBS, &payloads).await.unwrap().len(), 24);
    assert_eq!(db.count("TRUE").await, 0);
    tx.commit().await.unwrap();
    assert_eq!(db.count("size = 3 << 20").await, 24);
}

#[tokio::test]
async fn a_batch_that_fails_midway_leaves_nothing() {
    let db = Db::new().await;
    db.run("ALTER TABLE mq_message ADD CONSTRAINT unlucky CHECK (payload <> '999')").await;
    let queue = db.queue().await;

    let mut plain = db.pool.begin().await.unwrap();
    write_effect(&mut plain, 1).await.unwrap();
    assert!(matches!(
        queue.send_batch(&mut plain, &JOBS, &range(1000)).await,
        Err(Error::Database(_))
    ));
    plain.commit().await.unwrap();

    let mut ours = queue.begin().await.unwrap();
    write_effect(&mut ours, 2).await.unwrap();
    assert!(matches!(
        queue.send_batch(&mut ours, &JOBS, &range(1000)).await,
        Err(Error::TransactionLost(_))
    ));
    assert!(ours.commit().await.is_err());

    assert_eq!((db.count("TRUE").await, db.effects().await), (0, vec![1]));
}

#[tokio::test(flavor = "multi_thread")]
async fn batch_ids_are_right_with_a_stride_and_beside_a_bulk_insert() {
    let db = Db::new().await;
    let queue = db.queue_on(db.pool_after("SET auto_increment_increment = 3"), |_| ()).await;
    let mut rng = fastrand::Rng::with_seed(6);
    let sends = async {
        let mut ids = Vec::new();
        for _ in 0..30 {
            let first = ids.len() as u64;
            let sent = send_range(&queue, first..first + rng.u64(0..600)).await;
            ids.extend(sent.iter().map(|sent| sent.id));
        }
        ids
    };
    let bulk = async {
        for _ in 0..10 {
            db.plant(3000, "topic, payload", "'bulk', n").await;
        }
    };
    let (ids, ()) = tokio::join!(sends, bulk);
    let stored =
        "SELECT id FROM mq_message WHERE topic = 'jobs' ORDER BY CAST(payload AS UNSIGNED)";
    assert_eq!(ids, db.numbers(stored).await);
}

#[tokio::test]
async fn a_connection_that_came_back_inside_a_transaction_is_replaced() {
    let db = Db::new().await;
    let options = sqlx::mysql::MySqlPoolOptions::new().max_connections(1);
    let pool = options.connect_with((*db.pool.connect_options()).clone()).await.unwrap();
    let queue = Queue::new(pool.clone()).await.unwrap();
    let mut conn = pool.acquire().await.unwrap();
    let mut leaked = sqlx::Connection::begin(&mut *conn).await.unwrap();
    queue.send(&mut leaked, &JOBS, &1).await.unwrap();
    std::mem::forget(leaked);
    drop(conn);

    send(&queue, 2).await;
    assert_eq!([db.count("TRUE").await, db.count("payload = '2'").await], [1, 1]);
}
