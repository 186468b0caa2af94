//! Receipts, and the sender's record of a journey.

use JourneyStatus::{Closed, Consumed, Dead, Sent};

use crate::support::*;

const NEWS: Topic<Announcement> = Topic::new("news");

pub(crate) async fn sender(
    rabbit: &Rabbit,
    queue: &Queue,
    options: impl FnOnce(Receipts) -> Receipts,
) -> Forwarder {
    let topology = rabbit.topology().queue(BrokerQueue::quorum(rabbit.name("receipts")));
    let bridge = Bridge::to(queue, &rabbit.url).topology(topology).await.unwrap();
    let receipts = options(Receipts::on(rabbit.name("receipts")).announce_on(&NEWS));
    let forwarder = bridge.forward(&JOBS, rabbit.name("x")).receipts(receipts).await.unwrap();
    connected(&bridge).await;
    forwarder
}

pub(crate) async fn receiver(rabbit: &Rabbit, queue: &Queue) -> Bridge {
    let bridge = rabbit.bridge(queue).await;
    bridge.feed(rabbit.name("q"), &JOBS).receipts_from("points").await.unwrap();
    bridge
}

fn purging(config: &mut Config) {
    (config.retention, config.purge_interval) = (ms(0), ms(50));
}

async fn wait_receipts(db: &Db, count: u64) {
    db.wait_count("topic = 'rabbitmq.receipts' AND status = 2", count).await;
}

#[tokio::test]
async fn only_a_manual_resend_revives_a_dead_message() {
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let (sending, receiving) = (from.queue().await, to.queue().await);
    let forwarder = sender(&rabbit, &sending, |receipts| receipts).await;
    let ((news, hear), (runs, run)) = (Log::pair(), Log::pair());
    sending
        .subscribe(&NEWS)
        .handle(|news| async move { hear.push(news.payload.status) })
        .await
        .unwrap();
    let third_time_lucky = |message: Message<u64>| async move {
        run.push(message.payload)?;
        if run.len() < 3 {
            Err(Failure::permanent("no such account"))
        } else {
            apply(message).await
        }
    };
    receiving.subscribe(&JOBS).group("points").handle(third_time_lucky).await.unwrap();
    record(receiving.subscribe(&JOBS).group("bystander")).await;
    receiver(&rabbit, &receiving).await;

    rabbit.peer("limited(other, 9); channel.queue_bind(other, x, 'jobs')").await;
    let id = send(&sending, 7).await;
    assert_eq!(reach(&forwarder, id, Dead).await.reason.unwrap(), "no such account");
    assert_eq!(forwarder.dead(0, 10).await.unwrap(), [id]);
    from.wait_count("topic = 'jobs' AND status = 3", 1).await;

    let copy = rabbit.take("other", 1).await.remove(0);
    rabbit.publish(&rabbit.name("x"), "jobs", vec![(copy.data, copy.properties)]).await;
    wait_receipts(&to, 2).await;
    assert_eq!(runs.len(), 1);

    forwarder.resend(id, &by()).await.unwrap();
    assert_eq!(reach(&forwarder, id, Dead).await.resends, 1);
    assert_eq!(runs.len(), 2);
    forwarder.resend(id, &by()).await.unwrap();
    let journey = reach(&forwarder, id, Consumed).await;
    assert!(
        journey.confirmed_at.is_some() && journey.consumed_at.is_some() && journey.reason.is_none()
    );
    assert!(matches!(forwarder.resend(id, &by()).await, Err(Error::Refused(_))));
    assert!(matches!(forwarder.close(id, &by()).await, Err(Error::Refused(_))));

    from.wait_count("topic = 'jobs' AND status = 2", 1).await;
    sending.admin().replay(Filter::from(id).group("rabbitmq"), &by()).await.unwrap();
    wait_receipts(&to, 5).await;
    assert_eq!((to.effects().await, news.take(3).await), (vec![7], vec![Dead, Dead, Consumed]));
    assert_eq!(from.number("SELECT COUNT(*) FROM mq_audit WHERE action = 'resend'").await, 2);
    assert_eq!(to.number("SELECT COUNT(*) FROM mq_receipt").await, 0);
}

