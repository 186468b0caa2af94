//! `debounce`.

use reliable_mq::admin::FailureKind;

use crate::support::*;
use crate::{admitted, by, record_paused, run_statement, settled};

fn edit(n: u64, quiet: Duration) -> Outgoing<u64> {
    Outgoing::new(&n).debounce("k", quiet)
}

async fn pending(db: &Db) -> Vec<u64> {
    db.numbers("SELECT DISTINCT payload FROM mq_message WHERE status = 0 ORDER BY 1").await
}

#[tokio::test]
async fn a_burst_runs_once_in_each_group_with_its_last_payload() {
    for ordered in [false, true] {
        let db = Db::new().await;
        let queue = db.queue().await;
        queue.declare(&JOBS, ["a", "b"]).await.unwrap();
        let a = record(queue.subscribe(&JOBS).group("a")).await;
        let b = record(queue.subscribe(&JOBS).group("b")).await;
        let edit =
            |n, quiet| if ordered { edit(n, quiet).ordering_key("k") } else { edit(n, quiet) };
        let other = Outgoing::new(&9).debounce("another", ms(1));
        let sent = send_all(&queue, [edit(0, HOUR), edit(1, HOUR), other]).await;
        assert!(sent.iter().all(|sent| !sent.duplicate));
        admitted(&db).await;
        let by_sql = run_statement(&db.pool, &queue, edit(2, HOUR)).await;
        admitted(&db).await;
        send_all(&queue, [edit(3, ms(50))]).await;
        db.wait_count("state < 20", 0).await;
        assert_eq!([a.sorted(), b.sorted()], [[3, 9]; 2]);

        for group in queue.admin().message(sent[1].id).await.unwrap().unwrap().groups {
            let (reason, text) = (&group.failures[0], format!("superseded by message {by_sql}"));
            assert!(group.is_superseded() && !group.is_duplicate());
            assert_eq!((reason.kind, &reason.error), (FailureKind::Superseded, &text));
        }
        assert_eq!(db.number("SELECT COUNT(*) FROM mq_dedup").await, 0);
    }
}

#[tokio::test]
async fn max_wait_counts_from_the_first_send_of_a_burst() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;
    send_all(&queue, [edit(0, HOUR).max_wait(2 * HOUR)]).await;
    admitted(&db).await;
    run_statement(&db.pool, &queue, edit(1, 3 * HOUR).max_wait(4 * HOUR)).await;
    admitted(&db).await;
    let wait = "SELECT TIMESTAMPDIFF(SECOND, (SELECT MIN(created_at) FROM mq_message), execute_at)
        FROM mq_message WHERE status = 0";
    assert_eq!(db.numbers(wait).await, [7200]);

    // The key is never quiet, and is run all the same.
    let mut sent = 1;
    while seen.len() < 3 {
        sent += 1;
        send_all(&queue, [edit(sent, HOUR).max_wait(ms(100))]).await;
    }
    wait_for(Some(sent), async || seen.all().pop()).await;
}

#[tokio::test]
async fn senders_do_not_wait_and_one_that_commits_late_is_followed_by_a_run() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(4)).await;
    let (mut first, mut second) = (queue.begin().await.unwrap(), db.pool.begin().await.unwrap());
    queue.send(&mut first, &JOBS, &0).debounce("k", ms(1)).await.unwrap();
    in_time(queue.send(&mut second, &JOBS, &1).debounce("k", ms(1))).await.unwrap();
    in_time(send_all(&queue, [edit(2, ms(1))])).await;
    assert_eq!(seen.take(1).await, [2]);

    // While the handler runs.
    first.commit().await.unwrap();
    assert_eq!(seen.take(1).await, [0]);
    gate.cancel();

    // A later send that has yet to start covers it.
    send_all(&queue, [edit(3, HOUR)]).await;
    admitted(&db).await;
    second.commit().await.unwrap();
    settled(&db).await;
    assert_eq!((pending(&db).await, seen.len()), (vec![3], 0));
}

#[tokio::test]
async fn a_message_that_fell_due_keeps_its_place_in_a_backlog() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record_paused(&queue).await;
    send_all(&queue, [edit(0, Duration::ZERO)]).await;
    admitted(&db).await;
    send_all(&queue, [edit(1, HOUR)]).await;
    admitted(&db).await;
    queue.admin().resume("jobs", None, &by()).await.unwrap();
    settled(&db).await;
    assert_eq!((seen.all(), pending(&db).await), (vec![0], vec![1]));
}

#[tokio::test]
async fn a_flood_that_no_consumer_saw_runs_once_and_lets_other_keys_by() {
    let db = Db::new().await;
    let queue = db.queue().await;
    db.plant(2500, "topic, payload, dedup_key, dedup_until", "'jobs', n, 'k', 'quiet'").await;
    db.plant(20, "topic, payload, dedup_key, dedup_until", "'jobs', 5000 + n, n, 'quiet'").await;
    let seen = record(queue.subscribe(&JOBS)).await;
    settled(&db).await;
    assert_eq!(seen.sorted(), Vec::from_iter([2499].into_iter().chain(5000..5020)));
    assert_eq!(seen.all().pop(), Some(2499));
}

