use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::support::proxy::Proxy;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn instances_share_a_topic_and_each_message_goes_to_one() {
    let db = Db::new().await;
    let (mut queues, mut logs) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        let queue = db.queue().await;
        logs.push(record(queue.subscribe(&JOBS).concurrency(8)).await);
        queues.push(queue);
    }
    for (batch, queue) in (0..40).zip(queues.iter().cycle()) {
        send_range(queue, batch * 250..(batch + 1) * 250).await;
    }
    db.wait_status(DONE, 10_000).await;
    let mut all: Vec<u64> = logs.iter().flat_map(Log::all).collect();
    all.sort_unstable();
    assert_eq!(all, range(10_000));
    assert_eq!(db.count("retry_count > 0 OR failures IS NOT NULL").await, 0);
}

#[tokio::test]
async fn concurrency_is_reached_and_slow_handlers_hoard_nothing() {
    let db = Db::new().await;
    let (first, second) = (db.queue().await, db.queue().await);
    send_range(&first, 0..100).await;
    let (in_first, _closed) = record_and_wait(first.subscribe(&JOBS).concurrency(7)).await;
    in_first.reach(7).await;
    db.round_trip(&first).await;
    assert_eq!((in_first.len(), db.count("status = 1").await), (7, 7));
    assert_eq!(record(second.subscribe(&JOBS)).await.take(93).await.len(), 93);
}

#[tokio::test]
async fn what_was_claimed_ahead_is_given_back_when_handlers_turn_slow() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_range(&queue, 0..1500).await;
    let handler = |message: Message<u64>| async move {
        if message.payload == 500 {
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();
    db.wait_count("status = 1 AND payload = '500'", 1).await;
    record(db.queue().await.subscribe(&JOBS)).await;
    db.wait_status(DONE, 1499).await;
    assert_eq!(db.count("retry_count > 0 OR crash_count > 0").await, 0);
}

#[tokio::test]
async fn structs_and_trait_objects_handle_messages_and_dead_letters() {
    struct Picky(Log);

    #[async_trait]
    impl Handler<u64> for Picky {
        async fn handle(&self, message: Message<u64>) -> Result<(), Failure> {
            self.0.push(message.payload)?;
            Err(Failure::permanent("no"))
        }
    }

    #[async_trait]
    impl DeadLetterHandler for Picky {
        async fn on_dead_letter(&self, dead: DeadLetter) -> Result<(), Failure> {
            self.0.push(dead.id)
        }
    }

    let db = Db::new().await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    let handler: Arc<dyn Handler<u64>> = Arc::new(Picky(log.clone()));
    let callback: Box<dyn DeadLetterHandler> = Box::new(Picky(log));
    queue.subscribe(&JOBS).on_dead_letter_with(callback).handle_with(handler).await.unwrap();
    let id = send(&queue, 70).await;
    assert_eq!(seen.take(2).await, [70, id]);
}

#[tokio::test]
async fn a_second_subscription_is_an_error_unless_it_replaces_gracefully() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (old, old_gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(2)).await;
    send_range(&queue, 0..10).await;
    old.reach(2).await;

    let again = queue.subscribe(&JOBS).handle(|_| async { Ok(()) }).await;
    assert!(matches!(again, Err(Error::AlreadySubscribed { .. })));

    let (new, new_gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(5).replace()).await;
    new.reach(3).await;
    db.round_trip(&queue).await;
    assert_eq!(new.len(), 3, "the two old calls count towards the five");
    old_gate.cancel();
    new.reach(5).await;
    new_gate.cancel();
    db.wait_count("topic = 'jobs' AND status = 2 AND retry_count = 0", 10).await;
    assert_eq!((old.len(), new.len()), (2, 8));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lower_concurrency_takes_over_under_load() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (running, (overlaps, log)) = (Arc::new(AtomicUsize::new(0)), Log::pair());
    let handler = |counted: bool| {
        let (running, log) = (running.clone(), log.clone());
        move |_| async move {
            let others = running.fetch_add(1, SeqCst);
            sleep(ms(2)).await;
            running.fetch_sub(1, SeqCst);
            if counted { log.push(others) } else { Ok(()) }
        }
    };
    queue.subscribe(&JOBS).concurrency(16).handle(handler(false)).await.unwrap();
    send_range(&queue, 0..300).await;
    queue.subscribe(&JOBS).concurrency(1).replace().handle(handler(true)).await.unwrap();
    send_range(&queue, 300..350).await;
    db.wait_status(DONE, 350).await;
    assert!(overlaps.len() >= 50);
    assert_eq!(overlaps.sorted().last(), Some(&0));
}

