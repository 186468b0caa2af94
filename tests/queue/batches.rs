use crate::support::*;

async fn record_sizes(
    subscription: SubscribeBuilder<u64>,
    size: usize,
    wait: Duration,
) -> Log<usize> {
    let (sizes, log) = Log::pair();
    subscription
        .handle_batch(size, wait, |messages| async move { log.push(messages.len()) })
        .await
        .unwrap();
    sizes
}

#[tokio::test]
async fn full_batches_start_at_once_and_the_rest_returns_at_shutdown() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let sizes = record_sizes(queue.subscribe(&JOBS).concurrency(3), 1200, HOUR).await;
    send_range(&queue, 0..3700).await;
    db.wait_status(DONE, 3600).await;
    db.wait_status(RUNNING, 100).await;
    queue.shutdown().await;
    assert_eq!((sizes.all(), db.count("status = 0").await), (vec![1200; 3], 100));
}

#[tokio::test]
async fn a_batch_that_is_not_full_starts_after_the_longest_wait() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let sizes = record_sizes(queue.subscribe(&JOBS), 100, ms(700)).await;
    let began = Instant::now();
    send_range(&queue, 0..3).await;
    assert_eq!(sizes.take(1).await, [3]);
    assert!(began.elapsed() >= ms(700));
}

#[tokio::test]
async fn a_batch_is_cut_short_by_the_byte_budget() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.channel_bytes = 1 << 20).await;
    db.plant(40, "topic, payload", "'jobs', CONCAT(n, REPEAT(' ', 500000))").await;
    let sizes = record_sizes(queue.subscribe(&JOBS), 1000, HOUR).await;
    sizes.reach(3).await;
    assert!(sizes.all().iter().all(|size| *size <= 12), "{:?}", sizes.all());
}

#[tokio::test]
async fn one_outcome_holds_for_the_whole_batch() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let handler = |messages: Vec<Message<u64>>| async move {
        match messages[0].retry_count {
            0 => Err("all of them".into()),
            1 => panic!("all of them"),
            _ => Ok(()),
        }
    };
    queue.subscribe(&JOBS).handle_batch(10, HOUR, handler).await.unwrap();
    send_range(&queue, 0..10).await;
    db.wait_count("status = 2 AND retry_count = 2", 10).await;
}

#[tokio::test]
async fn each_message_can_have_its_own_outcome_and_an_unreadable_one_fails_alone() {
    let db = Db::new().await;
    db.plant(5, "topic, payload", "'jobs', IF(n = 1, 'junk', n)").await;
    let handler = |messages: Vec<Message<u64>>| async move {
        let mut outcomes = Vec::new();
        for message in messages {
            outcomes.push(match message.payload {
                2 => Err(Failure::permanent("two")),
                3 => Err(Failure::postpone(HOUR)),
                4 => message.begin().await.unwrap().commit().await.map_err(Failure::from),
                _ => Ok(()),
            });
        }
        outcomes
    };
    db.queue()
        .await
        .subscribe(&JOBS)
        .max_retries(0)
        .handle_batch_each(5, HOUR, handler)
        .await
        .unwrap();
    wait_for(vec![2, 3, 3, 0, 2], async || {
        db.numbers("SELECT status FROM mq_message ORDER BY id").await
    })
    .await;
    assert_eq!(db.failures(3).await, ["two"]);
}

#[tokio::test]
async fn too_few_outcomes_settle_nothing_as_done() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue
        .subscribe(&JOBS)
        .max_retries(0)
        .handle_batch_each(3, HOUR, |_| async { vec![Ok(())] })
        .await
        .unwrap();
    send_range(&queue, 0..3).await;
    db.wait_status(DEAD, 3).await;
    assert_eq!(db.failures(1).await, ["the handler gave 1 outcomes for 3 messages"]);
}
