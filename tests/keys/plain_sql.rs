//! Deduplication for a sender that only inserts its row.

use futures_util::future::join_all;
use reliable_mq::admin::FailureKind;

use crate::support::*;
use crate::{admitted, by, record_paused, run_statement, settled};

fn keyed(n: u64, key: &str) -> Outgoing<u64> {
    Outgoing::new(&n).dedup_key(key)
}

#[tokio::test]
async fn a_duplicate_is_closed_with_the_reason_for_every_group_and_can_be_resent() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    let a = record(queue.subscribe(&JOBS).group("a")).await;
    let b = record(queue.subscribe(&JOBS).group("b")).await;
    let insert = "INSERT INTO mq_message (topic, payload, dedup_key) VALUES";
    db.run(format!("{insert} ('jobs', '1', 'k'), ('jobs', '2', 'k'), ('jobs', '3', X'ff00')"))
        .await;
    settled(&db).await;
    db.run(format!("{insert} ('jobs', '4', 'k'), ('jobs', '5', ''), ('jobs', '6', '')")).await;
    settled(&db).await;
    assert_eq!([a.sorted(), b.sorted()], [[1, 3, 5, 6]; 2]);

    let duplicate = queue.admin().message(4).await.unwrap().unwrap().groups.remove(0);
    assert!(duplicate.is_duplicate());
    let reason = &duplicate.failures[0];
    assert_eq!((reason.kind, &*reason.error), (FailureKind::Duplicate, "a duplicate of message 1"));
    queue.admin().resend(4, &by()).await.unwrap();
    wait_for(vec![1, 3, 4, 5, 6], async || b.sorted()).await;
}

#[tokio::test]
async fn a_key_holds_between_sql_and_rust_in_either_order() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let mut seen = None;
    // First with no router, which leaves the row of plain SQL as it was inserted.
    for n in [0, 10] {
        let first = run_statement(&db.pool, &queue, keyed(n, &format!("sql {n}"))).await;
        let second = send_all(&queue, [keyed(n + 1, &format!("sql {n}"))]).await[0];
        assert_eq!((second.id, second.duplicate), (first, true));
        send_all(&queue, [keyed(n + 2, &format!("rust {n}"))]).await;
        run_statement(&db.pool, &queue, keyed(n + 3, &format!("rust {n}"))).await;
        if seen.is_none() {
            seen = Some(record(queue.subscribe(&JOBS)).await);
        }
    }
    settled(&db).await;
    assert_eq!(seen.unwrap().sorted(), [0, 2, 10, 12]);
}

#[tokio::test]
async fn an_admitted_message_keeps_its_delay_priority_tenant_and_order() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let messages = || {
        [
            keyed(0, "delayed").delay(HOUR),
            keyed(1, "high").priority(Priority::High),
            keyed(2, "tenant").tenant("acme"),
            keyed(3, "all").tenant("acme").priority(Priority::Low).delay(ms(50)),
        ]
    };
    for message in messages().into_iter().chain(messages()) {
        run_statement(&db.pool, &queue, message).await;
    }
    // Every other message of the ordering key has a deduplication key, and is sent twice.
    for n in 10..30 {
        let plain = || Outgoing::new(&n).ordering_key("line");
        for _ in 0..=n % 2 {
            let message = if n % 2 == 0 { plain() } else { plain().dedup_key(n.to_string()) };
            run_statement(&db.pool, &queue, message).await;
        }
    }
    let seen = record(queue.subscribe(&JOBS)).await;
    db.wait_status(DONE, 23).await;
    settled(&db).await;
    let (mut loose, ordered): (Vec<u64>, Vec<u64>) = seen.all().iter().partition(|n| **n < 10);
    loose.sort_unstable();
    assert_eq!((loose, ordered), (vec![1, 2, 3], Vec::from_iter(10..30)));
    assert_eq!(db.numbers("SELECT id FROM mq_message WHERE status = 0").await, [1]);
}

#[tokio::test]
async fn the_router_passes_over_a_key_that_an_open_transaction_has() {
    let db = Db::new().await;
    let sender = db.queue().await;
    let (mut commits, mut rolls_back) =
        (sender.begin().await.unwrap(), sender.begin().await.unwrap());
    sender.send_all(&mut commits, &JOBS, [keyed(0, "a")]).await.unwrap();
    sender.send_all(&mut rolls_back, &JOBS, [keyed(1, "b")]).await.unwrap();
    let messages = [
        keyed(2, "a"),
        keyed(3, "b").ordering_key("line"),
        Outgoing::new(&4).ordering_key("line"),
        keyed(5, "c"),
        keyed(6, "d").ordering_key("another"),
    ];
    for message in messages {
        run_statement(&db.pool, &sender, message).await;
    }
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;
    db.wait_status(DONE, 2).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.sorted(), [5, 6]);
    let loops = queue.health().await.loops;
    assert!(loops.iter().all(|it| it.last_error_at.is_none()), "{loops:?}");

    commits.commit().await.unwrap();
    rolls_back.rollback().await.unwrap();
    settled(&db).await;
    assert_eq!(Vec::from_iter(seen.all().into_iter().filter(|n| (1..5).contains(n))), [3, 4]);
    assert_eq!(seen.sorted(), [0, 3, 4, 5, 6]);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_senders_of_both_kinds_deliver_each_key_once() {
    let db = Db::new().await;
    let queues = [db.queue().await, db.queue().await];
    let logs = join_all(queues.iter().map(|queue| record(queue.subscribe(&JOBS)))).await;
    let race = async |racer: usize| {
        for key in 0..60 {
            let (queue, message) = (&queues[racer % 2], keyed(key, &key.to_string()));
            match racer {
                0..3 => drop(run_statement(&db.pool, queue, message).await),
                _ => drop(send_all(queue, [message]).await),
            }
        }
    };
    join_all((0..5).map(race)).await;
    settled(&db).await;
    let mut all = [logs[0].all(), logs[1].all()].concat();
    all.sort_unstable();
    assert_eq!(all, range(60));
}

