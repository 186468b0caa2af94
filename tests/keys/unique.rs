//! `dedup_until`.

use futures_util::future::join_all;

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;
use crate::{admitted, by, record_paused, run_statement, settled};

fn unique(n: u64, key: &str, until: Until) -> Outgoing<u64> {
    Outgoing::new(&n).dedup_key(key).dedup_until(until)
}

/// Whether a send of the key would be a duplicate. It is rolled back.
async fn is_held(queue: &Queue, key: &str) -> bool {
    let mut tx = queue.begin().await.unwrap();
    let sent = queue.send(&mut tx, &JOBS, &99).dedup_key(key).await.unwrap();
    tx.rollback().await.unwrap();
    sent.duplicate
}

#[tokio::test]
async fn a_key_is_freed_however_its_message_ends() {
    for (until, by_sql) in
        [(Until::Started, false), (Until::Finished, false), (Until::Finished, true)]
    {
        let db = Db::new().await;
        let queue = db.queue().await;
        let handler = |message: Message<u64>| async move {
            match message.payload {
                1 => Ok(message.begin().await?.commit().await?),
                2 => Err(Failure::permanent("no")),
                _ => Ok(()),
            }
        };
        queue.subscribe(&JOBS).handle(handler).await.unwrap();
        let keys = ["done", "committed", "dead", "expired", "closed", "dead in line"];
        for (n, key) in (0..).zip(keys) {
            let message = match key {
                "expired" => unique(n, key, until).expires_at(SystemTime::UNIX_EPOCH),
                "closed" => unique(n, key, until).delay(HOUR),
                "dead in line" => unique(2, key, until).ordering_key("line"),
                _ => unique(n, key, until),
            };
            match by_sql {
                true => drop(run_statement(&db.pool, &queue, message).await),
                false => drop(send_all(&queue, [message]).await),
            }
        }
        admitted(&db).await;
        assert!(is_held(&queue, "closed").await);
        queue.admin().close(5, &by()).await.unwrap();
        db.wait_count("status < 2", 0).await;
        for key in keys {
            assert!(!is_held(&queue, key).await, "{key} with {until:?}");
        }
        wait_for(0, async || db.number("SELECT COUNT(*) FROM mq_dedup").await).await;
    }
}

#[tokio::test]
async fn a_running_or_retrying_message_has_started_and_has_not_finished() {
    let db = Db::new().await;
    let queue = db.queue().await;
    // Enough for a brief claim, which would leave them pending.
    let crowd = (10..40).map(|n| unique(n, &n.to_string(), Until::Started));
    let few = [
        (0, "s", Until::Started),
        (0, "f", Until::Finished),
        (1, "S", Until::Started),
        (1, "F", Until::Finished),
    ];
    send_all(&queue, few.map(|(n, key, until)| unique(n, key, until)).into_iter().chain(crowd))
        .await;
    let (started, log) = Log::pair();
    let handler = |message: Message<u64>| async move {
        log.push(message.payload)?;
        if message.payload == 1 {
            Err(Failure::from("again"))
        } else {
            std::future::pending().await
        }
    };
    queue.subscribe(&JOBS).concurrency(64).retry(Fixed::new(HOUR)).handle(handler).await.unwrap();
    started.reach(34).await;
    db.wait_count("retry_count = 1", 2).await;
    let held = join_all(["s", "f", "S", "F", "39"].map(|key| is_held(&queue, key))).await;
    assert_eq!(held, [false, true, false, true, false]);
}

#[tokio::test]
async fn with_several_groups_a_key_waits_for_all_and_no_group_misses_a_send() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["slow", "quick"]).await.unwrap();
    queue.admin().pause("jobs", Some("slow"), &by()).await.unwrap();
    let quick = record(queue.subscribe(&JOBS).group("quick").retention(Duration::ZERO)).await;
    let slow = record(queue.subscribe(&JOBS).group("slow")).await;
    let all = |n: u64| {
        let ordered = unique(n + 2, "o", Until::Started).ordering_key("line");
        [unique(n, "f", Until::Finished), unique(n + 1, "s", Until::Started), ordered]
    };
    send_all(&queue, all(0)).await;
    quick.reach(3).await;

    assert!(send_all(&queue, all(10)).await.iter().all(|sent| sent.duplicate));
    wait_for(vec![0, 1, 2, 11, 12], async || quick.sorted()).await;
    queue.admin().resume("jobs", Some("slow"), &by()).await.unwrap();
    settled(&db).await;
    assert_eq!(slow.sorted(), [0, 1, 2]);
    assert!(send_all(&queue, all(20)).await.iter().all(|sent| !sent.duplicate));
}

/// The router has then given the first message its key, and has yet to write when it frees it.
#[tokio::test]
async fn a_duplicate_that_is_sent_while_the_first_is_half_admitted_is_not_lost() {
    let db = Db::new().await;
    let (proxy, sender) = (Proxy::to(&db).await, db.queue().await);
    let halfway = proxy.once("due_by = NULL", Fault::Hold);
    let consumer = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let seen = record(consumer.subscribe(&JOBS)).await;
    run_statement(&db.pool, &sender, unique(0, "k", Until::Started)).await;
    in_time(halfway.cancelled()).await;

    let mut open = sender.begin().await.unwrap();
    sender.send_all(&mut open, &JOBS, [unique(1, "k", Until::Started)]).await.unwrap();
    proxy.release();
    assert_eq!(seen.take(1).await, [0]);
    open.commit().await.unwrap();
    assert_eq!(db.count("TRUE").await, 2);
    assert_eq!(seen.take(1).await, [1]);
}

