//! What an earlier release stored opens whole, and is finished.

use reliable_mq::admin::{By, Filter, Status};

use crate::support::*;

const VERSION_1: &str = include_str!("../fixtures/schema-1.sql");
const ORDERS: Topic<String> = Topic::new("orders");
const LEDGER: Topic<String> = Topic::new("ledger");
const BULK: Topic<String> = Topic::new("bulk");
const TICKS: Topic<String> = Topic::new("ticks");

async fn payloads(subscription: SubscribeBuilder<String>) -> Log<String> {
    let (seen, log) = Log::pair();
    subscription.handle(|message| async move { log.push(message.payload) }).await.unwrap();
    seen
}

/// Fails on a change to `init.sql` that comes without a migration.
#[tokio::test]
async fn each_migrated_version_has_the_tables_of_a_new_database() {
    let mut definitions = Vec::new();
    let version_2 = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/schema-2.sql");
    for dump in ["DO 0", VERSION_1, &std::fs::read_to_string(version_2).unwrap()] {
        let (db, mut tables) = (Db::restored(dump).await, Vec::new());
        for table in db.texts("SHOW TABLES LIKE 'mq%'", 0).await {
            let definition = db.texts(format!("SHOW CREATE TABLE {table}"), 1).await.concat();
            // Without a file for each table, MySQL names the tablespace of one that was altered.
            let definition = definition.replace(" /*!50100 TABLESPACE `innodb_system` */", "");
            let words = definition.split(' ').filter(|word| !word.starts_with("AUTO_INCREMENT="));
            tables.push(words.collect::<Vec<_>>().join(" "));
        }
        definitions.push(tables);
    }
    assert!(definitions[0].iter().any(|table| table.contains("by_lane")));
    assert_eq!(definitions[0], definitions[1]);
    assert_eq!(definitions[0], definitions[2]);
}

#[tokio::test]
async fn every_message_of_version_1_is_finished() {
    let db = Db::restored(VERSION_1).await;
    let queue = db.queue_with(|config| config.stuck_timeout = ms(3000)).await;
    let (admin, by) = (queue.admin(), By::new("test", "a test"));
    let done = admin.find_by_key("order:1").await.unwrap().remove(0);
    assert_eq!((&*done.headers["tenant"], done.groups.len()), ("acme", 2));
    assert_eq!(admin.audit_log(None, 10).await.unwrap().len(), 2);

    let (called, call) = Log::pair();
    let on_dead = |dead: DeadLetter| async move { call.push((dead.id, dead.reason)) };
    let points = payloads(queue.subscribe(&ORDERS).group("points").on_dead_letter(on_dead)).await;
    let email = payloads(queue.subscribe(&ORDERS).group("email")).await;
    let ledger = payloads(queue.subscribe(&LEDGER)).await;
    let bulk = payloads(queue.subscribe(&BULK)).await;
    let ticks = payloads(queue.subscribe(&TICKS)).await;

    // Left: the delayed, the paused, the one behind a dead letter, and one of the bridge's.
    db.wait_count("status < 2 OR callbacks_left > 0", 4).await;
    let large = "x".repeat(8200);
    assert_eq!(email.sorted(), ["high", "low", "new", &large]);
    assert_eq!(points.sorted(), ["high", "low", "new", "retrying", "running", "suspect", &large]);
    assert_eq!(called.sorted(), [4, 16].map(|id| (id, "no such account".to_owned())));
    assert_eq!((bulk.all(), ticks.len()), (vec!["brief".to_owned(); 20], 0));
    assert!(db.failures(53).await[0].starts_with("expired"));

    let mut tx = queue.begin().await.unwrap();
    let again = queue.send(&mut tx, &ORDERS, &String::new()).dedup_key("order:1").await.unwrap();
    assert_eq!((again.id, again.duplicate), (1, true));
    let moved = queue.reschedule(&mut tx, &ORDERS, "timer").delay(ms(1)).await.unwrap();
    assert_eq!(moved, Amended::InTime);
    tx.commit().await.unwrap();
    admin.resume("ticks", None, &by).await.unwrap();
    for topic in ["orders", "ledger"] {
        admin.resend(Filter::new().topic(topic).status(Status::Dead), &by).await.unwrap();
    }

    db.wait_count("topic IN ('orders', 'ledger', 'bulk', 'ticks') AND status IN (0, 1, 3)", 0)
        .await;
    assert_eq!(
        db.numbers("SELECT id FROM mq_message WHERE status = 4 ORDER BY id").await,
        [3, 9, 53]
    );
    assert_eq!((email.len(), points.len(), ticks.all()), (5, 11, vec!["paused".to_owned()]));
    let mut by_key = ledger.all();
    by_key.sort_by_key(|payload| payload.chars().next());
    assert_eq!(by_key, ["a1", "a2", "b1", "b2", "b3", "c2"]);

    #[cfg(feature = "cron")]
    {
        let nightly = queue.schedule("nightly", &TICKS, &"tick".to_owned());
        nightly.cron("30 2 * * *", "Europe/Berlin").await.unwrap();
        assert_eq!(ticks.take(2).await[1], "tick");
    }
}
