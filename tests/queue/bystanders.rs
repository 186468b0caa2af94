//! A message that kills its process, or whose row cannot be written, harms no other.

use crate::support::worker::{Script, Worker};
use crate::support::*;

#[tokio::test]
async fn bystanders_return_to_full_batches_once_the_poison_is_found() {
    const MOST_CALLS: u64 = 100;
    let (db, count) = (Db::new().await, sized(500, 2000));
    db.plant(count, "topic, payload", "'jobs', n").await;
    // The pause keeps single calls from clearing the suspects while a crash is being noticed.
    let script = Script { poison: Some(2), batch: Some(500), pause: ms(250), ..Script::new(4) };
    let mut worker = Worker::start(&db, &script);
    wait_for((count - 1, 1), async || {
        if worker.has_exited() {
            worker = Worker::start(&db, &script);
        }
        let (calls, done) = (db.effects().await.len() as u64, db.count("status = 2").await);
        assert!(calls <= MOST_CALLS, "{calls} calls have handled only {done} messages");
        (done, db.count("status = 3").await)
    })
    .await;

    assert_eq!(db.count("status = 3 AND payload = '2'").await, 1);
    let suspects = db.count("JSON_LENGTH(failures) >= 2").await;
    assert!(suspects > MOST_CALLS, "only {suspects} messages were in two crashes");
}

/// Each time that a long job starts, a new poison message arrives on `topic`.
async fn a_long_job_outlives_poison_on(topic: &str) {
    let db = Db::new().await;
    db.plant(1, "topic, payload", "'jobs', 0").await;
    let starts = async || db.number("SELECT COUNT(*) FROM effects WHERE grp = 'started'").await;
    let has_ended = async || db.count("id = 1 AND status > 1").await == 1;
    let mut crashes = 0;
    while !has_ended().await {
        // Each poison kills only one process, so that the test need not wait for them to die.
        let poison = crashes + 1;
        let script = Script {
            poison: Some(poison),
            slow: Some(0),
            pause: ms(3000),
            consumes_other: true,
            ..Script::new(4)
        };
        let mut worker = Worker::start(&db, &script);
        wait_for(true, async || starts().await > crashes || has_ended().await).await;
        db.plant(1, "topic, payload", &format!("'{topic}', {poison}")).await;
        wait_for(true, async || worker.has_exited() || has_ended().await).await;
        crashes += 1;
        assert!(crashes < 10, "the job is never left alone");
    }

    assert_eq!(db.count("id = 1 AND status = 2").await, 1, "{:?}", db.failures(1).await);
    assert!(starts().await >= 3, "the job met too few crashes to prove anything");
}

#[tokio::test]
async fn a_long_job_does_not_die_of_its_topics_poison_messages() {
    a_long_job_outlives_poison_on("jobs").await;
}

#[tokio::test]
async fn a_long_job_does_not_die_of_another_topics_poison_messages() {
    a_long_job_outlives_poison_on("other").await;
}

#[tokio::test]
async fn a_row_that_cannot_be_settled_holds_up_no_other_and_shows_in_health() {
    let db = Db::new().await;
    db.run(
        "CREATE TRIGGER refuse BEFORE UPDATE ON mq_message FOR EACH ROW
        IF NEW.id = 14 AND NEW.status = 2 THEN
            SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'refused by a trigger';
        END IF",
    )
    .await;
    db.plant(31, "topic, payload", "'jobs', n").await;
    let queue = db.queue().await;
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(31)).await;
    seen.reach(31).await;
    gate.cancel();
    db.wait_status(DONE, 30).await;

    send_range(&queue, 31..40).await;
    db.wait_status(DONE, 39).await;
    wait_for(true, async || {
        let Health { warnings, loops, .. } = queue.health().await;
        let errors = loops.into_iter().filter(|it| it.failing).filter_map(|it| it.last_error);
        errors.chain(warnings).any(|text| text.contains("refused by a trigger"))
    })
    .await;

    db.run("DROP TRIGGER refuse").await;
    db.wait_status(DONE, 40).await;
    assert_eq!(seen.sorted(), range(40));
    let is_clear = |health: Health| health.healthy && health.warnings.is_empty();
    wait_for(true, async || is_clear(queue.health().await)).await;
}

/// Deeper than the server's JSON functions go. Both a failure and an expiry add to this column.
#[tokio::test]
async fn rows_whose_failures_are_nested_too_deep_hold_up_no_other() {
    let db = Db::new().await;
    let values = "'jobs', n, IF(n = 20, '2020-01-01', NULL),
        IF(n IN (10, 20), CONCAT(REPEAT('[', 200), REPEAT(']', 200)), NULL)";
    db.plant(32, "topic, payload, expires_at, failures", values).await;
    let handler = |message: Message<u64>| async move {
        if message.payload == 10 { Err(Failure::permanent("hopeless")) } else { Ok(()) }
    };
    db.queue().await.subscribe(&JOBS).concurrency(32).handle(handler).await.unwrap();
    db.wait_status(DONE, 30).await;
}
