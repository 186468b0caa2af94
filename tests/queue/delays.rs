use crate::support::proxy::Proxy;
use crate::support::*;

/// Logs, for each message, whether the database's clock had reached its due time.
async fn record_punctuality(db: &Db, queue: &Queue) -> Log<(u64, bool)> {
    let ((seen, log), pool) = (Log::pair(), db.pool.clone());
    let handler = |message: Message<u64>| async move {
        let sql = "SELECT COUNT(*) FROM mq_message WHERE id = ? AND execute_at <= UTC_TIMESTAMP(6)";
        let due: i64 = sqlx::query_scalar(sql).bind(message.id).fetch_one(&pool).await?;
        log.push((message.payload, due == 1))
    };
    queue.subscribe(&JOBS).concurrency(4).handle(handler).await.unwrap();
    seen
}

#[tokio::test]
async fn nothing_is_handled_before_it_is_due() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record_punctuality(&db, &queue).await;
    let by_delay = (0..30).map(|n| Outgoing::new(&n).delay(ms(n * 17)));
    let by_instant = (30..60).map(|n| Outgoing::new(&n).at(SystemTime::now() + ms(n * 7)));
    send_all(&queue, by_delay.chain(by_instant).chain([Outgoing::new(&99).delay(HOUR)])).await;

    db.wait_status(DONE, 60).await;
    assert_eq!(seen.sorted(), (0..60).map(|n| (n, true)).collect::<Vec<_>>());
    let delay = "SELECT TIMESTAMPDIFF(MICROSECOND, created_at, execute_at) FROM mq_message WHERE status = 0";
    assert_eq!(db.numbers(delay).await, [3_600_000_000]);
}

#[tokio::test]
async fn a_timer_delivers_without_the_scan() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    send_all(&db.queue().await, [Outgoing::new(&1).delay(ms(1500))]).await;
    // An instance that starts later scans once, and then not for an hour.
    let queue = db.queue_on(proxy.pool.clone(), |config| config.scan_interval = HOUR).await;
    assert_eq!(record_punctuality(&db, &queue).await.take(1).await, [(1, true)]);
}

#[tokio::test]
async fn due_times_come_back_as_the_same_instants() {
    let db = Db::new().await;
    let queue = db.queue_on(db.pool_after("SET time_zone = '-11:00'"), |_| ()).await;
    let at = |seconds, nanos| SystemTime::UNIX_EPOCH + Duration::new(seconds, nanos);
    // 2024-03-31 02:30 UTC is an hour that Berlin's clocks skipped.
    let past = [
        at(0, 0),
        at(1_711_852_200, 499_000_000),
        at(1_711_852_200, 500_000_000),
        at(1_711_852_200, 999_999_000),
    ];
    let future = [at(2_208_988_800, 1), at(253_402_300_799, 999_999_000)];
    send_all(&queue, past.iter().chain(&future).map(|time| Outgoing::new(&0).at(*time))).await;

    let (seen, log) = Log::pair();
    queue
        .subscribe(&JOBS)
        .handle(|message| async move { log.push(message.execute_at) })
        .await
        .unwrap();
    db.wait_status(DONE, 4).await;
    assert_eq!(seen.sorted(), past);
    let waiting = "execute_at IN ('2040-01-01 00:00:00.000001', '9999-12-31 23:59:59.999999')";
    assert_eq!(db.count(&format!("status = 0 AND {waiting}")).await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_due_together_are_each_handled_once_by_three_instances_beside_the_purge() {
    let db = Db::new().await;
    let (seen, log) = Log::pair();
    for _ in 0..3 {
        let (queue, log) =
            (db.queue_with(|config| config.purge_interval = ms(5)).await, log.clone());
        let subscription = queue.subscribe(&JOBS).concurrency(8).retention(Duration::ZERO);
        subscription.handle(|message| async move { log.push(message.payload) }).await.unwrap();
    }
    let due = SystemTime::now() + ms(700);
    send_all(&db.queue().await, (0..1000).map(|n| Outgoing::new(&n).at(due))).await;
    db.wait_count("TRUE", 0).await;
    assert_eq!(seen.sorted(), range(1000));
}
