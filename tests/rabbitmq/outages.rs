//! A broker that is short of memory, stopped or killed.

use std::collections::HashSet;

use crate::support::private::PrivateBroker;
use crate::support::*;

const ALARM: [&str; 3] = ["set_vm_memory_high_watermark", "absolute", "1"];
const NO_ALARM: [&str; 2] = ["set_vm_memory_high_watermark", "0.6"];

/// One test, because each start of a broker takes seconds.
#[tokio::test]
async fn an_alarm_and_a_crash_use_no_retry_and_lose_nothing() {
    let mut broker = PrivateBroker::new().await;
    let (db, rabbit) = (Db::new().await, Rabbit::at(broker.url.clone()));
    let queue = db.queue().await;
    let topology = rabbit.topology().queue(BrokerQueue::quorum(rabbit.name("other")));
    let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
    let forwarder = bridge.forward(&JOBS, rabbit.name("x")).await.unwrap();
    connected(&bridge).await;

    an_oversized_body_fails_alone(&db, &rabbit, &queue, &bridge).await;

    let backlog = (0..10).map(|job| (job.to_string().into_bytes(), BasicProperties::default()));
    rabbit.publish("", &rabbit.name("other"), backlog.collect()).await;
    broker.control(&ALARM).await;
    // The broker blocks a connection at its first publish, so this one is left with no confirm.
    let mut count = 0;
    wait_for(true, async || {
        send(&queue, count).await;
        count += 1;
        !bridge.health().healthy
    })
    .await;
    wait_problem(&bridge, "blocks publishers: low on memory").await;
    let held = send(&queue, count).await;
    let journey = reach(&forwarder, held, JourneyStatus::Waiting).await;
    assert!(journey.reason.unwrap().contains("low on memory"));
    // Ten deliveries get past a prefetch of two only if acks flow during the alarm.
    bridge.feed(rabbit.name("other"), &OTHER).prefetch(2).await.unwrap();
    db.wait_count("topic = 'other'", 10).await;
    broker.control(&NO_ALARM).await;
    db.wait_count("topic = 'jobs' AND status = 2", count + 1).await;
    connected(&bridge).await;

    broker.control(&ALARM).await;
    count += 1;
    wait_for(true, async || {
        send(&queue, count).await;
        count += 1;
        !bridge.health().healthy
    })
    .await;
    assert!(db.count("topic = 'jobs' AND status <> 2").await > 0);
    broker.kill();
    wait_problem(&bridge, "cannot connect to the broker").await;
    let waiting = send_range(&queue, count..count + 20).await;
    count += 20;
    let shown =
        format!("id = {} AND failures LIKE '%cannot connect to the broker%'", waiting[0].id);
    db.wait_count(&shown, 1).await;

    broker.start().await;
    db.wait_count("topic = 'jobs' AND status = 2 AND retry_count = 0", count).await;
    let everything =
        |taken: &[_]| taken.iter().map(job).collect::<HashSet<_>>().len() as u64 == count;
    let ids = db.numbers("SELECT id FROM mq_message WHERE topic = 'jobs' ORDER BY id").await;
    for delivery in rabbit.take_until("q", everything).await {
        let id = delivery.properties.message_id().clone().unwrap();
        assert_eq!(id.as_str(), ids[job(&delivery) as usize].to_string());
    }
    rabbit
        .publish("", &rabbit.name("other"), vec![(b"99".to_vec(), BasicProperties::default())])
        .await;
    db.wait_count("topic = 'other' AND payload = '99'", 1).await;
    in_time(queue.shutdown()).await;
    in_time(bridge.shutdown()).await;
}

async fn an_oversized_body_fails_alone(db: &Db, rabbit: &Rabbit, queue: &Queue, bridge: &Bridge) {
    let mut tx = queue.begin().await.unwrap();
    let bodies = [1, 2 << 20, 1].map(|bytes| Raw(vec![b'x'; bytes]));
    let sent = queue.send_batch(&mut tx, &BYTES, &bodies).await.unwrap();
    tx.commit().await.unwrap();
    bridge.forward(&BYTES, "").routing_key(rabbit.name("dlq")).retry([ms(1)]).await.unwrap();
    db.wait_count("status = 2 AND retry_count = 0", 2).await;
    db.wait_status(DEAD, 1).await;
    assert!(db.failures(sent[1].id).await[0].contains("larger than configured max size"));
}