#[tokio::test]
async fn a_cancel_by_key_reaches_what_the_router_has_not_seen() {
    let db = Db::new().await;
    let queue = db.queue().await;
    for n in 0..2 {
        run_statement(&db.pool, &queue, keyed(n, "timer").delay(HOUR)).await;
    }
    let mut tx = queue.begin().await.unwrap();
    let moved = queue.reschedule(&mut tx, &JOBS, "timer").delay(2 * HOUR).await.unwrap();
    let cancelled = queue.cancel(&mut tx, &JOBS, "timer").await.unwrap();
    assert_eq!([moved, cancelled], [Amended::InTime; 2]);
    assert!(!queue.send_all(&mut tx, &JOBS, [keyed(2, "timer")]).await.unwrap()[0].duplicate);
    tx.commit().await.unwrap();
    record(queue.subscribe(&JOBS)).await;
    settled(&db).await;
    assert_eq!(db.numbers("SELECT status FROM mq_message ORDER BY id").await, [4, 4, 2]);
}

#[tokio::test]
async fn closing_one_groups_backlog_gives_the_others_no_duplicate() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    for message in [keyed(0, "k"), keyed(1, "k"), keyed(2, "k").ordering_key("line")] {
        run_statement(&db.pool, &queue, message).await;
    }
    let outcome = queue
        .admin()
        .close(admin::Filter::new().group("a").status(admin::Status::Pending), &by())
        .await
        .unwrap();
    assert_eq!(outcome.changed, 1, "{outcome:?}");
    let seen = record(queue.subscribe(&JOBS).group("b")).await;
    settled(&db).await;
    assert_eq!(seen.len(), 1);
    assert!(send_all(&queue, [keyed(3, "k")]).await[0].duplicate);
}

#[tokio::test]
async fn a_word_that_is_no_dedup_until_is_refused_in_every_sql_mode() {
    let db = Db::new().await;
    let insert = "INSERT INTO mq_message (topic, payload, dedup_key, dedup_until) VALUES ('jobs', '0', 'k', 'done')";
    for pool in [db.pool.clone(), db.pool_after("SET sql_mode = ''")] {
        assert!(pool.execute(insert).await.unwrap_err().to_string().contains("dedup_until"));
    }
}

#[tokio::test]
async fn keys_that_plain_sql_set_in_schema_1_deduplicate_nothing() {
    let db = Db::empty().await;
    db.run(include_str!("../fixtures/schema-1.sql")).await;
    db.run(
        "INSERT INTO mq_message (topic, payload, dedup_key, ordering_key)
        VALUES ('old', '0', 'k', NULL), ('old', '1', 'k', NULL), ('old', '2', 'k', 'a'), ('old', '3', 'k', 'a')",
    )
    .await;
    db.upgrade().await;
    let seen = record(db.queue().await.subscribe(&Topic::new("old"))).await;
    wait_for(range(4), async || seen.sorted()).await;
}

/// Release 0.1 can send while the tables are upgraded.
#[tokio::test]
async fn a_row_whose_sender_took_its_key_is_no_duplicate_of_itself() {
    let db = Db::new().await;
    db.run(
        "INSERT INTO mq_message (topic, payload, dedup_key) VALUES ('jobs', '1', 'k'), ('jobs', '2', 'k');
        INSERT INTO mq_dedup VALUES ('jobs', 'k', 2)",
    )
    .await;
    let seen = record(db.queue().await.subscribe(&JOBS)).await;
    admitted(&db).await;
    settled(&db).await;
    assert_eq!(seen.all(), [2]);
}

#[tokio::test]
async fn an_expiry_that_is_no_date_frees_no_key() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record_paused(&queue).await;
    let insert = "INSERT INTO mq_message (topic, payload, dedup_key, dedup_until, expires_at)
        VALUES ('jobs', '0', 's', 'started', ''), ('jobs', '1', 'f', 'finished', '')";
    let lax = db.pool_after("SET sql_mode = ''");
    for _ in 0..2 {
        lax.execute(insert).await.unwrap();
        admitted(&db).await;
    }
    queue.admin().resume("jobs", None, &by()).await.unwrap();
    settled(&db).await;
    assert_eq!(seen.sorted(), [0, 1]);
}
