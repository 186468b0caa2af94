//! The broker lets go only of what is stored, and our own trouble does not use up its patience.

use crate::support::private::PrivateBroker;
use crate::support::*;

async fn declare_with_limit(rabbit: &Rabbit, queue: &str, deliveries: i32, backlog: u64) {
    let mut arguments = table([("x-queue-type", "quorum")]);
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(deliveries));
    rabbit.declare(queue, arguments).await;
    let message = |job: u64| (job.to_string().into_bytes(), with_id(&job.to_string()));
    rabbit.publish("", &rabbit.name(queue), (0..backlog).map(message).collect()).await;
}

async fn refuse_inserts(db: &Db, condition: &str) {
    db.run(format!(
        "CREATE TRIGGER refuse BEFORE INSERT ON mq_message FOR EACH ROW
        IF {condition} THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'no writes today'; END IF"
    ))
    .await;
}

#[tokio::test]
async fn an_oversized_delivery_is_kept_though_the_dead_letter_exchange_is_gone() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let classic = BrokerQueue::classic(rabbit.name("q"));
    let classic = classic.dead_letter(rabbit.name("dlx"), rabbit.name("dlq"), "dead");
    let topology = Topology::new().queue(classic);
    let bridge = Bridge::to(&db.queue().await, &rabbit.url).topology(topology).await.unwrap();
    bridge.feed(rabbit.name("q"), &BYTES).await.unwrap();
    connected(&bridge).await;
    let channel = rabbit.channel().await;
    channel.exchange_delete(rabbit.name("dlx").into(), Default::default()).await.unwrap();
    let messages = ["x".repeat(5_000_000), "next".into()]
        .map(|body| json!({ "key": rabbit.name("q"), "body": body, "properties": {} }));
    rabbit.pika(json!({ "publish": "", "messages": messages })).await;

    db.wait_count("payload = 'next'", 1).await;
    db.wait_status(DEAD, 1).await;
    let id = db.number("SELECT id FROM mq_message WHERE status = 3").await;
    assert!(db.failures(id).await[0].contains("the payload has 5000000 bytes"));
    assert_eq!(
        db.number("SELECT SUM(LENGTH(bytes)) FROM mq_parcel WHERE part > 0").await,
        5_000_000
    );
}

#[tokio::test]
async fn restarts_while_the_database_refuses_writes_take_no_delivery() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    for name in ["q", "dlq"] {
        declare_with_limit(&rabbit, name, 20, 50).await;
    }
    refuse_inserts(&db, "TRUE").await;
    let start = async || {
        let bridge = Bridge::to(&queue, &rabbit.url).await.unwrap();
        bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
        bridge.collect_dead_letters(rabbit.name("dlq")).await.unwrap();
        bridge
    };
    for _ in 0..22 {
        let bridge = start().await;
        let refused = |problem: &&String| problem.contains("no writes today");
        wait_for(2, async || problems(&bridge).iter().filter(refused).count()).await;
        bridge.shutdown().await;
    }
    db.run("DROP TRIGGER refuse").await;
    start().await;
    db.wait_count("topic = 'jobs'", 50).await;
    db.wait_status(DEAD, 50).await;
}

#[tokio::test]
async fn the_brokers_consumer_timeout_costs_one_delivery_however_long_the_trouble_lasts() {
    let broker = PrivateBroker::new().await;
    // The feed's account may do nothing but read.
    let settings = r#"application:set_env(rabbit, consumer_timeout, 300),
        application:set_env(rabbit, channel_tick_interval, 100),
        rabbit_auth_backend_internal:add_user(<<"reader">>, <<"reader">>, <<"test">>),
        rabbit_auth_backend_internal:set_permissions(<<"reader">>, <<"/">>, <<>>, <<>>, <<".*">>, <<"test">>)."#;
    broker.control(&["eval", settings]).await;
    let (db, rabbit) = (Db::new().await, Rabbit::at(broker.url.clone()));
    declare_with_limit(&rabbit, "q", 2, 5).await;
    // The worst case: the database takes the feed's trial write, and refuses the deliveries.
    refuse_inserts(&db, "NEW.headers IS NOT NULL").await;
    let url = format!("amqp://reader:reader@{}", broker.url.rsplit('@').next().unwrap());
    let mut bridges = Vec::new();
    for _ in 0..2 {
        bridges.push(Bridge::to(&db.queue().await, &url).await.unwrap());
        bridges.last().unwrap().feed(rabbit.name("q"), &JOBS).await.unwrap();
        wait_problem(&bridges[0], "no writes today").await;
    }
    rabbit.wait_ready("q", 5).await;
    // Long enough for a feed that subscribed again to time out more often than the queue allows.
    sleep(ms(5000)).await;
    db.run("DROP TRIGGER refuse").await;
    rabbit.publish("", &rabbit.name("q"), vec![(b"5".to_vec(), with_id("5"))]).await;
    db.wait_count("payload = '5'", 1).await;
    assert_eq!(db.numbers("SELECT payload FROM mq_message ORDER BY id").await, range(6));
}
