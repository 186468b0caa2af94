use reliable_mq::admin::{By, Filter, Status};

use crate::admin_looking::picky;
use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

pub(crate) fn by() -> By {
    By::new("on-call", "it's \"fixed\" 😀")
}

#[tokio::test]
async fn each_status_allows_only_its_own_changes() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["g"]).await.unwrap();
    let admin = queue.admin();
    for (action, after) in
        [("resend", [0, 1, 2, 0, 0]), ("close", [4, 1, 2, 4, 4]), ("replay", [0, 1, 0, 3, 4])]
    {
        db.run("DELETE FROM mq_message").await;
        db.plant(5, "id, topic, payload, group_id, status", "n + 1, 'jobs', n, 1, n").await;
        for (id, status) in (1..).zip(after) {
            let result = match action {
                "resend" => admin.resend(id, &by()).await,
                "close" => admin.close(id, &by()).await,
                _ => admin.replay(Filter::from(id).group("g"), &by()).await,
            };
            match status == id - 1 {
                true => {
                    assert!(matches!(result, Err(Error::Refused(_))), "{action} {id}: {result:?}")
                }
                false => assert_eq!(result.unwrap().changed, 1),
            }
        }
        assert_eq!(db.numbers("SELECT status FROM mq_message ORDER BY id").await, after);
    }
    assert!(matches!(admin.resend(99, &by()).await, Err(Error::NotFound(_))));
    assert!(matches!(
        admin.close(Filter::new().status(Status::Done), &by()).await,
        Err(Error::Refused(_))
    ));
    assert!(matches!(
        admin.replay(Filter::new().topic("jobs"), &by()).await,
        Err(Error::InvalidInput(_))
    ));
    assert!(matches!(admin.close(1, &By::new("", "")).await, Err(Error::InvalidInput(_))));
    assert_eq!(admin.audit_log(None, 100).await.unwrap().len(), 5);
}

#[tokio::test]
async fn a_bulk_resend_counts_first_goes_in_batches_ends_and_is_audited() {
    let db = Db::new().await;
    let (queue, (runs, log)) = (db.queue().await, Log::pair());
    let handler = |message: Message<u64>| async move {
        log.push(message.retry_count).and(Err("still broken".into()))
    };
    queue.subscribe(&JOBS).concurrency(8).max_retries(1).handle(handler).await.unwrap();
    send_range(&queue, 0..1200).await;
    db.wait_status(DEAD, 1200).await;
    runs.take(2400).await;

    let (admin, mut steps) = (queue.admin(), Vec::new());
    let dead = Filter::new().topic("jobs");
    assert_eq!(admin.resend(dead.clone(), &by()).dry_run().await.unwrap().changed, 1200);
    assert_eq!(
        (db.count("status = 3").await, admin.audit_log(None, 9).await.unwrap().len()),
        (1200, 0)
    );

    // They die again while it runs, and are not resent a second time.
    admin.resend(dead, &by()).on_progress(|outcome| steps.push(outcome.changed)).await.unwrap();
    assert_eq!(steps, [500, 1000, 1200]);
    runs.reach(2400).await;
    db.wait_status(DEAD, 1200).await;
    assert_eq!(runs.sorted(), [[0; 1200], [1; 1200]].concat());

    let entry = admin.audit_log(None, 9).await.unwrap().remove(0);
    assert_eq!(
        (&*entry.who, &*entry.why, &*entry.action),
        ("on-call", "it's \"fixed\" 😀", "resend")
    );
    assert_eq!((&*entry.target, entry.messages), (r#"status="dead" topic="jobs""#, 1200));
}

#[tokio::test]
async fn closing_cancels_a_pending_message_and_it_can_be_resent() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (admin, id) = (queue.admin(), send(&queue, 1).await);
    admin.close(id, &by()).await.unwrap();
    let seen = record(queue.subscribe(&JOBS)).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.len(), 0);
    assert_eq!(db.failures(id).await, ["closed by on-call: it's \"fixed\" 😀"]);
    admin.resend(id, &by()).await.unwrap();
    assert_eq!(seen.take(1).await, [1]);
}

