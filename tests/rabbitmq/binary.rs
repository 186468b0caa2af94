//! Deliveries that lapin could not parse as the broker sends them.

use crate::support::*;

fn message(job: u64, properties: Value) -> Value {
    json!({ "key": "jobs", "body": job.to_string(), "properties": properties })
}

#[tokio::test]
async fn binary_ids_collapse_only_when_they_are_equal() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let bridge = rabbit.bridge(&db.queue().await).await;
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    connected(&bridge).await;
    let long = |last| format!("0x{}{last}", "ff".repeat(254));
    let ids = ["0xfffe", "0xfffd", "fffe", "0x00", "0x0000", &long("01"), &long("02")];
    let ids = ids.map(|id| json!({ "message_id": id }));
    let origins = ["0xfe", "0xfd"]
        .map(|origin| json!({ "message_id": "1", "headers": { "mq-origin": origin } }));
    let once = (0..).zip(ids.into_iter().chain(origins)).map(|(job, each)| message(job, each));
    let all: Vec<_> = once.clone().chain(once).chain([message(9, json!({}))]).collect();
    rabbit.pika(json!({ "publish": rabbit.name("x"), "messages": all })).await;
    db.wait_count("payload = '9'", 1).await;
    assert_eq!(db.numbers("SELECT payload FROM mq_message ORDER BY id").await, range(10));
}

#[tokio::test]
async fn binary_properties_names_and_keys_reach_the_handler_as_text() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let (seen, log) = Log::pair();
    queue
        .subscribe(&JOBS)
        .handle(|message| async move { log.push(message.headers) })
        .await
        .unwrap();
    let bound = BrokerQueue::quorum(rabbit.name("q")).bind(rabbit.name("x"), "");
    let topology = Topology::new().exchange(Exchange::fanout(rabbit.name("x"))).queue(bound);
    let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    connected(&bridge).await;
    let properties = json!({
        "content_type": "0xf1", "correlation_id": "0xf2", "reply_to": "0xf3", "type": "0xf4",
        "app_id": "0xf5", "message_id": "0xf6", "timestamp": 255, "priority": 255,
        "headers": { "0xf7": "0xf8", "nested": [{ "0xf9": 1 }] },
    });
    let message = json!({ "key": "0xfa", "body": "7", "properties": properties });
    rabbit.pika(json!({ "publish": rabbit.name("x"), "messages": [message] })).await;

    let headers = seen.take(1).await.remove(0);
    for (name, value) in [
        ("content-type", "bytes:f1"),
        ("amqp-correlation-id", "bytes:f2"),
        ("amqp-reply-to", "bytes:f3"),
        ("amqp-type", "bytes:f4"),
        ("mq-origin", "bytes:f5"),
        ("amqp-message-id", "bytes:f6"),
        ("bytes:f7", "bytes:f8"),
        ("nested", r#"[{"bytes:f9":1}]"#),
        ("amqp-routing-key", "bytes:fa"),
    ] {
        assert_eq!(headers[name], value);
    }
}

#[tokio::test]
async fn a_dead_letter_with_a_binary_id_is_collected_and_resent_as_the_same_message() {
    let (small, large, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let queue = small.queue_with(|config| config.max_payload_bytes = 5).await;
    let rejecting = rabbit.bridge(&queue).await;
    rejecting.feed(rabbit.name("q"), &JOBS).assume_dead_letter_exchange().await.unwrap();
    connected(&rejecting).await;
    let queue = large.queue().await;
    let bridge = rabbit.bridge(&queue).await;
    bridge.collect_dead_letters(rabbit.name("dlq")).await.unwrap();
    connected(&bridge).await;
    let all = ["0xfffe", "0x4100"].map(|id| message(1_000_000, json!({ "message_id": id })));
    let publish = json!({ "publish": rabbit.name("x"), "messages": all });
    rabbit.pika(publish.clone()).await;
    large.wait_status(DEAD, 2).await;

    rejecting.shutdown().await;
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    let dead = Filter::new().topic(bridge.dead_letter_topic()).status(Status::Dead);
    queue.admin().resend(dead, &by()).await.unwrap();
    large.wait_count("topic = 'jobs'", 2).await;
    rabbit.pika(publish).await;
    rabbit.publish_jobs([(1, with_id("last"))]).await;
    large.wait_count("payload = '1'", 1).await;
    assert_eq!(large.count("topic = 'jobs'").await, 3);
}