#[tokio::test]
async fn a_cancel_ends_the_burst_and_spares_a_later_send() {
    let db = Db::new().await;
    let queue = db.queue().await;
    record(queue.subscribe(&JOBS)).await;
    for commits in [true, false] {
        db.run("DELETE FROM mq_message; DELETE FROM mq_dedup").await;
        let mut late = queue.begin().await.unwrap();
        queue.send(&mut late, &JOBS, &0).debounce("k", HOUR).await.unwrap();
        send_all(&queue, [edit(1, HOUR)]).await;
        let Some(id) = db.numbers("SELECT id FROM mq_message").await.pop() else { panic!() };
        admitted(&db).await;
        let mut tx = queue.begin().await.unwrap();
        assert_eq!(queue.cancel(&mut tx, &JOBS, Which::Id(id)).await.unwrap(), Amended::InTime);
        late.commit().await.unwrap();
        admitted(&db).await;
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
        assert_eq!(pending(&db).await, if commits { vec![0] } else { vec![0, 1] });
    }
}

#[tokio::test]
async fn a_cancel_by_key_waits_for_no_open_sender_of_that_key() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_all(&queue, [edit(0, HOUR), edit(1, HOUR)]).await;
    let (mut open, mut tx) = (queue.begin().await.unwrap(), queue.begin().await.unwrap());
    queue.send_all(&mut open, &JOBS, [edit(2, HOUR)]).await.unwrap();
    queue.send_all(&mut tx, &JOBS, [edit(3, HOUR)]).await.unwrap();
    assert_eq!(queue.cancel(&mut tx, &JOBS, "k").await.unwrap(), Amended::InTime);
    tx.commit().await.unwrap();
    open.commit().await.unwrap();
    assert_eq!(pending(&db).await, [2]);
}

#[tokio::test]
async fn a_key_that_deduplicates_does_not_swallow_a_debounced_send() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;
    send_all(&queue, [Outgoing::new(&0).dedup_key("k"), edit(1, ms(1))]).await;
    settled(&db).await;
    db.wait_status(DONE, 2).await;
    assert!(send_all(&queue, [Outgoing::new(&2).dedup_key("k")]).await[0].duplicate);
    assert_eq!(seen.sorted(), [0, 1]);
}

#[tokio::test]
async fn a_cancel_by_key_reaches_ordered_sends_that_the_router_has_not_seen() {
    // The key's own line is searched however long the backlog. Any other, among the first of the topic.
    for (line, backlog) in [("k", 2000), ("another", 10)] {
        let db = Db::new().await;
        let queue = db.queue().await;
        record(queue.subscribe(&JOBS)).await;
        send_all(&queue, [edit(0, HOUR).ordering_key(line)]).await;
        admitted(&db).await;
        queue.unsubscribe(&JOBS, DEFAULT_GROUP).await;
        let queue = db.queue().await;
        db.plant(backlog, "topic, payload, ordering_key", "'jobs', 9, n").await;

        for _ in ["with a holder", "with none"] {
            send_all(&queue, [edit(1, HOUR).ordering_key(line)]).await;
            let mut tx = queue.begin().await.unwrap();
            queue.send_all(&mut tx, &JOBS, [edit(2, HOUR).ordering_key(line)]).await.unwrap();
            assert_eq!(queue.cancel(&mut tx, &JOBS, "k").await.unwrap(), Amended::InTime);
            tx.commit().await.unwrap();
            assert_eq!(pending(&db).await, [9], "{line}");
        }
    }
}

#[tokio::test]
async fn a_burst_of_a_tenant_runs_once_in_a_pattern_with_runs_beside_a_poison_message() {
    let db = Db::new().await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    let handler = |messages: Vec<Message<u64>>| async move {
        messages.into_iter().try_for_each(|it| log.push((it.tenant.unwrap(), it.payload)))
    };
    let subscription = queue.subscribe_matching("jobs.#").many_per_key().max_retries(0);
    subscription.handle_batch(10, ms(0), handler).await.unwrap();
    let of = |tenant: &str, n, quiet| {
        Outgoing::new(&n).debounce(tenant, quiet).tenant(tenant).ordering_key(tenant)
    };
    db.run("INSERT INTO mq_message (topic, payload, dedup_key, dedup_until) VALUES ('jobs', '{', 'p', 'quiet')").await;
    send_all(&queue, [of("a", 0, HOUR), of("b", 1, HOUR)]).await;
    testing::run_until_idle(&queue, HOUR).await.unwrap();
    admitted(&db).await;
    run_statement(&db.pool, &queue, of("a", 2, ms(1))).await;
    queue.publish(&JOBS, &3).debounce("b", ms(1)).tenant("b").await.unwrap();
    seen.reach(2).await;
    let idle = testing::run_until_idle(&queue, HOUR).await.unwrap();
    assert_eq!((seen.sorted(), idle.dead), (vec![("a".into(), 2), ("b".into(), 3)], 1));
}
