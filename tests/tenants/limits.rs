use crate::support::proxy::Proxy;
use crate::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_concurrency_is_reached_and_never_passed_over_all_instances() {
    let db = Db::new().await;
    let running = std::sync::Arc::new(parking_lot::Mutex::new([(0, 0); 4]));
    for _ in 0..3 {
        let running = running.clone();
        let handler = move |message: Message<u64>| async move {
            let change = |by: i32| {
                let (now, most) = &mut running.lock()[message.payload as usize % 4];
                *now += by;
                *most = (*most).max(*now);
            };
            change(1);
            sleep(ms(message.payload % 15)).await;
            change(-1);
            Ok(())
        };
        let subscription = db.queue().await.subscribe(&JOBS).concurrency(20).tenant_concurrency(2);
        subscription.handle(handler).await.unwrap();
    }
    db.plant(240, "topic, payload, tenant", "'jobs', n, NULLIF(n % 4, 3)").await;
    db.wait_status(DONE, 240).await;
    assert_eq!(*running.lock(), [(0, 2); 4]);
    assert_eq!(db.count("retry_count > 0 OR failures IS NOT NULL").await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_period_has_more_starts_of_a_tenant_than_its_rate() {
    let db = Db::new().await;
    let (seen, log) = Log::pair();
    for _ in 0..2 {
        let log = log.clone();
        let subscription =
            db.queue().await.subscribe(&JOBS).concurrency(8).tenant_rate_limit(5, ms(400));
        let handler = move |message: Message<u64>| {
            let logged = log.push((message.payload % 3, Instant::now()));
            async move { logged }
        };
        subscription.handle(handler).await.unwrap();
    }
    db.plant(60, "topic, payload, tenant", "'jobs', n, n % 3").await;
    let mut all = seen.take(60).await;
    all.sort_unstable();
    for span in all.windows(6).filter(|span| span[0].0 == span[5].0) {
        assert!(span[5].1 - span[0].1 >= ms(400), "{span:?}");
    }
}

#[tokio::test]
async fn tenants_that_wait_are_not_polled_for_and_hold_up_no_other() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let seen = record(queue.subscribe(&JOBS).tenant_rate_limit(1, HOUR)).await;
    db.plant(3000, "topic, payload, tenant", "'jobs', n, n DIV 3").await;
    let later = "'jobs', n, CONCAT('later', n), UTC_TIMESTAMP(6) + INTERVAL 1 HOUR";
    db.plant(1000, "topic, payload, tenant, execute_at", later).await;
    let waiting = "SELECT COUNT(*) FROM mq_tenant WHERE state > 0 AND next_at > (UNIX_TIMESTAMP() + 60) * 1e6";
    wait_for(1000, async || db.number(waiting).await).await;
    db.wait_count("state = 19", 0).await;

    send_for(&queue, "new", 7000..7001).await;
    wait_for(true, async || seen.all().contains(&7000)).await;
    db.wait_status(RUNNING, 0).await;
    proxy.take_statements();
    sleep(ms(500)).await;
    let turns = proxy.take_statements().iter().filter(|sql| sql.contains("INTO mq_tenant")).count();
    assert!(turns == 0 && seen.len() <= 1001, "{turns} turns, {} starts", seen.len());

    // Lifting the limit reaches the tenants that were told to wait an hour.
    record(queue.subscribe(&JOBS).replace()).await;
    db.wait_count("topic = 'jobs' AND status = 2", 3001).await;
}

#[tokio::test]
async fn the_groups_limits_hold_beside_those_of_its_tenants() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let subscription = queue.subscribe(&JOBS).concurrency(50).global_concurrency(7);
    let (started, gate) = record_and_wait(subscription.tenant_concurrency(2)).await;
    db.plant(50, "topic, payload, tenant", "'jobs', n, n % 5").await;
    started.reach(7).await;
    db.round_trip(&queue).await;
    let most = "SELECT COUNT(*) FROM mq_message WHERE status = 1 GROUP BY tenant ORDER BY 1 DESC";
    assert_eq!((started.len(), db.number(most).await), (7, 2));
    gate.cancel();
    started.reach(50).await;
}

