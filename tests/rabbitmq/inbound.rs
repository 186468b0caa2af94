//! Feeding a broker queue into a topic.

use crate::support::*;

async fn fed(rabbit: &Rabbit, queue: &Queue) -> Bridge {
    let bridge = rabbit.bridge(queue).await;
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    connected(&bridge).await;
    bridge
}

#[tokio::test]
async fn another_clients_message_arrives_with_its_headers() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let (seen, log) = Log::pair();
    let handler = |message: Message<u64>| async move {
        log.push((message.payload, message.dedup_key, message.headers))
    };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();
    fed(&rabbit, &queue).await;
    let headers =
        json!({ "traceparent": "t", "count": 3, "nested": { "list": [true, "é", null] } });
    let properties = json!({ "message_id": "42", "app_id": "shop", "content_type": "text/json", "headers": headers });
    let message = json!({ "key": "jobs", "body": "7", "properties": properties });
    rabbit.pika(json!({ "publish": rabbit.name("x"), "messages": [message] })).await;

    let (payload, key, headers) = seen.take(1).await.remove(0);
    assert_eq!((payload, key.as_deref()), (7, Some("shop|42")));
    let names =
        ["traceparent", "count", "nested", "content-type", "amqp-message-id", "amqp-routing-key"];
    assert_eq!(
        names.map(|name| &headers[name]),
        ["t", "3", r#"{"list":[true,"é",null]}"#, "text/json", "42", "jobs"]
    );
}

#[tokio::test]
async fn duplicates_collapse_for_each_sender_and_group() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    for group in ["a", "b"] {
        queue.subscribe(&JOBS).group(group).handle(apply).await.unwrap();
    }
    fed(&rabbit, &queue).await;
    let from = |origin, id| with_id(id).with_headers(table([("mq-origin", origin)]));
    let long = "i".repeat(255);
    let all = [
        (1, from("shop", "42")),
        (2, from("bank", "42")),
        (3, from("shop", &long)),
        (4, with_id("42")),
    ];
    rabbit.publish_jobs(all.clone().into_iter().chain(all.clone())).await;
    rabbit.publish_jobs(all).await;
    rabbit
        .publish_jobs([(5, BasicProperties::default()), (5, with_id("")), (5, with_id(""))])
        .await;
    db.wait_count("payload = '5' AND status = 2", 6).await;
    db.wait_count("status <> 2", 0).await;
    assert_eq!(db.effects().await, [1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 5, 5, 5, 5]);
}

#[tokio::test]
async fn equal_keys_and_ids_of_two_databases_stay_apart() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    queue.subscribe(&JOBS).handle(apply).await.unwrap();
    fed(&rabbit, &queue).await;
    for first in [0, 2] {
        let sender = Db::new().await;
        let queue = sender.queue().await;
        rabbit.bridge(&queue).await.forward(&JOBS, rabbit.name("x")).await.unwrap();
        let id = send(&queue, first).await;
        send_all(&queue, [Outgoing::new(&(first + 1)).dedup_key(id.to_string())]).await;
        sender.wait_status(DONE, 2).await;
        queue.shutdown().await;
    }
    wait_for(range(4), async || db.effects().await).await;
}

#[tokio::test]
async fn what_cannot_be_stored_is_kept_and_on_request_rejected_once() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue_with(|config| config.max_payload_bytes = 5).await;
    let bridge = rabbit.bridge(&queue).await;
    bridge.feed(rabbit.name("q"), &JOBS).assume_dead_letter_exchange().await.unwrap();
    connected(&bridge).await;
    let large = BasicProperties::default().with_headers(table([("large", &"v".repeat(40_000))]));
    let plain = BasicProperties::default;
    rabbit.publish_jobs([(1, plain()), (1_000_000, plain()), (2, plain()), (3, large)]).await;
    assert_eq!(sorted_jobs(&rabbit.take("dlq", 2).await), [3, 1_000_000]);
    assert_eq!(db.count("payload IN ('1', '2')").await, 2);

    // Anything left unacknowledged would come back ahead of this one.
    bridge.shutdown().await;
    rabbit.publish_jobs([(4, plain())]).await;
    assert_eq!(sorted_jobs(&rabbit.take("q", 1).await), [4]);
    assert_eq!((db.count("topic = 'jobs'").await, db.count("status = 3").await), (2, 2));
}