#[tokio::test]
async fn an_idle_senders_last_receipt_timeout_waits_out_an_alarm() {
    let broker = PrivateBroker::new().await;
    crate::trouble::a_missing_permission_waits(&broker).await;
    let (db, rabbit) = (Db::new().await, Rabbit::at(broker.url.clone()));
    let queue = db.queue().await;
    let forward = async |timeout| {
        let topology = rabbit.topology().queue(BrokerQueue::quorum(rabbit.name("receipts")));
        let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
        let receipts = Receipts::on(rabbit.name("receipts")).timeout(timeout).max_republishes(0);
        (bridge.forward(&JOBS, rabbit.name("x")).receipts(receipts).await.unwrap(), bridge)
    };
    let (_, patient) = forward(HOUR).await;
    let id = send(&queue, 7).await;
    db.wait_status(DONE, 1).await;
    patient.shutdown().await;
    broker.control(&ALARM).await;
    db.run("UPDATE mq_journey SET overdue_at = overdue_at - INTERVAL 1 HOUR").await;

    let (forwarder, bridge) = forward(ms(1)).await;
    wait_problem(&bridge, "low on memory").await;
    db.round_trip(&queue).await;
    assert_eq!(forwarder.journey(id).await.unwrap().unwrap().status, JourneyStatus::Sent);
    broker.control(&NO_ALARM).await;
    reach(&forwarder, id, JourneyStatus::Dead).await;

    // The probes are ahead of this in the receipt queue, and none became a dead letter.
    let unreadable = vec![(b"last".to_vec(), BasicProperties::default())];
    rabbit.publish("", &rabbit.name("receipts"), unreadable).await;
    db.wait_count("payload = 'last'", 1).await;
    assert_eq!(db.count("topic = 'rabbitmq.dead_letters'").await, 1);
}

#[tokio::test]
async fn a_graceful_stop_under_load_uses_no_retry_and_loses_nothing() {
    let broker = PrivateBroker::new().await;
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::at(broker.url.clone()));
    let (sending, receiving) = (from.queue().await, to.queue().await);
    let (forwarding, feeding) = (rabbit.bridge(&sending).await, rabbit.bridge(&receiving).await);
    forwarding.forward(&JOBS, rabbit.name("x")).await.unwrap();
    connected(&forwarding).await;
    feeding.feed(rabbit.name("q"), &JOBS).await.unwrap();

    let (mut count, over) = (0, Gate::new());
    let load = async {
        while !over.is_cancelled() {
            send_range(&sending, count..count + 20).await;
            count += 20;
            sleep(ms(if forwarding.health().healthy { 5 } else { 100 })).await;
        }
    };
    let restart = async {
        wait_for(true, async || to.count("TRUE").await > 0).await;
        broker.control(&["stop_app"]).await;
        wait_problem(&forwarding, "cannot connect").await;
        a_large_batch_is_held_while_a_small_one_goes_round(&rabbit).await;
        broker.control(&["start_app"]).await;
        connected(&forwarding).await;
        over.cancel();
    };
    tokio::join!(load, restart);

    from.wait_status(DONE, count).await;
    let retried = "SELECT id FROM mq_message WHERE retry_count > 0 LIMIT 1";
    if let Some(id) = from.numbers(retried).await.pop() {
        panic!("a retry was used: {:?}", from.failures(id).await);
    }
    to.wait_count("TRUE", count).await;
    let stored = "SELECT CAST(payload AS UNSIGNED) n FROM mq_message ORDER BY n";
    assert_eq!(to.numbers(stored).await, range(count));
}

async fn a_large_batch_is_held_while_a_small_one_goes_round(stopped: &Rabbit) {
    let db = Db::new().await;
    let queue = db.queue().await;
    let bridge = stopped.bridge(&queue).await;
    bridge.forward(&BYTES, stopped.name("x")).await.unwrap();
    bridge.forward(&JOBS, stopped.name("x")).await.unwrap();
    wait_problem(&bridge, "cannot connect").await;
    let mut tx = queue.begin().await.unwrap();
    queue.send(&mut tx, &BYTES, &Raw(vec![b'x'; 2 << 20])).await.unwrap();
    tx.commit().await.unwrap();
    let held = "topic = 'bytes' AND status = 1 AND failures IS NULL";
    db.wait_count(held, 1).await;
    let small = send(&queue, 7).await;
    let postponed_thrice = format!("id = {small} AND JSON_EXTRACT(failures, '$[0].count') >= 3");
    db.wait_count(&postponed_thrice, 1).await;
    assert_eq!(db.count(held).await, 1);
}