#[tokio::test]
async fn instances_that_disagree_obey_the_limits_of_the_latest() {
    let db = Db::new().await;
    let (old, new) = (db.queue().await, db.queue().await);
    let (by_old, _gate) = record_and_wait(old.subscribe(&JOBS).concurrency(20)).await;
    let limited = new.subscribe(&JOBS).global_concurrency(5).tenant_concurrency(3);
    record_and_wait(limited).await;
    new.shutdown().await;

    send_range(&old, 0..10).await;
    by_old.reach(3).await;
    send_for(&old, "acme", 10..20).await;
    by_old.reach(5).await;
    db.round_trip(&old).await;
    assert_eq!(by_old.sorted(), [0, 1, 2, 10, 11]);
}

#[tokio::test]
async fn postponing_a_whole_tenant_holds_it_on_every_instance_and_uses_no_retry() {
    for held in [Some("busy"), None] {
        let db = Db::new().await;
        let (seen, log) = Log::pair();
        let handler = move |message: Message<u64>| async move {
            log.push(message.payload)?;
            if message.payload == 0 { Err(Failure::postpone(HOUR).whole_tenant()) } else { Ok(()) }
        };
        let (first, second) = (db.queue().await, db.queue().await);
        first.subscribe(&JOBS).handle(handler.clone()).await.unwrap();
        second.subscribe(&JOBS).handle(handler).await.unwrap();
        let of_held = |n| held.into_iter().fold(Outgoing::new(&n), Outgoing::tenant);
        send_all(&first, [of_held(0)]).await;
        wait_for(1, async || {
            db.number("SELECT COUNT(*) FROM mq_tenant WHERE held_until > 0").await
        })
        .await;

        send_all(&first, (1..10).map(of_held)).await;
        send_all(&second, (10..20).map(of_held)).await;
        send_for(&second, "other", 100..101).await;
        db.wait_count("state = 17", 19).await;
        db.wait_status(DONE, 1).await;
        db.round_trip(&first).await;
        assert_eq!((seen.all(), db.count("retry_count > 0").await), (vec![0, 100], 0));

        db.run("UPDATE mq_tenant SET held_until = 0, next_at = 0").await;
        seen.reach(21).await;
    }
}

#[tokio::test]
async fn a_short_hold_ends_by_itself_and_stops_what_was_claimed_with_it() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (seen, log) = Log::pair();
    let handler = move |message: Message<u64>| async move {
        log.push(Instant::now())?;
        let refused = message.payload == 300 && message.execute_at == message.created_at;
        if refused { Err(Failure::postpone(ms(700)).whole_tenant()) } else { Ok(()) }
    };
    send_for(&queue, "acme", 0..400).await;
    queue.subscribe(&JOBS).concurrency(1).handle(handler).await.unwrap();
    let all = seen.take(401).await;
    assert!(all[301] - all[300] >= ms(700));
}

#[tokio::test]
async fn a_message_that_was_in_crashes_obeys_its_tenants_limit_and_is_not_starved() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (started, gate) =
        record_and_wait(queue.subscribe(&JOBS).concurrency(5).tenant_concurrency(1)).await;
    send_for(&queue, "acme", 0..1).await;
    started.reach(1).await;
    let suspect = "'jobs', 1000, 'acme', 0, 9, 1, 2";
    db.plant(1, "topic, payload, tenant, status, state, group_id, crash_count", suspect).await;
    db.wait_count("state = 9 AND execute_at > created_at", 1).await;
    send_for(&queue, "acme", 1..200).await;
    assert_eq!(started.all(), [0]);
    gate.cancel();
    wait_for(true, async || started.all().contains(&1000)).await;
    assert!(started.all().iter().position(|n| *n == 1000) < Some(190));
}

