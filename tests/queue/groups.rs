use crate::support::proxy::Proxy;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn every_group_gets_every_message_under_its_sent_id() {
    let db = Db::new().await;
    let (seen, log) = Log::pair();
    for group in ["a", "a", "b", "A", "a "] {
        let log = log.clone();
        let handler = |message: Message<u64>| async move {
            log.push((
                message.group,
                message.id,
                message.payload,
                message.headers["n"].clone(),
                message.dedup_key,
            ))
        };
        db.queue()
            .await
            .subscribe(&JOBS)
            .group(group)
            .concurrency(4)
            .handle(handler)
            .await
            .unwrap();
    }
    let message = |n: u64| Outgoing::new(&n).header("n", n.to_string()).dedup_key(n.to_string());
    let sent = send_all(&db.queue().await, (0..1500).map(message)).await;

    db.wait_status(DONE, 6000).await;
    let of_group = |group: &'static str| {
        (0..).zip(&sent).map(move |(n, sent): (u64, _)| {
            (group.to_owned(), sent.id, n, n.to_string(), Some(n.to_string()))
        })
    };
    assert!(
        seen.sorted() == ["A", "a", "a ", "b"].into_iter().flat_map(of_group).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn a_stuck_failing_or_absent_group_delays_no_other() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["stuck", "failing", "absent", "healthy"]).await.unwrap();
    let (stuck, _) = record_and_hang(queue.subscribe(&JOBS).group("stuck")).await;
    queue
        .subscribe(&JOBS)
        .group("failing")
        .max_retries(1)
        .handle(|_| async { Err("no".into()) })
        .await
        .unwrap();
    let healthy = record(queue.subscribe(&JOBS).group("healthy")).await;
    send_range(&queue, 0..50).await;
    db.plant(50, "topic, payload", "'jobs', n + 50").await;

    db.wait_count("status = 2 AND retry_count = 0", 100).await;
    db.wait_count("status = 3 AND retry_count = 1", 100).await;
    assert_eq!((healthy.sorted(), stuck.len()), (range(100), 1));
    let absent = record(db.queue().await.subscribe(&JOBS).group("absent")).await;
    absent.reach(100).await;
    assert_eq!(absent.sorted(), range(100));
}

#[tokio::test]
async fn a_backlog_waits_for_the_first_group_or_for_all_that_are_declared_together() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_range(&queue, 0..20).await;
    queue.declare(&JOBS, ["a", "b", "a"]).await.unwrap();
    for group in ["a", "b"] {
        assert_eq!(record(queue.subscribe(&JOBS).group(group)).await.take(20).await.len(), 20);
    }
    let newcomer = record(queue.subscribe(&JOBS).group("c")).await;
    send(&queue, 20).await;
    db.wait_status(DONE, 43).await;
    assert_eq!(newcomer.all(), [20]);
}

#[tokio::test]
async fn an_instance_that_has_not_heard_of_a_new_group_does_not_keep_messages_from_it() {
    let db = Db::new().await;
    let (unaware, other) = (db.queue().await, db.queue().await);
    let first = record(unaware.subscribe(&JOBS)).await;
    send(&unaware, 0).await;
    db.wait_status(DONE, 1).await;

    // Sent before the group exists, but committed after.
    let mut open = unaware.begin().await.unwrap();
    unaware.send(&mut open, &JOBS, &1).await.unwrap();
    other.declare(&JOBS, ["late"]).await.unwrap();
    open.commit().await.unwrap();
    first.reach(2).await;
    assert_eq!(record(other.subscribe(&JOBS).group("late")).await.take(1).await, [1]);
}

#[tokio::test]
async fn a_delayed_message_reaches_a_group_added_while_it_waits() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let first = record(queue.subscribe(&JOBS)).await;
    send_all(&queue, [Outgoing::new(&1).delay(HOUR)]).await;
    db.round_trip(&queue).await;
    let second = record(queue.subscribe(&JOBS).group("second")).await;
    db.run(format!("UPDATE mq_message SET {} WHERE topic = 'jobs'", state::due("UTC_TIMESTAMP()")))
        .await;
    assert_eq!((first.take(1).await, second.take(1).await), (vec![1], vec![1]));
}

#[tokio::test]
async fn the_senders_transaction_is_the_same_for_any_number_of_groups() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let (sender, admin) = (db.queue_on(proxy.pool.clone(), |_| ()).await, db.queue().await);
    sender.shutdown().await;
    send(&sender, 0).await;
    let mut transactions = Vec::new();
    for groups in [1, 50] {
        admin.declare(&JOBS, (0..groups).map(|n| n.to_string())).await.unwrap();
        proxy.take_statements();
        send(&sender, 1).await;
        transactions.push(
            proxy
                .take_statements()
                .into_iter()
                .filter(|sql| !sql.starts_with("SET"))
                .collect::<Vec<_>>(),
        );
    }
    assert_eq!(transactions[0], transactions[1]);
    assert_eq!((transactions[0].len(), db.count("TRUE").await), (3, 3));
}

#[tokio::test]
async fn large_payloads_are_copied_whole() {
    let db = Db::new().await;
    let (queue, topic) = (db.queue().await, Topic::<Raw>::new("blobs"));
    queue.declare(&topic, ["a", "b"]).await.unwrap();
    let payloads = [4 << 20, 10, 3 << 20, 0, 2 << 20].map(|size| Raw(vec![size as u8 | 1; size]));
    let mut tx = queue.begin().await.unwrap();
    queue.send_batch(&mut tx, &topic, &payloads).await.unwrap();
    queue
        .send_all(&mut tx, &topic, payloads.iter().map(|raw| Outgoing::new(raw).ordering_key("k")))
        .await
        .unwrap();
    tx.commit().await.unwrap();

    let (seen, log) = Log::pair();
    queue
        .subscribe(&topic)
        .group("b")
        .handle(|message| async move { log.push((message.id, message.payload)) })
        .await
        .unwrap();
    let mut seen = seen.take(10).await;
    seen.sort_by_key(|(id, _)| *id);
    assert!(seen.iter().map(|(_, raw)| raw).eq(payloads.iter().chain(&payloads)));
}

#[tokio::test]
async fn a_row_that_is_inserted_with_a_group_goes_to_that_group_alone() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    let seen = record(queue.subscribe(&JOBS).group("b")).await;
    db.run(
        "INSERT INTO mq_message (topic, payload, group_id) SELECT 'jobs', '7', id FROM mq_group WHERE name = 'b'",
    )
    .await;
    assert_eq!((seen.take(1).await, db.count("TRUE").await), (vec![7], 1));
}