#[tokio::test]
async fn a_change_to_one_group_spares_the_others_even_before_routing() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["a", "b", "c"]).await.unwrap();
    let ordered = |n: u64| Outgoing::new(&n).ordering_key("k");
    let ids =
        send_all(&queue, [Outgoing::new(&0), ordered(1), ordered(2), Outgoing::new(&3)]).await;
    let admin = queue.admin();
    admin.close(ids[3].id, &by()).await.unwrap();
    admin.close(Filter::new().group("b").status(Status::Pending), &by()).await.unwrap();
    admin.resend(Filter::from(ids[3].id).group("b"), &by()).await.unwrap();

    let mut logs = Vec::new();
    for group in ["a", "b", "c"] {
        logs.push(record(queue.subscribe(&JOBS).group(group)).await);
    }
    db.wait_count("status < 2", 0).await;
    assert_eq!(
        logs.iter().map(Log::sorted).collect::<Vec<_>>(),
        [vec![0, 1, 2], vec![3], vec![0, 1, 2]]
    );

    logs[2].take(3).await;
    assert_eq!(
        admin.replay(Filter::new().topic("jobs").group("c"), &by()).await.unwrap().changed,
        3
    );
    logs[2].reach(3).await;
    db.wait_count("status < 2", 0).await;
    assert_eq!(logs.iter().map(Log::len).collect::<Vec<_>>(), [3, 1, 3]);
}

#[tokio::test]
async fn closing_a_dead_letter_frees_its_key_and_a_locked_row_is_skipped() {
    let db = Db::new().await;
    let queue = db.queue().await;
    picky(queue.subscribe(&JOBS)).await;
    send_all(
        &queue,
        [(0, "a"), (1, "a"), (3, "b"), (4, "b")]
            .map(|(n, key)| Outgoing::new(&n).ordering_key(key)),
    )
    .await;
    db.wait_status(DEAD, 2).await;
    let mut locker = db.pool.begin().await.unwrap();
    locker.execute("SELECT id FROM mq_message WHERE id = 3 AND copy = 0 FOR UPDATE").await.unwrap();

    let outcome = queue.admin().close(Filter::new(), &by()).await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped), (1, 1));
    wait_for(vec![4, 2, 3, 0], async || {
        db.numbers("SELECT status FROM mq_message ORDER BY id").await
    })
    .await;
}

#[tokio::test]
async fn bulk_changes_keep_the_order_of_a_key() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let admin = queue.admin();
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(30)).await;
    admin.pause("jobs", None, &by()).await.unwrap();
    send_all(&queue, (0..1200).map(|n| Outgoing::new(&n).ordering_key((n % 30).to_string()))).await;
    db.wait_count("holds_key = 1", 30).await;

    let outcome = admin.close(Filter::new().status(Status::Pending), &by()).await.unwrap();
    assert_eq!((outcome.changed, db.count("status = 4").await), (1200, 1200));

    gate.cancel();
    admin.resume("jobs", None, &by()).await.unwrap();
    admin.resend(Filter::new().status(Status::Closed), &by()).await.unwrap();
    let mut runs = seen.take(1200).await;
    runs.sort_by_key(|n| n % 30);
    assert!(runs.chunks(40).all(|key| key.is_sorted()), "{runs:?}");
}

