//! The tables are replaced, or a group is removed, under a running bridge.

use JourneyStatus::{Consumed, Dead};

use crate::receipts::{receiver, sender};
use crate::support::*;

async fn empty_tables(db: &Db) {
    for table in db.texts("SHOW TABLES LIKE 'mq\\_%'", 0).await {
        if table != "mq_schema" {
            db.run(format!("TRUNCATE TABLE {table}")).await;
        }
    }
}

#[tokio::test]
async fn a_message_of_a_new_database_is_the_same_before_and_after_a_restart() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let old = db.queue_with(|config| config.stuck_timeout = ms(1500)).await;
    let forwarder = sender(&rabbit, &old, |receipts| receipts).await;
    empty_tables(&db).await;
    let id = send(&old, 7).await;
    reach(&forwarder, id, JourneyStatus::Sent).await;
    old.shutdown().await;

    sender(&rabbit, &db.queue().await, |receipts| receipts).await.resend(id, &by()).await.unwrap();
    let both = rabbit.take("q", 2).await;
    for name in ["mq-origin", "mq-send-id"] {
        assert_eq!(header(&both[0], name).unwrap(), header(&both[1], name).unwrap());
    }
}

#[tokio::test]
async fn a_feed_waits_for_its_reporting_group_and_reports_under_the_new_databases_name() {
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let (sending, feeding) = (from.queue().await, to.queue().await);
    let forwarder = sender(&rabbit, &sending, |receipts| receipts).await;
    let bridge = receiver(&rabbit, &feeding).await;
    connected(&bridge).await;
    empty_tables(&to).await;
    let id = send(&sending, 7).await;
    wait_problem(&bridge, "group \"points\" is not registered").await;
    assert_eq!(to.count("topic = 'jobs'").await, 0);

    record(to.queue().await.subscribe(&JOBS).group("points")).await;
    reach(&forwarder, id, Consumed).await;
    let origin = to.texts("SELECT name FROM mq_origin", 0).await.remove(0);
    let outcomes = from.texts("SELECT outcomes FROM mq_journey", 0).await.remove(0);
    assert!(outcomes.contains(&format!("{origin}/jobs/points")), "{outcomes}");
}

#[tokio::test]
async fn a_delivery_whose_reporting_group_was_removed_is_stored_and_reported_dead() {
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let (sending, receiving) = (from.queue().await, to.queue().await);
    let forwarder = sender(&rabbit, &sending, |receipts| receipts).await;
    let others = record(receiving.subscribe(&JOBS).group("bystander")).await;
    receiver(&rabbit, &receiving).await;
    receiving.admin().remove_group("jobs", "points", true, &by()).await.unwrap();

    let journey = reach(&forwarder, send(&sending, 7).await, Dead).await;
    assert_eq!(journey.reason.unwrap(), "the consumer has removed its group \"points\"");
    assert_eq!(others.take(1).await, [7]);
}
