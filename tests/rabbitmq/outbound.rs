//! Forwarding a topic to an exchange.

use crate::support::*;

#[tokio::test]
async fn another_client_reads_the_body_ids_and_headers() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let forwarder = rabbit.bridge(&queue).await.forward(&JOBS, rabbit.name("x")).await.unwrap();
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let keyed = Outgoing::new(&7).dedup_key("ключ:7").header("traceparent", trace);
    let id = send_all(&queue, [keyed.header("mq-origin", "forged")]).await[0].id;
    assert!(reach(&forwarder, id, JourneyStatus::Sent).await.confirmed_at.is_some());

    let got = rabbit.pika(json!({ "consume": rabbit.name("q") })).await;
    assert_eq!(
        [&got["body"], &got["key"], &got["content_type"]],
        ["7", "jobs", "application/json"]
    );
    assert_eq!([&got["message_id"], &got["correlation_id"]], ["ключ:7"; 2]);
    assert_eq!((&got["delivery_mode"], &got["headers"]["traceparent"]), (&json!(2), &json!(trace)));
    let origin = got["headers"]["mq-origin"].as_str().unwrap();
    assert!(origin.starts_with(&db.name) && origin.ends_with("/jobs"), "{origin}");

    let id = send_all(&queue, [Outgoing::new(&8).header("content-type", "text/plain")]).await[0].id;
    reach(&forwarder, id, JourneyStatus::Sent).await;
    assert!(matches!(forwarder.close(id, &by()).await, Err(Error::Refused(_))));
    forwarder.resend(id, &by()).await.unwrap();
    for delivery in rabbit.take("q", 2).await {
        assert_eq!(delivery.properties.message_id(), &Some(id.to_string().into()));
        assert_eq!(delivery.properties.content_type(), &Some("text/plain".into()));
    }
}

#[tokio::test]
async fn unroutable_messages_die_and_their_neighbours_arrive() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    // More than a batch of them stands ahead, and then they alternate with good ones.
    let routable = |job: &u64| *job >= 600 && job.is_multiple_of(3);
    let sent = send_range(&queue, 0..1200).await;
    let forward = rabbit.bridge(&queue).await.forward(&JOBS, rabbit.name("x")).retry([ms(10)]);
    let route = move |job: &u64, _: &_| if routable(job) { "jobs" } else { "nowhere" }.to_owned();
    forward.routing_key_with(route).await.unwrap();

    db.wait_count("status = 3 AND retry_count = 1", 1000).await;
    db.wait_count("status = 2 AND retry_count = 0", 200).await;
    let good: Vec<u64> = (0..1200).filter(routable).collect();
    let done = "SELECT CAST(payload AS UNSIGNED) FROM mq_message WHERE status = 2 ORDER BY id";
    assert_eq!(db.numbers(done).await, good);
    rabbit.wait_ready("q", 200).await;
    assert_eq!(sorted_jobs(&rabbit.take("q", 200).await), good);
    assert!(db.failures(sent[0].id).await[0].contains("312 NO_ROUTE"));
}

#[tokio::test]
async fn the_default_policy_waits_five_times_and_then_gives_up() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let forward = rabbit.bridge(&queue).await.forward(&JOBS, rabbit.name("x"));
    let forwarder = forward.routing_key("nowhere").await.unwrap();
    let id = send(&queue, 7).await;
    for (retry, minutes) in (1..).zip([1, 5, 10, 30, 60]) {
        db.wait_count(&format!("status = 0 AND retry_count = {retry}"), 1).await;
        let seconds =
            db.number("SELECT TIMESTAMPDIFF(SECOND, updated_at, execute_at) FROM mq_message").await;
        assert!((minutes * 40..=minutes * 60).contains(&seconds), "retry {retry}: {seconds}");
        db.run(format!("UPDATE mq_message SET {} WHERE status = 0", state::due("updated_at")))
            .await;
    }
    assert!(reach(&forwarder, id, JourneyStatus::Dead).await.reason.unwrap().contains("NO_ROUTE"));
}

#[tokio::test]
async fn what_cannot_go_on_the_wire_fails_alone() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let sent = send_all(
        &queue,
        [
            Outgoing::new(&0),
            Outgoing::new(&1).header("n".repeat(256), ""),
            Outgoing::new(&2).header("large", "v".repeat(20_000)),
            Outgoing::new(&3),
            Outgoing::new(&4),
            // The broker takes this header only as an array, and closes the channel.
            Outgoing::new(&5).header("CC", "text"),
            Outgoing::new(&7),
            Outgoing::new(&8).dedup_key("a\0b"),
            Outgoing::new(&6),
        ],
    )
    .await;
    let small_frames = format!("{}?frame_max=8192", rabbit.url);
    let bridge = Bridge::to(&queue, small_frames).topology(rabbit.topology()).await.unwrap();
    let route = |job: &u64, _: &_| match job {
        3 => "k".repeat(256),
        4 => panic!("no key"),
        7 => "a\0b".into(),
        _ => "jobs".into(),
    };
    bridge.forward(&JOBS, rabbit.name("x")).routing_key_with(route).retry([ms(1)]).await.unwrap();

    db.wait_status(DEAD, 7).await;
    db.wait_count("status = 2 AND retry_count = 0", 2).await;
    let reasons = [
        "name of a header",
        "frame of 8192",
        "routing key has 256",
        "no key",
        "PRECONDITION_FAILED",
        "routing key has a NUL",
        "deduplication key has a NUL",
    ];
    for (sent, reason) in sent[1..].iter().zip(reasons) {
        let failures = db.failures(sent.id).await;
        assert!(failures[0].contains(reason), "{failures:?}");
    }
    rabbit.take_until("q", |taken| [0, 6].iter().all(|job| sorted_jobs(taken).contains(job))).await;
}

