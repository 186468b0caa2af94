//! A queue's order holds with several feeds, through a takeover, and past what cannot be stored.

use crate::support::feeder::{self, Feeder, PREFETCH, impatient};
use crate::support::*;

const BACKLOG: u64 = 600;

fn ordered(job: u64, key: &str) -> (Vec<u8>, BasicProperties) {
    let headers = table([("mq-origin", "shop"), ("mq-ordering-key", key)]);
    (job.to_string().into_bytes(), with_id(&job.to_string()).with_headers(headers))
}

/// A queue that someone else declared, with no argument that would keep its order.
async fn backlog(rabbit: &Rabbit, kind: &str) {
    rabbit.declare("q", table([("x-queue-type", kind)])).await;
    let all = (0..BACKLOG).map(|job| ordered(job, &(job % 200).to_string()));
    rabbit.publish("", &rabbit.name("q"), all.collect()).await;
}

async fn feed(queue: &Queue, rabbit: &Rabbit) -> Bridge {
    let bridge = Bridge::to(queue, impatient(&rabbit.url)).await.unwrap();
    bridge.feed(rabbit.name("q"), &JOBS).prefetch(PREFETCH).await.unwrap();
    bridge
}

async fn assert_stored_in_order(db: &Db, count: u64) {
    db.wait_count("TRUE", count).await;
    assert_eq!(db.numbers("SELECT payload FROM mq_message ORDER BY id").await, range(count));
}

/// Until the transaction ends, a feed that stores job 150 waits in the middle of its own.
async fn roadblock(db: &Db) -> sqlx::Transaction<'static, sqlx::MySql> {
    db.run(
        "INSERT INTO effects VALUES (1, '', 0);
        CREATE TRIGGER roadblock AFTER INSERT ON mq_dedup FOR EACH ROW
        IF NEW.dedup_key = 'shop|150' THEN UPDATE effects SET n = n + 1 WHERE seq = 1; END IF",
    )
    .await;
    let mut tx = db.pool.begin().await.unwrap();
    tx.execute("UPDATE effects SET n = 1 WHERE seq = 1").await.unwrap();
    tx
}

async fn wait_at_roadblock(db: &Db) {
    let waiting = "SELECT COUNT(*) FROM information_schema.processlist
        WHERE db = DATABASE() AND info LIKE 'UPDATE effects%'";
    wait_for(1, async || db.number(waiting).await).await;
}

#[tokio::test]
async fn several_feeds_store_a_backlog_in_order_and_hand_over_at_shutdown() {
    for kind in ["quorum", "classic"] {
        let (db, rabbit) = (Db::new().await, Rabbit::new());
        backlog(&rabbit, kind).await;
        let (queue, roadblock) = (db.queue().await, roadblock(&db).await);
        let first = feed(&queue, &rabbit).await;
        wait_at_roadblock(&db).await;
        let queues = [db.queue().await, db.queue().await];
        for queue in &queues {
            connected(&feed(queue, &rabbit).await).await;
        }
        first.shutdown().await;
        roadblock.rollback().await.unwrap();
        assert_stored_in_order(&db, BACKLOG).await;
    }
}

#[tokio::test]
async fn a_standby_takes_over_in_order_from_a_killed_feed() {
    feeder::run_if_child().await;
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    backlog(&rabbit, "quorum").await;
    let (roadblock, active) = (roadblock(&db).await, Feeder::start(&db, &rabbit));
    wait_at_roadblock(&db).await;
    let _standbys = [Feeder::start(&db, &rabbit), Feeder::start(&db, &rabbit)];
    connected(&feed(&db.queue().await, &rabbit).await).await;
    drop(active);
    roadblock.rollback().await.unwrap();
    assert_stored_in_order(&db, BACKLOG).await;
}

#[tokio::test]
async fn a_standby_takes_over_in_order_from_a_feed_that_froze_in_its_transaction() {
    let freeze = async |kind| {
        let (db, rabbit) = (Db::new().await, Rabbit::new());
        backlog(&rabbit, kind).await;
        let (roadblock, active) = (roadblock(&db).await, Feeder::start(&db, &rabbit));
        wait_at_roadblock(&db).await;
        let standby = feed(&db.queue().await, &rabbit).await;
        connected(&standby).await;
        wait_at_roadblock(&db).await;
        active.signal("STOP");
        roadblock.rollback().await.unwrap();
        assert_stored_in_order(&db, BACKLOG).await;

        active.signal("CONT");
        standby.shutdown().await;
        rabbit.publish("", &rabbit.name("q"), vec![ordered(BACKLOG, "0")]).await;
        assert_stored_in_order(&db, BACKLOG + 1).await;
    };
    tokio::join!(freeze("quorum"), freeze("classic"));
}