#[tokio::test]
async fn an_ended_subscription_leaves_its_messages_for_the_next() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let first = record(queue.subscribe(&JOBS)).await;
    send(&queue, 1).await;
    first.reach(1).await;
    assert!(queue.unsubscribe(&JOBS, DEFAULT_GROUP).await);
    assert!(!queue.unsubscribe(&JOBS, DEFAULT_GROUP).await);
    assert_eq!(db.count("status = 2").await, 1);

    send(&queue, 2).await;
    db.round_trip(&queue).await;
    assert_eq!(record(queue.subscribe(&JOBS)).await.take(1).await, [2]);
    assert_eq!(first.all(), [1]);
}

#[tokio::test]
async fn a_queue_consumes_after_its_last_handle_is_dropped() {
    let db = Db::new().await;
    let seen = record(Queue::new(db.pool.clone()).await.unwrap().subscribe(&JOBS)).await;
    send(&db.queue().await, 1).await;
    assert_eq!(seen.take(1).await, [1]);
}

#[tokio::test]
async fn topics_that_are_not_subscribed_are_left_alone() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;
    db.run("INSERT INTO mq_message (topic, payload) VALUES ('JOBS', '1'), ('jobs ', '2'), ('job', '3'), ('jobs', '4')").await;
    db.wait_status(DONE, 1).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.all(), [4]);
    assert_eq!(db.count("status = 0 AND updated_at = created_at AND group_id = 0").await, 3);
}

#[tokio::test]
async fn planted_nonsense_stops_no_healthy_message() {
    let db = Db::new().await;
    db.pool_after("SET sql_mode = ''")
        .execute(
            "INSERT INTO mq_message (topic, payload, retry_count, crash_count, headers, failures, execute_at) VALUES
            ('jobs', 'not json', 4294967295, 255, NULL, 'neither', DEFAULT),
            ('jobs', '1', 0, 0, '{\"broken', '{}', DEFAULT),
            ('jobs', '2', 0, 0, NULL, NULL, '0000-00-00'),
            ('jobs', '3', 0, 0, NULL, NULL, '1000-01-01');
            INSERT INTO mq_message (topic, payload, owner, token) VALUES ('jobs', '4', 1, 1)",
        )
        .await
        .unwrap();
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS).max_retries(1)).await;
    send(&queue, 5).await;
    db.wait_status(DONE, 4).await;
    db.wait_status(DEAD, 2).await;
    assert_eq!(seen.sorted(), [2, 3, 4, 5]);
    assert!(db.failures(2).await[0].contains("headers"));
}

#[tokio::test]
async fn a_transaction_that_commits_late_is_found_behind_the_position() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;
    let mut late = db.pool.begin().await.unwrap();
    queue.send(&mut late, &JOBS, &0).await.unwrap();
    send_range(&queue, 1..3000).await;
    db.wait_status(DONE, 2999).await;
    late.commit().await.unwrap();
    db.wait_status(DONE, 3000).await;
    assert_eq!(seen.sorted(), range(3000));
}

#[tokio::test]
async fn an_exhausted_pool_does_not_starve_the_queue() {
    let db = Db::new().await;
    let pool = db.pool_of(1).await;
    let _taken = pool.acquire().await.unwrap();
    record(db.queue_on(pool, |_| ()).await.subscribe(&JOBS)).await;
    db.plant(10, "topic, payload", "'jobs', n").await;
    db.wait_status(DONE, 10).await;
}

#[tokio::test]
async fn large_payloads_are_claimed_by_bytes() {
    let db = Db::new().await;
    let queue = db.queue().await;
    db.plant(500, "topic, payload", "'blobs', 'x'").await;
    db.plant(60, "topic, payload", "'blobs', REPEAT('y', 1 << 20)").await;
    let ((seen, log), pool) = (Log::pair(), db.pool.clone());
    let handler = |message: Message<Raw>| async move {
        if message.payload.len() > 1 {
            let sql = "SELECT COUNT(*) FROM mq_message WHERE status = 1 AND id > ?";
            let ahead: i64 = sqlx::query_scalar(sql).bind(message.id).fetch_one(&pool).await?;
            log.push((ahead, *message.payload == vec![b'y'; 1 << 20]))?;
        }
        Ok(())
    };
    queue.subscribe(&Topic::new("blobs")).handle(handler).await.unwrap();
    db.wait_status(DONE, 560).await;
    assert_eq!(seen.len(), 60);
    assert!(seen.all().iter().all(|(ahead, whole)| *ahead <= 20 && *whole), "{:?}", seen.all());
}

