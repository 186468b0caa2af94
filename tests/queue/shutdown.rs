use crate::support::proxy::Proxy;
use crate::support::*;

#[tokio::test]
async fn short_handlers_finish_hung_ones_are_cancelled_and_the_rest_return_at_once() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.shutdown_grace = ms(3000)).await;
    send_range(&queue, 0..1000).await;
    let ((started, log), finish) = (Log::pair(), Gate::new());
    let finished = finish.clone();
    // The quick ones first, so that many are claimed ahead.
    let handler = |message: Message<u64>| async move {
        match message.payload {
            500 => {
                log.push(500)?;
                finished.cancelled().await;
                Ok(())
            }
            501 => {
                log.push(501)?;
                std::future::pending().await
            }
            _ => Ok(()),
        }
    };
    queue.subscribe(&JOBS).concurrency(2).handle(handler).await.unwrap();
    started.reach(2).await;

    let during = async {
        db.wait_status(RUNNING, 2).await;
        send(&queue, 1000).await;
        finish.cancel();
    };
    tokio::join!(queue.shutdown(), during);

    assert_eq!(db.count("status = 2 AND payload = '500'").await, 1);
    assert_eq!(db.count("status = 0 AND payload IN ('501', '1000')").await, 2);
    assert_eq!(db.count("status = 1 OR retry_count > 0 OR crash_count > 0").await, 0);
    assert_eq!(
        db.texts("SELECT payload FROM mq_message WHERE failures IS NOT NULL", 0).await,
        ["501"]
    );
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_instance").await, 0);
}

#[tokio::test]
async fn after_shutdown_a_queue_sends_but_takes_no_subscription() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;
    let clone = queue.clone();
    in_time(async { tokio::join!(queue.shutdown(), clone.shutdown()) }).await;
    in_time(queue.shutdown()).await;

    send(&queue, 1).await;
    assert!(matches!(
        queue.subscribe(&OTHER).handle(|_| async { Ok(()) }).await,
        Err(Error::ShutDown)
    ));
    assert_eq!(record(db.queue().await.subscribe(&JOBS)).await.take(1).await, [1]);
    assert_eq!(seen.len(), 0);
}

#[tokio::test]
async fn a_handler_may_shut_its_own_queue_down() {
    let db = Db::new().await;
    let (queue, (seen, log)) =
        (db.queue_with(|config| config.shutdown_grace = ms(50)).await, Log::pair());
    let inner = queue.clone();
    queue
        .subscribe(&JOBS)
        .handle(|_| async move {
            log.push(1)?;
            inner.shutdown().await;
            Ok(())
        })
        .await
        .unwrap();
    send(&queue, 1).await;
    seen.reach(1).await;
    in_time(queue.shutdown()).await;
    assert_eq!(db.count("status = 0 AND retry_count = 0").await, 1);
}

#[tokio::test]
async fn shutdown_returns_though_the_database_is_gone() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let quick =
        |config: &mut Config| (config.shutdown_grace, config.stuck_timeout) = (ms(50), ms(1500));
    let queue = db.queue_on(proxy.pool.clone(), quick).await;
    let (started, _) = record_and_hang(queue.subscribe(&JOBS)).await;
    send(&queue, 1).await;
    started.reach(1).await;
    proxy.down();
    in_time(queue.shutdown()).await;
    assert_eq!(record(db.queue_with(quick).await.subscribe(&JOBS)).await.take(1).await, [1]);
}

#[tokio::test]
async fn a_queue_that_is_shut_down_or_never_consumed_frees_everything() {
    let db = Db::new().await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let short = || config(|config| config.stuck_timeout = ms(1500));
    db.pool.close().await;
    let pool = db.pool_of(1).await;
    sleep(ms(50)).await;
    let before = tasks();

    let (token, queue) =
        (std::sync::Arc::new(()), Queue::with_config(pool.clone(), short()).await.unwrap());
    let (held, clone, (seen, log)) = (token.clone(), queue.clone(), Log::pair());
    queue
        .subscribe(&JOBS)
        .handle(|_| async move {
            drop((held, clone));
            log.push(1)
        })
        .await
        .unwrap();
    send(&queue, 1).await;
    seen.reach(1).await;
    queue.shutdown().await;
    drop((queue, Queue::with_config(pool.clone(), short()).await.unwrap()));

    wait_for((1, true), async || (std::sync::Arc::strong_count(&token), tasks() <= before)).await;
}

#[tokio::test]
async fn no_handler_starts_after_the_signal_though_the_program_goes_on() {
    let db = Db::new().await;
    let (queue, signal) = (db.queue().await, Gate::new());
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS)).await;
    let shutting_down = queue.shutdown_on(signal.clone().cancelled_owned());
    send_range(&queue, 0..30).await;
    seen.reach(1).await;
    signal.cancel();
    in_time(shutting_down).await;
    gate.cancel();
    wait_for(0, async || db.number("SELECT COUNT(*) FROM mq_instance").await).await;
    assert_eq!((seen.len(), db.count("status = 0").await), (1, 29));
}