#[tokio::test]
async fn a_feed_that_alone_has_lost_the_database_makes_way_for_a_standby() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    backlog(&rabbit, "quorum").await;
    let (proxy, roadblock) = (Proxy::to(&db).await, roadblock(&db).await);
    feed(&db.queue_on(proxy.pool.clone(), |_| ()).await, &rabbit).await;
    wait_at_roadblock(&db).await;
    let standby = feed(&db.queue().await, &rabbit).await;
    connected(&standby).await;
    proxy.down();
    roadblock.rollback().await.unwrap();
    assert_stored_in_order(&db, BACKLOG).await;
}

#[tokio::test]
async fn a_feed_joins_a_consumer_of_another_program_and_says_so() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    backlog(&rabbit, "quorum").await;
    let (channel, (tag, options, arguments)) = (rabbit.channel().await, Default::default());
    channel.basic_qos(1, Default::default()).await.unwrap();
    let _other =
        channel.basic_consume(rabbit.name("q").into(), tag, options, arguments).await.unwrap();
    let queue = db.queue().await;
    feed(&queue, &rabbit).await;
    db.wait_count("TRUE", BACKLOG - 1).await;
    let warned =
        async || queue.health().await.warnings.iter().any(|text| text.contains("other consumers"));
    wait_for(true, warned).await;
    channel.close(200, "done".into()).await.unwrap();
    wait_for(false, warned).await;
    db.wait_count("TRUE", BACKLOG).await;
}

#[tokio::test]
async fn a_delivery_that_cannot_be_stored_holds_its_key_until_it_is_closed() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let (seen, log) = Log::pair();
    let handler = |message: Message<Raw>| async move { log.push(message.payload.0) };
    queue.subscribe(&BYTES).handle(handler).await.unwrap();
    let bridge = rabbit.bridge(&queue).await;
    bridge.feed(rabbit.name("q"), &BYTES).await.unwrap();
    connected(&bridge).await;
    let large = "x".repeat(5_000_000);
    let messages = [("1", "k1", "k"), ("2", &large, "k"), ("3", "k3", "k"), ("4", "free", "other")];
    let messages = messages.map(|(id, body, key)| {
        let properties = json!({ "message_id": id, "headers": { "mq-ordering-key": key } });
        json!({ "key": "jobs", "body": body, "properties": properties })
    });
    rabbit.pika(json!({ "publish": rabbit.name("x"), "messages": messages })).await;
    seen.reach(2).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.sorted(), [&b"free"[..], b"k1"]);

    db.wait_status(DEAD, 2).await;
    let id = db.number("SELECT id FROM mq_message WHERE topic = 'bytes' AND status = 3").await;
    let reason = db.failures(id).await.remove(0);
    assert!(
        reason.contains("5000000 bytes") && reason.contains("rabbitmq.dead_letters"),
        "{reason}"
    );
    queue.admin().close(id, &by()).await.unwrap();
    assert_eq!(seen.take(3).await[2], b"k3");
}

#[tokio::test]
async fn a_delivery_that_fits_when_it_is_resent_takes_its_old_place_in_every_group() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    rabbit.declare("q", table([("x-queue-type", "quorum")])).await;
    let small = db.queue_with(|config| config.max_payload_bytes = 5).await;
    let queue = db.queue().await;
    let seen = [
        record(queue.subscribe(&JOBS).group("a")).await,
        record(queue.subscribe(&JOBS).group("b")).await,
    ];
    let refusing = feed(&small, &rabbit).await;
    let mut all = vec![ordered(1, "k"), ordered(2, "k"), ordered(2, "k"), ordered(3, "k")];
    for (body, _) in &mut all[1..3] {
        // Large enough to be stored apart from its row.
        body.resize(10_000, b' ');
    }
    rabbit.publish("", &rabbit.name("q"), all).await;
    db.wait_count("topic = 'jobs' AND status = 3", 2).await;
    db.wait_count("topic = 'rabbitmq.dead_letters'", 2).await;
    refusing.shutdown().await;

    let bridge = feed(&queue, &rabbit).await;
    let dead = Filter::new().topic(bridge.dead_letter_topic()).status(Status::Dead);
    queue.admin().resend(dead, &by()).await.unwrap();
    db.wait_count("topic = 'rabbitmq.dead_letters' AND status = 2", 2).await;
    rabbit.publish("", &rabbit.name("q"), vec![ordered(4, "k")]).await;
    for seen in seen {
        assert_eq!(seen.take(4).await, [1, 2, 3, 4]);
    }
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_dedup WHERE topic = 'jobs'").await, 4);
}