#[tokio::test]
async fn bad_tenants_and_limits_are_refused() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let mut tx = queue.begin().await.unwrap();
    for tenant in [String::new(), "é".repeat(128)] {
        let sent = queue.send(&mut tx, &JOBS, &1).tenant(&tenant).await;
        assert!(matches!(sent, Err(Error::InvalidInput(_))), "{sent:?}");
        let sql = "INSERT INTO mq_message (topic, payload, tenant) VALUES ('jobs', '1', ?)";
        let lax = db.pool_after("SET sql_mode = ''");
        let error = sqlx::query(sql).bind(tenant).execute(&lax).await.unwrap_err();
        assert!(error.to_string().contains("mq_tenant_has_1_to_255_bytes"), "{error}");
    }
    let subscribe = || queue.subscribe(&JOBS);
    for bad in [
        subscribe().tenant_concurrency(0),
        subscribe().tenant_rate_limit(0, HOUR),
        subscribe().tenant_rate_limit(1, Duration::ZERO),
    ] {
        let error = bad.handle(|_| async { Ok(()) }).await.unwrap_err();
        assert!(error.to_string().contains("tenant"), "{error}");
    }
}

#[tokio::test]
async fn nothing_more_of_a_tenant_starts_on_the_instance_that_postponed_it() {
    let db = Db::new().await;
    let queue = db.queue().await;
    db.plant(200, "topic, payload, tenant", "'jobs', n, n % 20").await;
    let (seen, log) = Log::pair();
    let handler = move |message: Message<u64>| async move {
        log.push(start_of(&message).0)?;
        Err(Failure::postpone(HOUR).whole_tenant())
    };
    queue.subscribe(&JOBS).concurrency(1).handle(handler).await.unwrap();
    let held = "SELECT COUNT(*) FROM mq_tenant WHERE next_at > (UNIX_TIMESTAMP() + 60) * 1e6";
    wait_for(20, async || db.number(held).await).await;
    assert_eq!(seen.len(), 20, "{:?}", seen.all());
}

#[tokio::test]
async fn a_short_period_is_served_when_commits_are_slower_than_empty_claims() {
    let db = Db::new().await;
    db.run("CREATE TRIGGER slow BEFORE UPDATE ON mq_tenant FOR EACH ROW SET @slept = SLEEP(0.06)")
        .await;
    let queue = db.queue().await;
    send_for(&queue, "acme", 0..10).await;
    let subscription = queue.subscribe(&JOBS).concurrency(5).tenant_rate_limit(5, ms(100));
    record(subscription).await.reach(10).await;
}

#[tokio::test]
async fn an_expired_backlog_is_closed_in_batches_whatever_the_tenants_limit() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    db.run("INSERT INTO mq_paused_topic VALUES ('jobs')").await;
    let seen = record(queue.subscribe(&JOBS).tenant_concurrency(1)).await;
    send_for(&queue, "acme", 0..3001).await;
    db.wait_count("state = 17", 3001).await;
    db.run("UPDATE mq_message SET expires_at = '2020-01-01' WHERE payload <> '3000'").await;
    proxy.take_statements();
    db.run("DELETE FROM mq_paused_topic").await;
    assert_eq!(seen.take(1).await, [3000]);
    let turns = proxy.take_statements().iter().filter(|sql| sql.contains("INTO mq_tenant")).count();
    assert!((1..10).contains(&turns), "{turns}");
}

#[tokio::test]
async fn with_no_concurrency_set_a_tenant_reaches_its_limit_and_leaves_room_for_another() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = starts(queue.subscribe(&JOBS).tenant_concurrency(3), HOUR).await;
    send_for(&queue, "hangs", 0..10).await;
    seen.reach(3).await;
    send_for(&queue, "other", 0..10).await;
    let all = seen.take(6).await;
    assert_eq!((count_of(&all, "hangs"), count_of(&all, "other")), (3, 3));
}