#[tokio::test]
async fn deliveries_are_held_while_the_database_is_down() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let proxy = Proxy::to(&db).await;
    // This queue drops what is requeued twice.
    let mut arguments = table([("x-queue-type", "quorum")]);
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(1));
    rabbit.declare("q", arguments).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let bridge = Bridge::to(&queue, &rabbit.url).await.unwrap();
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    connected(&bridge).await;
    let publish = async |job: u64| {
        let text = job.to_string();
        rabbit.publish("", &rabbit.name("q"), vec![(text.clone().into(), with_id(&text))]).await;
    };
    let (failures, log) = Log::pair();
    proxy.rule(move |sql| {
        sql.contains("INSERT INTO mq_message").then(|| (log.push(0), Fault::Drop).1)
    });
    for job in 0..5 {
        publish(job).await;
    }
    failures.reach(5).await;
    wait_problem(&bridge, "cannot store deliveries").await;
    let loops = queue.health().await.loops;
    assert!(loops.iter().any(|it| it.name == "bridge consumer" && it.failing), "{loops:?}");
    proxy.up();
    db.wait_count("TRUE", 5).await;
    connected(&bridge).await;

    let lost = proxy.once("COMMIT", Fault::LoseReply);
    publish(5).await;
    in_time(lost.cancelled()).await;
    publish(6).await;
    db.wait_count("payload = '6'", 1).await;
    assert_eq!(db.count("TRUE").await, 7);
}

#[tokio::test]
async fn a_deleted_queue_is_declared_and_consumed_again() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let classic = BrokerQueue::classic(rabbit.name("q")).bind(rabbit.name("x"), "#");
    let topology = Topology::new().exchange(Exchange::topic(rabbit.name("x"))).queue(classic);
    let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    connected(&bridge).await;
    let since = || bridge.health().links.pop().unwrap().since;
    let before = since();
    rabbit.channel().await.queue_delete(rabbit.name("q").into(), Default::default()).await.unwrap();
    wait_for(true, async || since() > before + ms(50) && bridge.health().healthy).await;
    rabbit.publish_jobs([(1, with_id("1"))]).await;
    db.wait_count("TRUE", 1).await;
}

#[tokio::test]
async fn a_single_active_consumer_keeps_the_order_over_two_feeds() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    for _ in 0..2 {
        let single = BrokerQueue::quorum(rabbit.name("q"))
            .bind(rabbit.name("x"), "#")
            .single_active_consumer();
        let topology = Topology::new().exchange(Exchange::topic(rabbit.name("x"))).queue(single);
        let bridge = Bridge::to(&db.queue().await, &rabbit.url).topology(topology).await.unwrap();
        bridge.feed(rabbit.name("q"), &JOBS).prefetch(20).await.unwrap();
        connected(&bridge).await;
    }
    rabbit.publish_jobs((0..300).map(|job| (job, BasicProperties::default()))).await;
    db.wait_count("TRUE", 300).await;
    assert_eq!(db.numbers("SELECT payload FROM mq_message ORDER BY id").await, range(300));
}

#[tokio::test]
async fn a_feed_on_a_stopped_bridge_leaves_no_subscription() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let bridge = rabbit.bridge(&queue).await;
    in_time(bridge.shutdown()).await;
    let feed = bridge.feed(rabbit.name("q"), &JOBS).receipts_from("points");
    assert!(matches!(feed.await, Err(Error::ShutDown)));
    assert!(!queue.unsubscribe(&Topic::<Raw>::new("rabbitmq.receipts"), "rabbitmq").await);
}

#[tokio::test]
async fn decimal_headers_keep_their_sign_and_digits() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    fed(&rabbit, &queue).await;
    let numbers = ["-1.25", "19.99", "100", "-2147483648", "0.001"];
    let headers: Value = numbers.iter().map(|text| (*text, format!("decimal:{text}"))).collect();
    let message = json!({ "key": "jobs", "body": "7", "properties": { "headers": headers } });
    rabbit.pika(json!({ "publish": rabbit.name("x"), "messages": [message] })).await;
    db.wait_count("TRUE", 1).await;
    let id = db.number("SELECT id FROM mq_message").await;
    let headers = queue.admin().message(id).await.unwrap().unwrap().headers;
    assert_eq!(numbers.map(|text| &headers[text]), numbers);
}

#[tokio::test]
async fn a_url_that_ends_in_a_slash_means_the_default_virtual_host() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let url = rabbit.url.strip_suffix("%2f").unwrap();
    let bridge = Bridge::to(&db.queue().await, url).topology(rabbit.topology()).await.unwrap();
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    connected(&bridge).await;
    rabbit.publish_jobs([(1, with_id("1"))]).await;
    db.wait_count("TRUE", 1).await;
}
