//! The broker's dead letters, kept in the database.

use lapin::options::BasicRejectOptions;

use crate::support::*;

async fn dead(db: &Db, count: u64) -> Vec<u64> {
    let condition = "topic = 'rabbitmq.dead_letters' AND status = 3";
    db.wait_count(condition, count).await;
    db.numbers(format!("SELECT id FROM mq_message WHERE {condition} ORDER BY id")).await
}

async fn reject_one(rabbit: &Rabbit) -> lapin::message::Delivery {
    let (channel, mut got) = (rabbit.channel().await, None);
    wait_for(true, async || {
        got = channel.basic_get(rabbit.name("q").into(), Default::default()).await.unwrap();
        got.is_some()
    })
    .await;
    let delivery = got.unwrap().delivery;
    delivery.reject(BasicRejectOptions { requeue: false }).await.unwrap();
    delivery
}

#[tokio::test]
async fn a_rejected_message_can_be_resent_to_its_own_queue_or_closed() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue =
        db.queue_with(|config| (config.retention, config.purge_interval) = (ms(0), ms(50))).await;
    let sibling = BrokerQueue::classic(rabbit.name("other")).bind(rabbit.name("x"), "jobs");
    let bridge =
        Bridge::to(&queue, &rabbit.url).topology(rabbit.topology().queue(sibling)).await.unwrap();
    bridge.collect_dead_letters(rabbit.name("dlq")).await.unwrap();
    connected(&bridge).await;
    let (body, mut headers) = (vec![0xff, 0, 0xfe], table([("note", "kept")]));
    headers.insert("number".into(), AMQPValue::LongLongInt(9));
    rabbit
        .publish(
            &rabbit.name("x"),
            "jobs",
            vec![(body.clone(), with_id("m").with_headers(headers))],
        )
        .await;
    reject_one(&rabbit).await;

    let (admin, id) = (queue.admin(), dead(&db, 1).await[0]);
    let message = admin.message(id).await.unwrap().unwrap();
    assert_eq!((&message.topic, &message.payload), (&bridge.dead_letter_topic(), &body));
    assert_eq!([&message.headers["note"], &message.headers["amqp-routing-key"]], ["kept", "jobs"]);
    assert!(message.groups[0].failures[0].error.ends_with("dead-lettered it: rejected"));

    admin.resend(id, &by()).await.unwrap();
    let again = reject_one(&rabbit).await;
    assert_eq!((&again.data, again.properties.message_id()), (&body, &Some("m".into())));
    assert_eq!(
        again.properties.headers().as_ref().unwrap().inner()["number"],
        AMQPValue::LongLongInt(9)
    );
    assert_eq!(header(&again, "mq-origin"), Some(format!("{}/jobs", rabbit.name("x"))));
    rabbit.wait_ready("other", 1).await;

    let second = dead(&db, 1).await[0];
    assert_ne!(second, id);
    admin.close(second, &by()).await.unwrap();
    db.wait_count("TRUE", 0).await;
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_parcel").await, 0);
}

#[tokio::test]
async fn what_the_alternate_exchange_catches_takes_its_first_route_again() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let exchange =
        Exchange::direct(rabbit.name("x")).alternate(rabbit.name("ax"), rabbit.name("aq"));
    let topology = Topology::new().exchange(exchange).queue(BrokerQueue::classic(rabbit.name("q")));
    let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
    bridge.collect_dead_letters(rabbit.name("aq")).await.unwrap();
    bridge.forward(&JOBS, rabbit.name("x")).await.unwrap();
    send(&queue, 7).await;
    let id = dead(&db, 1).await[0];
    assert!(db.failures(id).await[0].ends_with("had no route for key \"jobs\""));

    let (channel, (options, arguments)) = (rabbit.channel().await, Default::default());
    let (name, exchange) = (rabbit.name("q").into(), rabbit.name("x").into());
    channel.queue_bind(name, exchange, "jobs".into(), options, arguments).await.unwrap();
    let all = Filter::new().topic(bridge.dead_letter_topic()).status(Status::Dead);
    queue.admin().resend(all, &by()).await.unwrap();
    assert_eq!(sorted_jobs(&rabbit.take("q", 1).await), [7]);
}

#[tokio::test]
async fn with_no_dead_letter_exchange_an_oversized_delivery_is_kept_whole() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let topology = Topology::new().queue(BrokerQueue::quorum(rabbit.name("q")));
    let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
    bridge.feed(rabbit.name("q"), &BYTES).await.unwrap();
    connected(&bridge).await;
    let body: Vec<u8> = (0..5u32 << 20).map(|index| (index % 251) as u8).collect();
    let large = "v".repeat(40_000);
    let properties = with_id("m").with_headers(table([("large", &large)]));
    rabbit.publish("", &rabbit.name("q"), vec![(body.clone(), properties)]).await;
    let id = dead(&db, 1).await[0];
    assert!(
        db.failures(id).await[0].starts_with("it cannot be stored: the payload has 5242880 bytes")
    );

    bridge.shutdown().await;
    let other = Topology::new().queue(BrokerQueue::classic(rabbit.name("other")));
    let bridge = Bridge::to(&queue, &rabbit.url).topology(other).await.unwrap();
    bridge.collect_dead_letters(rabbit.name("other")).await.unwrap();
    queue.admin().resend(id, &by()).await.unwrap();
    let again = rabbit.take("q", 1).await.remove(0);
    assert!(again.data == body && header(&again, "large") == Some(large));
    assert_eq!(again.exchange.as_str(), "");
    db.wait_status(DONE, 1).await;
}
