//! This release on the schema of a later one, as in a rolling deploy.

use crate::support::*;

#[tokio::test]
async fn a_later_schema_is_used_only_if_it_admits_this_release() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    for table in ["mq_origin", "mq_parcel"] {
        db.run(format!("ALTER TABLE {table} ADD later INT NULL")).await;
    }
    db.run("ALTER TABLE mq_schema ADD usable_from INT UNSIGNED NULL").await;
    db.run("INSERT INTO mq_schema (version, usable_from) VALUES (3, 2)").await;
    migrate(&db.pool).await.unwrap();
    let bridge = rabbit.bridge(&db.queue().await).await;
    bridge.collect_dead_letters(rabbit.name("dlq")).await.unwrap();
    connected(&bridge).await;
    rabbit.publish("", &rabbit.name("dlq"), vec![(b"7".to_vec(), with_id("7"))]).await;
    db.wait_status(DEAD, 1).await;

    db.run("INSERT INTO mq_schema (version, usable_from) VALUES (4, 3)").await;
    let error = migrate(&db.pool).await.unwrap_err();
    assert!(matches!(&error, Error::Unsupported(text) if text.contains("version 4")), "{error}");
}