#[tokio::test]
async fn claims_and_lists_read_few_rows_though_statistics_froze_on_an_empty_table() {
    let db = Db::new().await;
    db.run("ALTER TABLE mq_message STATS_PERSISTENT = 1, STATS_AUTO_RECALC = 0; ANALYZE TABLE mq_message").await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |config| config.purge_interval = ms(200)).await;
    let rows = sized(60_000, 1_000_000);
    db.plant(rows, "topic, payload, status", &format!("'jobs', n, IF(n < {rows} / 2, 2, 0)")).await;
    let seen = record(queue.subscribe(&JOBS)).await;
    seen.reach(1500).await;
    let purged = async || {
        queue
            .health()
            .await
            .loops
            .iter()
            .any(|each| each.name == "purge" && each.last_success.is_some())
    };
    wait_for(true, purged).await;
    queue.shutdown().await;

    let done = admin::Filter::new().status(admin::Status::Done);
    let page = queue.admin().list(&done, None, 50).await.unwrap();
    queue.admin().list(&done, page.next, 50).await.unwrap();

    // Run again where the rows that each reads can be counted.
    let mut statements = proxy.take_statements();
    statements.retain(|sql| sql.contains("mq_message") && !sql.contains('?'));
    assert!(statements.iter().any(|sql| sql.contains("mq:settle")));
    let batch_size = |sql: &str| {
        let (_, limit) = sql.split_once("ORDER BY sort_key, id LIMIT ")?;
        limit.split_once("; SELECT")?.0.parse::<u64>().ok()
    };
    assert!(statements.iter().any(|sql| batch_size(sql).is_some()));
    // Claims first, since the writes leave running rows in their way.
    statements.sort_by_key(|sql| batch_size(sql).is_none());
    let mut conn = db.pool.acquire().await.unwrap();
    for sql in statements {
        let before = rows_read(&mut conn).await;
        conn.execute(sqlx::AssertSqlSafe(sql.clone())).await.unwrap();
        let read = rows_read(&mut conn).await - before;
        // Reading the counters counts as some rows too.
        let locks_a_claim = sql.contains("SKIP LOCKED") && sql.contains("FROM mq_claim");
        let batch = batch_size(&sql).or(locks_a_claim.then_some(2000));
        let most = batch.map_or(15_000, |batch| batch + 50);
        assert!(read <= most, "{read} rows for {sql}");
    }
}

async fn rows_read(conn: &mut sqlx::MySqlConnection) -> u64 {
    let counters = conn.fetch_all("SHOW SESSION STATUS LIKE 'Handler_read%'").await.unwrap();
    let value = |row| sqlx::Row::get_unchecked::<&str, _>(row, 1).parse::<u64>().unwrap();
    counters.iter().map(value).sum()
}

#[tokio::test]
async fn a_hundred_idle_subscriptions_share_one_scan() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    for n in 0..100 {
        record(queue.subscribe(&Topic::parse(format!("idle.{n}")).unwrap())).await;
    }
    proxy.take_statements();
    let began = Instant::now();
    sleep(ms(2000)).await;
    let statements = proxy.take_statements().len() as f64;
    assert!(statements < 25.0 * began.elapsed().as_secs_f64(), "{statements}");
}

#[tokio::test]
async fn a_printed_message_shows_nothing_of_the_queue() {
    let db = Db::new().await;
    let queue = db.queue().await;
    record(queue.subscribe(&OTHER)).await;
    let (seen, log) = Log::pair();
    let print = |message| async move { log.push(format!("{message:?}")) };
    queue.subscribe(&JOBS).handle(print).await.unwrap();
    send(&queue, 7).await;
    let printed = seen.take(1).await.remove(0);
    assert!(printed.contains("payload: 7") && !printed.contains("other"), "{printed}");
}

#[tokio::test]
async fn a_trigger_on_the_table_changes_no_time_of_a_handed_off_message() {
    let db = Db::new().await;
    db.run("CREATE TRIGGER copy AFTER UPDATE ON mq_message FOR EACH ROW INSERT INTO effects (n) VALUES (0)").await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    let handler = |message: Message<u64>| async move { log.push(message.created_at) };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();
    db.round_trip(&queue).await;
    for n in 0..5 {
        let id = send(&queue, n).await;
        let stored = queue.admin().message(id).await.unwrap().unwrap().created_at;
        assert_eq!(seen.take(1).await, [stored]);
    }
}