#[tokio::test]
async fn resent_messages_keep_their_order_if_only_some_had_been_in_line() {
    let db = Db::new().await;
    let (consumer, queue) = (db.queue().await, db.queue().await);
    let (admin, keyed) = (queue.admin(), |n| Outgoing::new(&n).ordering_key("k"));
    db.run("INSERT INTO mq_paused_topic VALUES ('jobs')").await;
    let _unused = record(consumer.subscribe(&JOBS)).await;
    send_all(&queue, (0..3).map(keyed)).await;
    db.wait_count("group_id > 0", 3).await;
    admin.close(Filter::new().status(Status::Pending), &by()).await.unwrap();
    db.wait_count("state = 23", 3).await;
    consumer.shutdown().await;
    send_all(&queue, (3..6).map(keyed)).await;
    admin.resend(Filter::new().status(Status::Closed), &by()).await.unwrap();
    admin.resume("jobs", None, &by()).await.unwrap();

    // The lock keeps the first three out of line while the router meets the others.
    let mut lock = db.pool.begin().await.unwrap();
    let first = "SELECT 1 FROM mq_message WHERE id = 1 AND copy = 0 FOR UPDATE";
    sqlx::query(first).execute(&mut *lock).await.unwrap();
    let seen = record(queue.subscribe(&JOBS)).await;
    db.wait_count("group_id > 0", 6).await;
    assert_eq!(db.count("state = 4").await, 6);
    lock.rollback().await.unwrap();
    assert_eq!(seen.take(6).await, range(6));
}

#[tokio::test]
async fn closing_a_new_message_for_one_group_keeps_its_place_in_the_other_groups() {
    let db = Db::new().await;
    let (queue, keyed) = (db.queue().await, |n| Outgoing::new(&n).ordering_key("k"));
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    send_all(&queue, (0..4).map(keyed)).await;
    queue.admin().close(Filter::from(3).group("a"), &by()).await.unwrap();

    // The lock keeps the earlier ones in no group while the router meets the third.
    let mut lock = db.pool.begin().await.unwrap();
    let first = "SELECT 1 FROM mq_message WHERE id = 1 AND copy = 0 FOR UPDATE";
    sqlx::query(first).execute(&mut *lock).await.unwrap();
    let b = record(queue.subscribe(&JOBS).group("b")).await;
    send_all(&queue, [Outgoing::new(&9).ordering_key("other")]).await;
    assert_eq!(b.take(1).await, [9]);
    lock.rollback().await.unwrap();
    let a = record(queue.subscribe(&JOBS).group("a")).await;
    assert_eq!(b.take(4).await, range(4));
    let of_the_key = a.take(4).await.into_iter().filter(|n| *n != 9);
    assert_eq!(Vec::from_iter(of_the_key), [0, 1, 3]);
}

#[tokio::test]
async fn a_change_whose_reply_is_lost_is_not_made_twice() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let (queue, operator) = (db.queue().await, db.queue_on(proxy.pool.clone(), |_| ()).await);
    let seen = record(queue.subscribe(&JOBS)).await;
    let id = send(&queue, 1).await;
    db.wait_status(DONE, 1).await;

    operator.shutdown().await;
    let mut after_audit = false;
    proxy.rule(move |sql| {
        std::mem::replace(&mut after_audit, sql.contains("INTO mq_audit"))
            .then_some(Fault::LoseReply)
    });
    let result = operator.admin().replay(Filter::from(id).group(DEFAULT_GROUP), &by()).await;
    assert!(matches!(result, Err(Error::CommitUnknown(_))), "{result:?}");
    db.wait_status(DONE, 1).await;
    assert_eq!(seen.all(), [1, 1]);
}

#[tokio::test]
async fn a_dry_run_stops_counting_at_its_cap() {
    let db = Db::new().await;
    let admin = db.queue().await.admin();
    db.plant(120_000, "topic, payload", "IF(n < 700, 'few', 'many'), ''").await;
    let pending = |topic: &str| Filter::new().topic(topic).status(Status::Pending);

    let few = admin.close(pending("few"), &by()).dry_run().await.unwrap();
    assert_eq!((few.changed, few.capped), (700, false));
    let many = admin.close(pending("many"), &by()).dry_run().await.unwrap();
    assert_eq!((many.changed, many.capped), (100_000, true));
    assert_eq!(serde_json::to_value(many).unwrap()["capped"], true);
}
