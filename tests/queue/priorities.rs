//! Priority and expiry.

use reliable_mq::admin::{Filter, Status};

use crate::admin_changes::by;
use crate::support::*;

/// Payloads below 100 are high, and those from 200 on are low.
fn ranked(n: u64) -> Outgoing<u64> {
    Outgoing::new(&n).priority([Priority::High, Priority::Normal, Priority::Low][n as usize / 100])
}

fn shuffled() -> Vec<Outgoing<u64>> {
    let mut payloads = range(300);
    fastrand::Rng::with_seed(11).shuffle(&mut payloads);
    payloads.into_iter().map(ranked).collect()
}

/// A claim passes over a locked row, and MariaDB also locks the row just past a run of ids. So the
/// ids here have gaps.
#[tokio::test]
async fn a_backlog_goes_by_priority_in_one_group_or_several() {
    for (declared, consumed) in [(&["a"][..], &["a"][..]), (&["a", "b"], &["a", "b"])] {
        let db = Db::new().await;
        let queue = db.queue_on(db.pool_after("SET auto_increment_increment = 2"), |_| ()).await;
        queue.declare(&JOBS, declared.iter().copied()).await.unwrap();
        send_all(&queue, shuffled()).await;
        assert_eq!(queue.admin().stats().await.unwrap()[0].ready.value, 300);
        for group in consumed {
            let seen = record(queue.subscribe(&JOBS).group(*group)).await.take(300).await;
            assert!(seen.is_sorted_by_key(|n| n / 100), "{group} of {declared:?}: {seen:?}");
        }
    }
}

#[tokio::test]
async fn a_message_that_was_passed_over_does_not_wait_for_a_lower_backlog() {
    let db = Db::new().await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    send_all(&queue, [100].into_iter().chain(200..300).map(ranked)).await;
    let mut locker = db.pool.begin().await.unwrap();
    locker.execute("SELECT id FROM mq_message WHERE id = 1 AND copy = 0 FOR UPDATE").await.unwrap();
    let handler = |message: Message<u64>| async move {
        sleep(ms(200)).await;
        log.push(message.payload)
    };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();
    assert_eq!(seen.take(1).await[0], 200);
    locker.commit().await.unwrap();
    db.wait_count("id = 1 AND status = 2", 1).await;
    assert!(!seen.all().contains(&299), "it waited for the backlog");
}

#[tokio::test]
async fn a_high_message_overtakes_a_backlog_and_keeps_its_priority_on_a_retry() {
    let db = Db::new().await;
    let (queue, sender) = (db.queue().await, db.queue().await);
    let (seen, log) = Log::pair();
    let handler = |message: Message<u64>| async move {
        log.push(message.payload)?;
        sleep(ms(120)).await;
        if (message.payload, message.retry_count) == (0, 0) { Err("again".into()) } else { Ok(()) }
    };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();
    send_all(&sender, (100..300).map(ranked)).await;
    seen.reach(1).await;
    let id = send_all(&sender, [ranked(0)]).await[0].id;
    db.wait_count("payload = '0' AND status = 2", 1).await;

    assert!(seen.len() < 100, "it waited for the backlog");
    assert_eq!(
        queue.admin().message(id).await.unwrap().unwrap().groups[0].priority,
        Priority::High
    );
}

#[tokio::test]
async fn impossible_combinations_are_refused() {
    let db = Db::new().await;
    let (queue, now) = (db.queue().await, SystemTime::now());
    let mut tx = queue.begin().await.unwrap();
    for message in [
        ranked(0).ordering_key("k"),
        ranked(100).delay(HOUR).expires_in(HOUR),
        ranked(100).delay(HOUR).expires_in(Duration::ZERO),
        ranked(100).at(now + HOUR).expires_at(now),
        ranked(100).expires_in(Duration::MAX),
    ] {
        assert!(matches!(
            queue.send_all(&mut tx, &JOBS, [message]).await,
            Err(Error::InvalidInput(_))
        ));
    }
}

#[tokio::test]
async fn an_expired_message_is_closed_for_every_group_and_can_be_resent() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["early", "late"]).await.unwrap();
    let early = record(queue.subscribe(&JOBS).group("early")).await;
    let expiring = |n: u64| Outgoing::new(&n).ordering_key("k").expires_in(HOUR);
    let past = Outgoing::new(&9).expires_at(SystemTime::now() - HOUR);
    send_all(&queue, [expiring(0), expiring(1), Outgoing::new(&2).ordering_key("k"), past]).await;
    assert_eq!(early.take(3).await, range(3));
    db.wait_status(DONE, 3).await;

    db.run("UPDATE mq_message SET expires_at = UTC_TIMESTAMP(6) WHERE id = 1 AND copy <> 0").await;
    db.run("UPDATE mq_message SET expires_at = UTC_TIMESTAMP(6) WHERE id = 2 AND copy <> 0").await;
    let late = record(queue.subscribe(&JOBS).group("late")).await;
    assert_eq!(late.take(1).await, [2]);
    db.wait_count("status = 4 AND failures LIKE '%expired%'", 3).await;

    queue.admin().resend(Filter::new().status(Status::Closed), &by()).await.unwrap();
    assert_eq!((early.take(1).await, late.take(3).await.len()), (vec![9], 3));
}

#[tokio::test]
async fn a_message_is_not_started_late_though_it_was_claimed_or_tried_in_time() {
    let db = Db::new().await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    let handler = |batch: Vec<Message<u64>>| async move {
        batch.iter().try_for_each(|message| log.push(message.payload))
    };
    queue.subscribe(&JOBS).handle_batch(2, HOUR, handler).await.unwrap();
    send_all(&queue, [Outgoing::new(&0).expires_in(ms(1000))]).await;
    db.wait_count("expires_at < UTC_TIMESTAMP(6)", 1).await;
    send_range(&queue, 1..4).await;
    db.wait_count("status = 4", 1).await;
    seen.reach(1).await;
    assert!(!seen.all().contains(&0));

    queue
        .subscribe(&OTHER)
        .max_retries(u32::MAX)
        .handle(|_| async { Err("again".into()) })
        .await
        .unwrap();
    db.run("INSERT INTO mq_message (topic, payload, expires_at) VALUES ('other', '0', UTC_TIMESTAMP(6) + INTERVAL 1 SECOND)").await;
    db.wait_count("status = 4", 2).await;
}
