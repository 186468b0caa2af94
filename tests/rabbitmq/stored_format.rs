//! What an earlier release's bridge stored is carried through.

use crate::support::*;

#[tokio::test]
async fn the_journey_receipt_and_dead_letter_of_version_1_are_finished() {
    let rabbit = Rabbit::new();
    let dump = include_str!("../fixtures/schema-1.sql")
        .replace("fixture.sender", &rabbit.name("other"))
        .replace("fixture.dead", &rabbit.name("aq"));
    let db = Db::restored(&dump).await;
    let queue = db.queue_with(|config| config.stuck_timeout = ms(3000)).await;
    let queues =
        ["q", "dlq", "aq", "receipts", "other"].map(|name| BrokerQueue::classic(rabbit.name(name)));
    let topology = queues.into_iter().fold(Topology::new(), Topology::queue);
    let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
    let (inbound, outbound) = (Topic::<String>::new("inbound"), Topic::<String>::new("outbound"));

    let forward = bridge.forward(&outbound, "");
    let forwarder = forward.receipts(Receipts::on(rabbit.name("receipts"))).await.unwrap();
    connected(&bridge).await;
    reach(&forwarder, 17, JourneyStatus::Sent).await;
    let id = format!("17-{:016x}", 11026981248852255124_u64);
    let receipt = json!({ "receipt_id": id, "resend": 0, "outcome": "done" }).to_string();
    rabbit.publish("", &rabbit.name("receipts"), vec![(receipt.into(), with_id("r"))]).await;
    reach(&forwarder, 17, JourneyStatus::Consumed).await;

    queue.subscribe(&inbound).handle(|_| async { Ok(()) }).await.unwrap();
    bridge.feed(rabbit.name("q"), &inbound).receipts_from(DEFAULT_GROUP).await.unwrap();
    let owed: Value = serde_json::from_slice(&rabbit.take("other", 1).await[0].data).unwrap();
    assert_eq!((&owed["receipt_id"], &owed["outcome"]), (&json!("r-1"), &json!("done")));

    bridge.collect_dead_letters(rabbit.name("dlq")).await.unwrap();
    queue.admin().resend(19, &by()).await.unwrap();
    let again = rabbit.take("aq", 1).await.remove(0);
    assert_eq!(again.data, b"\"rejected\"");
    assert_eq!(again.properties.message_id(), &Some("dead-1".into()));
}
