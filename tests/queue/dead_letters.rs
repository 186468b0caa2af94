use crate::support::*;

async fn hopeless(_: Message<u64>) -> Result<(), Failure> {
    Err(Failure::permanent("hopeless"))
}

#[tokio::test]
async fn the_callback_gets_the_raw_payload_and_the_reason_once() {
    let db = Db::new().await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    record(
        queue.subscribe(&JOBS).max_retries(2).on_dead_letter(|dead| async move { log.push(dead) }),
    )
    .await;
    db.run(r#"INSERT INTO mq_message (topic, payload, headers) VALUES ('jobs', X'00ff', '{"a": "b"}')"#).await;

    let dead = seen.take(1).await.remove(0);
    assert_eq!((dead.id, dead.payload, dead.retry_count), (1, vec![0, 255], 2));
    assert_eq!((&*dead.topic, &*dead.group, &*dead.headers["a"]), ("jobs", "default", "b"));
    assert!(dead.reason.starts_with("the payload cannot be decoded"), "{}", dead.reason);
    db.wait_count("status = 3 AND callbacks_left = 0", 1).await;
    assert_eq!(seen.len(), 0);
}

#[tokio::test]
async fn a_failing_callback_is_tried_again_a_bounded_number_of_times() {
    let db = Db::new().await;
    let queue = db
        .queue_with(|config| {
            (config.callback_retry, config.callback_attempts) = (Fixed::new(ms(30)).into(), 4)
        })
        .await;
    let (seen, log) = Log::pair();
    let callback = |dead: DeadLetter| async move {
        log.push((dead.id, dead.reason))?;
        match (dead.id, log.all().iter().filter(|call| call.0 == dead.id).count()) {
            (1, 2) => Ok(()),
            (_, 1) => panic!("a faulty callback"),
            _ => Err("the pager is down".into()),
        }
    };
    queue.subscribe(&JOBS).on_dead_letter(callback).handle(hopeless).await.unwrap();
    send_range(&queue, 0..2).await;
    db.wait_count("status = 3 AND callbacks_left = 0", 2).await;
    assert_eq!(seen.sorted(), [1, 1, 2, 2, 2, 2].map(|id| (id, "hopeless".to_owned())));
}

#[tokio::test]
async fn a_hung_callback_holds_up_no_message_and_outlives_a_shutdown() {
    let db = Db::new().await;
    let (queue, (seen, log)) =
        (db.queue_with(|config| config.shutdown_grace = ms(50)).await, Log::pair());
    let first = log.clone();
    let hang = |dead: DeadLetter| async move {
        first.push(dead.id)?;
        std::future::pending().await
    };
    queue.subscribe(&JOBS).on_dead_letter(hang).handle(hopeless).await.unwrap();
    send_range(&queue, 0..3).await;
    db.wait_status(DEAD, 3).await;
    assert_eq!(seen.take(1).await, [1]);
    queue.shutdown().await;

    // An instance with no callback leaves the duty for one that has.
    let without = db.queue().await;
    record(without.subscribe(&JOBS)).await;
    db.round_trip(&without).await;
    record(
        db.queue().await.subscribe(&JOBS).on_dead_letter(|dead| async move { log.push(dead.id) }),
    )
    .await;
    db.wait_count("callbacks_left > 0", 0).await;
    assert_eq!(seen.sorted(), [1, 2, 3]);
}

#[tokio::test]
async fn a_callback_that_is_given_up_leaves_its_errors_and_is_reported() {
    let (db, lines) = (Db::new().await, logs::logged("\"paged\""));
    let queue = db
        .queue_with(|config| {
            (config.callback_retry, config.callback_attempts) = (Fixed::new(ms(1)).into(), 2)
        })
        .await;
    let paged = queue.subscribe(&Topic::new("paged"));
    paged.on_dead_letter(|_| async { Err("no pager".into()) }).handle(hopeless).await.unwrap();
    db.plant(1, "topic, payload", "'paged', n").await;
    db.wait_count("status = 3 AND callbacks_left = 0", 1).await;

    let failed = "its dead-letter callback failed: no pager";
    assert_eq!(db.failures(1).await, ["hopeless", failed, failed]);
    let given_up = |text: &String| text.contains("callback") && text.contains("given up");
    wait_for(true, async || queue.health().await.warnings.iter().any(given_up)).await;
    wait_for(true, async || lines().iter().any(|it| given_up(it) && it.contains("no pager"))).await;
}

#[tokio::test]
async fn no_callback_starts_while_its_group_is_paused() {
    let db = Db::new().await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    queue.declare(&JOBS, [DEFAULT_GROUP]).await.unwrap();
    let by = admin::By::new("a test", "a pause");
    queue.admin().pause("jobs", None, &by).await.unwrap();
    let columns = "topic, payload, status, group_id, callbacks_left";
    db.plant(3, columns, "'jobs', n, 3, 1, 10").await;
    record(queue.subscribe(&JOBS).on_dead_letter(|dead| async move { log.push(dead.id) })).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.len(), 0);
    queue.admin().resume("jobs", None, &by).await.unwrap();
    seen.reach(3).await;
}
