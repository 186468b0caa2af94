use crate::support::proxy::Proxy;
use crate::support::worker::{STUCK_TIMEOUT, Script, Worker};
use crate::support::*;

#[tokio::test]
async fn a_rate_limit_holds_over_all_processes_and_through_a_kill() {
    let db = Db::new().await;
    db.run("ALTER TABLE effects ADD at DATETIME(6) DEFAULT (UTC_TIMESTAMP(6))").await;
    let script = Script { rate: Some(40), ..Script::new(8) };
    let mut workers = [(); 3].map(|()| Worker::start(&db, &script));
    db.plant(200, "topic, payload", "'jobs', n").await;
    wait_for(true, async || db.count("status = 2").await > 80).await;
    workers[0] = Worker::start(&db, &script);
    db.wait_status(DONE, 200).await;

    // From the send, since a slow handler can shift a write later but never earlier.
    let since = "TIMESTAMPDIFF(MICROSECOND, (SELECT MIN(created_at) FROM mq_message), at)";
    for (count, micros) in
        (1..).zip(db.numbers(format!("SELECT {since} FROM effects ORDER BY at")).await)
    {
        assert!(count <= 40 + micros * 40 / 1_000_000 + 1, "{count} after {micros} µs");
    }
    assert_eq!(db.count("retry_count > 0").await, 0);
}

#[tokio::test]
async fn messages_that_wait_for_a_limit_are_not_rewritten_or_polled_for() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let by_rate = record(queue.subscribe(&JOBS).concurrency(50).rate_limit(5, HOUR)).await;
    let (by_slots, _) =
        record_and_hang(queue.subscribe(&OTHER).concurrency(50).global_concurrency(3)).await;
    send_range(&queue, 0..100).await;
    db.plant(100, "topic, payload", "'other', n").await;
    db.wait_status(DONE, 5).await;
    by_slots.reach(3).await;

    let began = (proxy.take_statements(), Instant::now()).1;
    sleep(ms(2000)).await;
    let claims = proxy.take_statements().iter().filter(|sql| sql.contains("mq_limit")).count();
    assert!((claims as f64) < 15.0 * began.elapsed().as_secs_f64(), "{claims}");
    assert_eq!((by_rate.len(), by_slots.len()), (5, 3));
    assert_eq!(db.count("status = 0 AND updated_at = created_at").await, 192);

    let stats = queue.admin().stats().await.unwrap();
    assert_eq!(
        (stats[0].rate_limit.unwrap().to_string(), stats[1].global_concurrency),
        ("5 per 1h".into(), Some(3))
    );
    record(queue.subscribe(&JOBS).replace()).await.reach(95).await;
    assert_eq!(queue.admin().stats().await.unwrap()[0].rate_limit, None);
}