#[tokio::test]
async fn another_client_can_report_and_a_consumers_done_is_final() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let forwarder = sender(&rabbit, &queue, |receipts| receipts).await;
    let id = send(&queue, 7).await;
    let outcome = json!({ "outcome": "dead", "consumer": "a", "reason": "it's \"broken\" 💥" });
    let got = rabbit.pika(json!({ "consume": rabbit.name("q"), "outcome": outcome })).await;
    assert_eq!(reach(&forwarder, id, Dead).await.reason.unwrap(), "it's \"broken\" 💥");
    forwarder.resend(id, &by()).await.unwrap();
    reach(&forwarder, id, Sent).await;

    let mut unreadable = 0;
    let mut report = async |receipt_id: &Value, resend: u32, outcome: &str| {
        let at = "2031-01-01T02:00:00+02:00";
        let receipt = json!({ "receipt_id": receipt_id, "resend": resend, "outcome": outcome, "at": at, "consumer": "a" });
        let bodies = [receipt.to_string(), "no receipt".into()];
        let all = bodies.map(|body| (body.into_bytes(), BasicProperties::default()));
        rabbit.publish("", &rabbit.name("receipts"), all.into()).await;
        // The second becomes a dead letter, which shows that the first has been dealt with.
        unreadable += 1;
        db.wait_count("topic = 'rabbitmq.dead_letters' AND status = 3", unreadable).await;
        forwarder.journey(id).await.unwrap().unwrap()
    };
    let ours = &got["headers"]["mq-receipt-id"];
    assert_eq!(report(ours, 0, "dead").await.status, Sent);
    assert_eq!(report(&json!(format!("{id}-1")), 1, "done").await.status, Sent);
    forwarder.close(id, &by()).await.unwrap();
    assert_eq!(report(ours, 1, "dead").await.status, Closed);
    let consumed_at = report(ours, 0, "done").await.consumed_at.unwrap();
    assert_eq!(consumed_at, SystemTime::UNIX_EPOCH + Duration::from_secs(1_924_992_000));
    assert_eq!(report(ours, 1, "dead").await.status, Consumed);
}

#[tokio::test]
async fn silence_republishes_and_then_kills_and_the_purge_waits() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue_with(purging).await;
    let forwarder =
        sender(&rabbit, &queue, |receipts| receipts.timeout(ms(150)).max_republishes(2)).await;
    let id = send_all(&queue, [Outgoing::new(&7).ordering_key("key")]).await[0].id;
    let journey = reach(&forwarder, id, Dead).await;
    assert_eq!(
        (journey.republishes, &*journey.reason.unwrap()),
        (2, "no receipt came for any of 3 publishes")
    );
    assert_eq!(db.count("status = 3 AND failures LIKE '%no receipt came%'").await, 1);
    rabbit.wait_ready("q", 3).await;
    for delivery in rabbit.take("q", 3).await {
        assert_eq!(delivery.properties.message_id(), &Some(id.to_string().into()));
        assert_eq!(header(&delivery, "mq-resend").unwrap(), "0");
    }
    assert_eq!(db.count("topic = 'news' AND payload LIKE '%dead%'").await, 1);

    let later = send(&queue, 8).await;
    reach(&forwarder, later, Dead).await;
    forwarder.close(later, &by()).await.unwrap();
    db.wait_count(&format!("id = {later}"), 0).await;
    assert_eq!(db.numbers("SELECT message_id FROM mq_journey").await, [id]);
    forwarder.resend(id, &by()).await.unwrap();
}