#[tokio::test]
async fn each_key_reaches_the_broker_in_order() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let first_try =
        |job: &u64, message: &Message<Raw>| job.is_multiple_of(7) && message.retry_count == 0;
    let route = move |job: &u64, message: &_| {
        if first_try(job, message) { "nowhere" } else { "jobs" }.into()
    };
    let forward = rabbit.bridge(&queue).await.forward(&JOBS, rabbit.name("x"));
    forward.routing_key_with(route).retry([ms(20)]).await.unwrap();
    send_all(&queue, (0..60).map(|job| Outgoing::new(&job).ordering_key((job % 4).to_string())))
        .await;
    db.wait_status(DONE, 60).await;
    let jobs: Vec<u64> = rabbit.take("q", 60).await.iter().map(job).collect();
    for key in 0..4 {
        let of_key = |job: &u64| job % 4 == key;
        assert!(jobs.iter().copied().filter(of_key).eq((0..60).filter(of_key)), "{jobs:?}");
    }
}

#[tokio::test]
async fn bad_settings_are_refused_or_shown_without_the_password() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let error = Bridge::to(&queue, "amqp://user:hunter2@127.0.0.1:port").await.unwrap_err();
    assert!(!format!("{error:?}").contains("hunter2"));
    let long = "n".repeat(256);
    let topology = Topology::new().queue(BrokerQueue::classic("q").dead_letter("x", "d", &long));
    assert!(Bridge::to(&queue, &rabbit.url).topology(topology).await.is_err());

    let bridge = rabbit.bridge(&queue).await;
    assert!(bridge.forward(&JOBS, &long).await.is_err());
    assert!(bridge.forward(&JOBS, "x").routing_key(&long).await.is_err());
    assert!(bridge.forward(&JOBS, "x").receipts(Receipts::on("")).await.is_err());
    assert!(bridge.feed(&long, &JOBS).await.is_err());
    assert!(bridge.feed("q", &JOBS).prefetch(0).await.is_err());
    bridge.forward(&JOBS, rabbit.name("x")).await.unwrap();
    connected(&bridge).await;

    let clash = Topology::new().exchange(Exchange::fanout(rabbit.name("x")));
    let clash = Bridge::to(&queue, &rabbit.url).name("clash").topology(clash).await.unwrap();
    clash.forward(&OTHER, rabbit.name("x")).await.unwrap();
    wait_problem(&clash, "inequivalent arg 'type'").await;

    let mut url = url::Url::parse(&rabbit.url).unwrap();
    url.set_password(Some("hunter2")).unwrap();
    let refused = Bridge::to(&queue, url).name("refused").await.unwrap();
    refused.forward(&BYTES, "").await.unwrap();
    wait_problem(&refused, "ACCESS_REFUSED").await;
    assert!(!format!("{refused:?} {:?}", refused.health()).contains("hunter2"));

    in_time(bridge.shutdown()).await;
    assert!(!queue.unsubscribe(&JOBS, "rabbitmq").await);
    assert!(matches!(bridge.feed("q", &JOBS).await, Err(Error::ShutDown)));
}

#[tokio::test]
async fn a_setting_with_a_nul_is_refused_at_the_start() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let (queue, nul) = (db.queue().await, "a\0b");
    let bridge = Bridge::to(&queue, &rabbit.url).await.unwrap();
    let topology = Topology::new().queue(BrokerQueue::classic(nul));
    for error in [
        Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap_err(),
        bridge.forward(&JOBS, nul).await.unwrap_err(),
        bridge.forward(&JOBS, "x").routing_key(nul).await.unwrap_err(),
        bridge.forward(&JOBS, "x").content_type(nul).await.unwrap_err(),
        bridge.forward(&JOBS, "x").receipts(Receipts::on(nul)).await.unwrap_err(),
        bridge.feed(nul, &JOBS).receipts_from("points").await.unwrap_err(),
        bridge.collect_dead_letters(nul).await.unwrap_err(),
    ] {
        assert!(matches!(&error, Error::InvalidInput(text) if text.contains("NUL")), "{error}");
    }
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_group").await, 0);
}

#[tokio::test]
async fn a_payload_that_only_a_newer_forwarder_can_decode_reaches_it_with_no_retry_used() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let old = rabbit.bridge(&db.queue().await).await;
    let forward = old.forward(&JOBS, rabbit.name("x")).routing_key_with(|_, _| "jobs".into());
    forward.await.unwrap();
    connected(&old).await;
    // One batch at a time, so that it cannot take them all before the old one has tried.
    let new = rabbit.bridge(&db.queue().await).await;
    let forward = new.forward(&Topic::<String>::new("jobs"), rabbit.name("x"));
    let forward = forward.subscription(|options| options.concurrency(1));
    forward.routing_key_with(|_, _| "jobs".into()).await.unwrap();
    let running = "SELECT COUNT(*) FROM mq_instance WHERE group_ids <> '[]'";
    wait_for(2, async || db.number(running).await).await;

    db.plant(1500, "topic, payload", r#"'jobs', CONCAT('"', n, '"')"#).await;
    wait_for(true, async || {
        assert_eq!(db.count("retry_count > 0").await, 0);
        db.count("status <> 2").await == 0
    })
    .await;
}