#[tokio::test]
async fn expired_messages_use_up_no_rate() {
    let db = Db::new().await;
    let queue = db.queue().await;
    db.plant(100, "topic, payload, expires_at", "'jobs', 99, '2020-01-01'").await;
    send_range(&queue, 0..2).await;
    let seen = record(queue.subscribe(&JOBS).rate_limit(2, HOUR)).await;
    seen.reach(2).await;
    assert_eq!(seen.sorted(), [0, 1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_global_concurrency_is_reached_and_never_passed() {
    let db = Db::new().await;
    let (claimed, log) = Log::pair();
    let stuck = Log::pair().0;
    for _ in 0..4 {
        let stuck = stuck.clone();
        let (pool, log) = (db.pool.clone(), log.clone());
        let handler = |message: Message<u64>| async move {
            if message.payload >= 400 {
                stuck.push(message.payload)?;
                std::future::pending::<()>().await;
            }
            sleep(ms(message.payload % 40)).await;
            let running = sqlx::query_scalar("SELECT COUNT(*) FROM mq_message WHERE status = 1");
            log.push(running.fetch_one(&pool).await?)?;
            if message.payload.is_multiple_of(2) {
                Ok(message.begin().await?.commit().await?)
            } else {
                Ok(())
            }
        };
        db.queue()
            .await
            .subscribe(&JOBS)
            .concurrency(2)
            .global_concurrency(5)
            .handle(handler)
            .await
            .unwrap();
    }
    db.plant(400, "topic, payload", "'jobs', n").await;
    db.wait_status(DONE, 400).await;
    assert!(claimed.all().iter().all(|running: &i64| *running <= 5));

    db.plant(20, "topic, payload", "'jobs', n + 400").await;
    stuck.reach(5).await;
    assert_eq!(db.count("status = 1").await, 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn brief_claims_count_towards_a_global_concurrency() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    db.plant(3000, "topic, payload", "'jobs', n").await;
    let slots = std::sync::Arc::new(tokio::sync::Semaphore::new(100));
    for _ in 0..3 {
        let slots = slots.clone();
        let handler = |_| async move {
            let _slot = slots.try_acquire().map_err(Failure::permanent)?;
            sleep(ms(20)).await;
            Ok(())
        };
        let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
        queue.subscribe(&JOBS).global_concurrency(100).handle(handler).await.unwrap();
    }
    db.wait_count("status < 2", 0).await;
    assert_eq!(db.count("status = 2").await, 3000);
    assert!(proxy.take_statements().iter().any(|sql| sql.contains("INSERT INTO mq_claim")));
}

#[tokio::test]
async fn the_slots_of_a_killed_and_of_a_frozen_process_come_back() {
    let db = Db::new().await;
    db.plant(20, "topic, payload", "'jobs', n").await;
    let script = Script { slots: Some(5), pause: HOUR, ..Script::new(3) };
    let (killed, frozen) = (Worker::start(&db, &script), Worker::start(&db, &script));
    db.wait_status(RUNNING, 5).await;
    let survivor = db.queue_with(|config| config.stuck_timeout = STUCK_TIMEOUT).await;
    let (seen, gate) = record_and_wait(survivor.subscribe(&JOBS).global_concurrency(5)).await;
    db.round_trip(&survivor).await;
    assert_eq!(seen.len(), 0);

    drop(killed);
    frozen.signal("STOP");
    seen.reach(5).await;
    frozen.signal("CONT");
    wait_for(2, async || {
        db.number("SELECT COUNT(*) FROM mq_instance WHERE expires_at > UTC_TIMESTAMP(6)").await
    })
    .await;
    db.round_trip(&survivor).await;
    assert_eq!((seen.len(), db.count("topic = 'jobs' AND status = 1").await), (5, 5));
    drop(frozen);
    gate.cancel();
    db.wait_count("topic = 'jobs' AND status = 2", 20).await;
}

#[tokio::test]
async fn a_shorter_period_takes_effect_at_once() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_range(&queue, 0..20).await;
    record(queue.subscribe(&JOBS).rate_limit(10, HOUR * 24)).await.reach(10).await;
    record(queue.subscribe(&JOBS).rate_limit(100, ms(100)).replace()).await.reach(10).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_span_of_one_period_has_more_starts_than_the_rate_allows() {
    let case = async |limit: usize, concurrency: usize, work: Duration| {
        let (db, (starts, log)) = (Db::new().await, Log::pair());
        let handler = move |_| async move {
            log.push(Instant::now())?;
            sleep(work).await;
            Ok(())
        };
        let mut queues = Vec::new();
        for _ in 0..2 {
            let queue = db.queue().await;
            let limited = queue.subscribe(&JOBS).rate_limit(limit as u32, ms(500));
            limited.concurrency(concurrency).handle(handler.clone()).await.unwrap();
            queues.push(queue);
        }
        let (admin, by) = (queues[0].admin(), admin::By::new("a test", "a pause"));
        db.plant(limit as u64 * 6, "topic, payload", "'jobs', n").await;
        starts.reach(limit * 2).await;
        admin.pause("jobs", None, &by).await.unwrap();
        sleep(ms(600)).await;
        admin.resume("jobs", None, &by).await.unwrap();
        starts.reach(limit * 6).await;
        for span in starts.sorted().windows(limit + 1) {
            assert!(span[limit] - span[0] >= ms(500), "{limit}: {:?}", span[limit] - span[0]);
        }
    };
    tokio::join!(case(10, 20, ms(0)), case(30, 1, ms(5)), case(200, 4, ms(1)));
}
