use crate::*;

#[tokio::test]
async fn every_group_gets_each_message_with_its_tenant_and_has_its_own_limits() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["free", "limited", "late"]).await.unwrap();
    let free = starts(queue.subscribe(&JOBS).group("free"), Duration::ZERO).await;
    let limited = queue.subscribe(&JOBS).group("limited").tenant_rate_limit(1, HOUR);
    let limited = starts(limited, Duration::ZERO).await;
    let name = |n: u64| ["a'\\🦀", "b"][n as usize % 2].to_owned();
    send_all(&queue, (0..40).map(|n| Outgoing::new(&n).tenant(name(n)))).await;
    let mut expected: Vec<_> = (0..40).map(|n| (name(n), n)).collect();
    expected.sort();

    let late = starts(queue.subscribe(&JOBS).group("late"), Duration::ZERO).await;
    tokio::join!(free.reach(40), late.reach(40), limited.reach(2));
    assert_eq!((free.sorted(), late.sorted()), (expected.clone(), expected));
    assert_eq!(limited.sorted(), [(name(0), 0), (name(1), 1)]);
}

#[tokio::test]
async fn ordering_keys_keep_their_order_through_retries_and_limits() {
    let db = Db::new().await;
    let (seen, log) = Log::pair();
    let handler = move |message: Message<u64>| async move {
        if message.payload.is_multiple_of(7) && message.retry_count == 0 {
            return Err("once".into());
        }
        log.push(message.payload)
    };
    let queue = db.queue().await;
    for queue in [&queue, &db.queue().await] {
        queue
            .subscribe(&JOBS)
            .concurrency(8)
            .tenant_concurrency(2)
            .handle(handler.clone())
            .await
            .unwrap();
    }
    // A key can span tenants.
    let message =
        |n: u64| Outgoing::new(&n).ordering_key((n % 6).to_string()).tenant((n % 4).to_string());
    send_all(&queue, (0..90).map(message)).await;
    let all = seen.take(90).await;
    for key in 0..6 {
        let of_key: Vec<u64> = all.iter().copied().filter(|n| n % 6 == key).collect();
        assert_eq!(of_key, Vec::from_iter((key..90).step_by(6)));
    }
}

#[tokio::test]
async fn delays_expiry_and_cancels_work_and_use_up_no_limit() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let message = |n: u64| Outgoing::new(&n).tenant("acme");
    db.run("INSERT INTO mq_paused_topic VALUES ('jobs')").await;
    let (seen, log) = Log::pair();
    let handler = move |it: Message<u64>| async move {
        log.push((it.payload, SystemTime::now() >= it.execute_at))
    };
    queue.subscribe(&JOBS).tenant_rate_limit(2, HOUR).handle(handler).await.unwrap();
    send_all(&queue, (10..20).map(|n| message(n).expires_in(ms(300)))).await;
    let sent =
        send_all(&queue, [message(1).delay(ms(1200)), message(2).delay(HOUR), message(3)]).await;
    let mut tx = queue.begin().await.unwrap();
    assert_eq!(queue.cancel(&mut tx, &JOBS, Which::Id(sent[1].id)).await.unwrap(), Amended::InTime);
    tx.commit().await.unwrap();
    db.wait_count("expires_at < UTC_TIMESTAMP(6)", 10).await;
    db.run("DELETE FROM mq_paused_topic").await;

    seen.reach(2).await;
    assert_eq!((seen.sorted(), db.count("status = 4").await), (vec![(1, true), (3, true)], 11));
}

#[tokio::test]
async fn a_batch_mixes_tenants_within_their_limits() {
    let db = Db::new().await;
    let queue = db.queue().await;
    db.plant(60, "topic, payload, tenant", "'jobs', n, n DIV 20").await;
    let (seen, log) = Log::pair();
    let handler = move |batch: Vec<Message<u64>>| async move {
        log.push(Vec::from_iter(batch.iter().map(start_of)))
    };
    let subscription = queue.subscribe(&JOBS).concurrency(1).tenant_concurrency(4);
    subscription.handle_batch(50, ms(20), handler).await.unwrap();
    db.wait_status(DONE, 60).await;
    let batches = seen.all();
    assert!(batches.iter().all(|batch| ["0", "1", "2"].iter().all(|it| count_of(batch, it) <= 4)));
    assert!(batches.iter().any(|batch| batch.len() > 4));
}

#[tokio::test]
async fn what_a_handler_sends_inherits_its_tenant_and_its_commit_frees_its_slot() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let sender = queue.clone();
    let handler = move |message: Message<u64>| async move {
        let mut tx = message.begin().await?;
        sender.send(&mut tx, &OTHER, &message.payload).await?;
        sender.send(&mut tx, &OTHER, &message.payload).tenant("named").await?;
        let mut moved = Box::new(tx);
        sender.send(&mut **moved, &OTHER, &message.payload).await?;
        sender.send_batch(moved.as_sqlx(), &OTHER, &[message.payload]).await?;
        // Neither a transaction beside the handler's nor one after it has the tenant.
        let mut beside = sender.begin().await?;
        sender.send(&mut *beside, &OTHER, &0).await?;
        beside.commit().await?;
        moved.commit().await?;
        let mut after = sender.begin().await?;
        sender.send(&mut *after, &OTHER, &0).await?;
        Ok(after.commit().await?)
    };
    queue.subscribe(&JOBS).concurrency(8).tenant_concurrency(1).handle(handler).await.unwrap();
    send_for(&queue, "acme", 0..70).await;
    send_range(&queue, 70..71).await;
    db.wait_count("topic = 'other'", 6 * 71).await;
    let sql = "SELECT CONCAT_WS(' ', CAST(tenant AS CHAR), COUNT(*)) FROM mq_message WHERE topic = 'other' GROUP BY tenant ORDER BY tenant";
    assert_eq!(db.texts(sql, 0).await, ["145", "acme 210", "named 71"]);
}

#[tokio::test]
async fn a_dead_letter_has_its_tenant_and_can_be_resent() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let ((dead, log), (seen, calls)) = (Log::pair(), Log::pair());
    let handler = move |message: Message<u64>| async move {
        calls.push(message.tenant)?;
        Err(Failure::permanent("no"))
    };
    let subscription = queue.subscribe(&JOBS).tenant_concurrency(1);
    let subscription = subscription.on_dead_letter(move |it| async move { log.push(it.tenant) });
    subscription.handle(handler).await.unwrap();
    send_for(&queue, "acme", 0..1).await;
    assert_eq!(dead.take(1).await, [Some("acme".to_owned())]);
    db.wait_count("state = 21", 1).await;
    queue
        .admin()
        .resend(admin::Filter::new().topic("jobs"), &admin::By::new("test", "again"))
        .await
        .unwrap();
    assert_eq!(seen.take(2).await[1].as_deref(), Some("acme"));
}