#[tokio::test]
async fn a_duplicate_runs_if_the_first_starts_before_its_commit() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record_paused(&queue).await;
    let first = send_all(&queue, [unique(0, "k", Until::Started)]).await[0].id;
    let absorbed = send_all(&queue, [unique(1, "k", Until::Started)]).await[0];
    let mut open = queue.begin().await.unwrap();
    let large = Raw::from(format!("2{}", " ".repeat(20_000)));
    let late = queue.send(&mut open, &Topic::new("jobs"), &large).dedup_key("k").await.unwrap();
    assert_eq!([absorbed, late].map(|sent| (sent.id, sent.duplicate)), [(first, true); 2]);
    admitted(&db).await;

    queue.admin().resume("jobs", None, &by()).await.unwrap();
    assert_eq!(seen.take(1).await, [0]);
    open.commit().await.unwrap();
    assert_eq!(seen.take(1).await, [2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_senders_of_a_key_that_keeps_being_freed_never_have_two_messages() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let running = std::sync::Arc::new(tokio::sync::Mutex::new(()));
    let (alone, log) = Log::pair();
    let handler = |_| async move {
        let guard = running.try_lock();
        sleep(ms(2)).await;
        log.push(guard.is_ok())
    };
    queue.subscribe(&JOBS).concurrency(8).handle(handler).await.unwrap();
    let race = async |_| {
        let mut stored = 0;
        while alone.len() < 30 {
            stored += usize::from(
                !send_all(&queue, [unique(0, "k", Until::Finished)]).await[0].duplicate,
            );
        }
        stored
    };
    let stored: usize = join_all((0..4).map(race)).await.iter().sum();
    settled(&db).await;
    assert!(alone.len() >= stored && alone.all().iter().all(|alone| *alone));
}

#[tokio::test]
async fn a_send_waits_for_an_open_cancel_and_goes_by_its_outcome() {
    let db = Db::new().await;
    let queue = db.queue().await;
    for commits in [false, true] {
        send_all(&queue, [Outgoing::new(&0).dedup_key("k").delay(HOUR)]).await;
        let mut tx = queue.begin().await.unwrap();
        assert_eq!(queue.cancel(&mut tx, &JOBS, "k").await.unwrap(), Amended::InTime);
        let end = async {
            let waiting = "SELECT COUNT(*) FROM information_schema.processlist
                WHERE db = DATABASE() AND info LIKE '%IN SHARE MODE%' AND id <> CONNECTION_ID()";
            wait_for(1, async || db.number(waiting).await).await;
            if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
        };
        assert_eq!(tokio::join!(is_held(&queue, "k"), end).0, !commits);
    }
}

#[tokio::test]
async fn options_that_contradict_each_other_are_refused() {
    let db = Db::new().await;
    let (queue, new) = (db.queue().await, || Outgoing::new(&0));
    for message in [
        new().dedup_until(Until::Started),
        new().max_wait(HOUR),
        new().debounce("k", HOUR).dedup_key("k"),
        new().debounce("k", HOUR).dedup_until(Until::Finished),
        new().debounce("k", HOUR).delay(HOUR),
        new().debounce("k", HOUR).expires_in(HOUR),
        new().debounce("", HOUR),
        new().debounce("k", Duration::MAX),
        new().debounce("k", HOUR).max_wait(Duration::MAX),
    ] {
        assert!(matches!(queue.statement(&JOBS, message), Err(Error::InvalidInput(_))));
    }
}

#[tokio::test]
async fn an_expired_message_holds_its_key_only_while_it_runs() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let expire = "UPDATE mq_message SET expires_at = UTC_TIMESTAMP(6)";
    // Enough for a brief claim, which would leave them pending.
    let crowd = |from: u64| {
        (from..from + 30).map(|n| unique(n, &n.to_string(), Until::Finished).expires_in(HOUR))
    };
    send_all(&queue, crowd(0)).await;
    db.run(expire).await;
    assert!(!is_held(&queue, "7").await);

    db.run("DELETE FROM mq_message; DELETE FROM mq_dedup").await;
    send_all(&queue, crowd(100)).await;
    let (started, _gate) = record_and_wait(queue.subscribe(&JOBS).concurrency(64)).await;
    started.reach(30).await;
    db.run(expire).await;
    assert!(is_held(&queue, "107").await);
}

#[tokio::test]
async fn a_send_is_no_duplicate_of_one_that_expired_before_any_consumer_came() {
    let db = Db::new().await;
    let queue = db.queue().await;
    for (n, until) in [(0u64, Until::Started), (10, Until::Finished), (20, Until::Purged)] {
        let message = |offset| unique(n + offset, &n.to_string(), until);
        for message in [message(0).expires_at(SystemTime::UNIX_EPOCH), message(1), message(2)] {
            run_statement(&db.pool, &queue, message).await;
        }
    }
    let seen = record(queue.subscribe(&JOBS)).await;
    settled(&db).await;
    assert_eq!(seen.sorted(), [1, 11]);
}

#[tokio::test]
async fn a_backlog_that_is_kept_beside_a_pattern_holds_no_key() {
    for until in [Until::Started, Until::Finished] {
        let db = Db::new().await;
        let queue = db.queue().await;
        let seen = record(queue.subscribe_matching("jobs.#").retention(Duration::ZERO)).await;
        for n in 0..3 {
            assert!(!send_all(&queue, [unique(n, "k", until)]).await[0].duplicate, "{until:?}");
            testing::run_until_idle(&queue, HOUR).await.unwrap();
        }
        assert_eq!(seen.all(), [0, 1, 2]);
        assert_eq!(record(queue.subscribe(&JOBS)).await.take(3).await.len(), 3);
    }
}