#[tokio::test]
async fn every_message_is_reported_past_stuck_ones_by_two_instances() {
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let sending = from.queue().await;
    let forwarder = sender(&rabbit, &sending, |receipts| receipts).await;
    for _ in 0..2 {
        let receiving = to.queue_with(purging).await;
        let handler = |message: Message<u64>| async move {
            if message.payload < 600 { Err(Failure::postpone(HOUR)) } else { Ok(()) }
        };
        receiving.subscribe(&JOBS).group("points").concurrency(8).handle(handler).await.unwrap();
        receiver(&rabbit, &receiving).await;
    }
    let sent = send_range(&sending, 0..1300).await;
    from.wait_count("topic = 'news'", 700).await;
    assert_eq!(from.number("SELECT COUNT(*) FROM mq_journey WHERE state = 2").await, 700);

    let stuck = to.number("SELECT id FROM mq_message WHERE topic = 'jobs' AND payload = '5'").await;
    let admin = to.queue().await.admin();
    admin.close(stuck, &by()).await.unwrap();
    assert_eq!(reach(&forwarder, sent[5].id, Dead).await.reason.unwrap(), "closed by test: a test");
    to.wait_count("TRUE", 599).await;
    assert_eq!(to.number("SELECT COUNT(*) FROM mq_receipt").await, 599);
}

#[tokio::test]
async fn a_delivery_that_cannot_be_stored_is_reported_dead() {
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let sending = from.queue().await;
    let forwarder = sender(&rabbit, &sending, |receipts| receipts).await;
    let small = to.queue_with(|config| config.max_payload_bytes = 5).await;
    receiver(&rabbit, &small).await;
    let id = send(&sending, 1_000_000).await;
    for resends in 0..2 {
        let journey = reach(&forwarder, id, Dead).await;
        assert!(journey.reason.unwrap().contains("cannot store it: the payload has 7 bytes"));
        assert_eq!(journey.resends, resends);
        to.wait_count("topic = 'rabbitmq.dead_letters' AND status = 3", u64::from(resends) + 1)
            .await;
        if resends == 0 {
            forwarder.resend(id, &by()).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_resend_of_what_the_consumer_has_purged_is_reported_dead() {
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let (sending, receiving) = (from.queue().await, to.queue_with(purging).await);
    let forwarder = sender(&rabbit, &sending, |receipts| receipts).await;
    // This group's copy keeps the key, so the resend is a duplicate of a record that is gone.
    receiving.declare(&JOBS, ["bystander"]).await.unwrap();
    let give_up = |_| async { Err(Failure::permanent("no such account")) };
    receiving.subscribe(&JOBS).group("points").handle(give_up).await.unwrap();
    receiver(&rabbit, &receiving).await;
    let id = send(&sending, 7).await;
    reach(&forwarder, id, Dead).await;
    let dead = Filter::new().topic("jobs").group("points").status(Status::Dead);
    receiving.admin().close(dead, &by()).await.unwrap();
    to.wait_count("topic = 'jobs'", 1).await;

    forwarder.resend(id, &by()).await.unwrap();
    assert!(reach(&forwarder, id, Dead).await.reason.unwrap().contains("has purged its record"));
    assert_eq!(to.number("SELECT COUNT(*) FROM mq_receipt").await, 0);
}

#[tokio::test]
async fn a_resend_waits_for_a_settle_that_the_receipt_has_outrun() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let forwarder = sender(&rabbit, &queue, |receipts| receipts).await;
    let id = send(&queue, 7).await;
    reach(&forwarder, id, Sent).await;
    db.run("UPDATE mq_journey SET state = 3, overdue_at = UTC_TIMESTAMP(6) + INTERVAL 1 HOUR")
        .await;
    db.run(format!(
        "UPDATE mq_message SET status = 0, state = 7, {}",
        state::due("execute_at + INTERVAL 1 HOUR")
    ))
    .await;

    let settle = async {
        sleep(ms(1000)).await;
        db.run(format!("UPDATE mq_message SET status = 2, state = 20 WHERE id = {id}")).await;
    };
    let by = by();
    let (resent, ()) = tokio::join!(forwarder.resend(id, &by), settle);
    resent.unwrap();
    assert_eq!(reach(&forwarder, id, Sent).await.resends, 1);
}
