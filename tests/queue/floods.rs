//! Many messages, many groups or many bytes cost their neighbours little.

use sqlx::{AssertSqlSafe, MySqlConnection, Row};

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

const TEXTS: Topic<String> = Topic::new("texts");

#[tokio::test]
async fn expired_messages_are_closed_by_the_hundred() {
    for groups in [&["a"][..], &["a", "b"]] {
        let (db, count) = (Db::new().await, sized(3000, 100_000));
        let queue = db.queue().await;
        queue.declare(&JOBS, groups.iter().copied()).await.unwrap();
        db.plant(count, "topic, payload, expires_at", "'jobs', n, '2020-01-01'").await;
        db.plant(1, "topic, payload", &format!("'jobs', {count}")).await;

        let seen = record(queue.subscribe(&JOBS).group("a")).await;
        assert_eq!(seen.take(1).await, [count]);
        db.wait_count("status = 4", count).await;
        // The rows that one statement writes share its time.
        let writes = "SELECT COUNT(DISTINCT updated_at) FROM mq_message WHERE status = 4";
        let writes = db.number(writes).await;
        assert!(writes * 100 <= count, "{writes} writes closed {count} messages of {groups:?}");
    }
}

#[tokio::test]
async fn lone_ordering_keys_run_before_a_flood_on_another_is_lined_up() {
    // Several, so that some come after the flooded key however keys are sorted.
    const LONE: u64 = 8;
    let (db, flood) = (Db::new().await, sized(30_000, 100_000));
    db.plant(flood, "topic, payload, ordering_key", "'jobs', 0, 'flood'").await;
    db.plant(LONE, "topic, payload, ordering_key", "'jobs', 1, CONCAT('lone ', n)").await;

    let ((unassigned, log), (_, lone), pool) = (Log::pair(), Log::pair(), db.pool.clone());
    let handler = move |message: Message<u64>| async move {
        if message.payload == 0 {
            return std::future::pending().await;
        }
        lone.push(message.id)?;
        if lone.len() == LONE as usize {
            let count = sqlx::query_scalar("SELECT COUNT(*) FROM mq_message WHERE group_id = 0");
            log.push(count.fetch_one(&pool).await?)?;
        }
        Ok(())
    };
    db.queue().await.subscribe(&JOBS).concurrency(16).handle(handler).await.unwrap();
    let unassigned: i64 = unassigned.take(1).await[0];
    assert!(unassigned as u64 > flood / 2, "only {unassigned} of {flood} were still unassigned");
}

#[tokio::test]
async fn a_batch_of_ordered_messages_waits_only_from_when_they_fell_due() {
    const KEYS: u64 = 5;
    const BATCH: u64 = 8;
    let (db, count) = (Db::new().await, sized(100, 5000));
    let long_ago = "UTC_TIMESTAMP(6) - INTERVAL 2 HOUR";
    let values = format!("'jobs', n, n % {KEYS}, {long_ago}, {long_ago}");
    db.plant(count, "topic, payload, ordering_key, created_at, execute_at", &values).await;

    let (queue, (batches, log)) = (db.queue().await, Log::<Vec<u64>>::pair());
    let handler = |batch: Vec<Message<u64>>| async move {
        log.push(batch.iter().map(|message| message.payload).collect())
    };
    queue.subscribe(&JOBS).handle_batch(BATCH as usize, HOUR, handler).await.unwrap();
    db.wait_status(DONE, count).await;
    let handled = batches.take(1).await.concat();
    assert_eq!(handled.len() as u64, count);
    assert!((0..KEYS).all(|key| handled.iter().filter(|n| *n % KEYS == key).is_sorted()));

    // Messages that have only just fallen due still gather.
    for n in 0..BATCH {
        send_all(&queue, [Outgoing::new(&n).ordering_key(format!("new {n}"))]).await;
        db.round_trip(&queue).await;
    }
    assert_eq!(batches.take(1).await[0].len() as u64, BATCH);
}

#[tokio::test]
async fn a_hung_batch_of_large_payloads_leaves_others_room_to_claim_in_batches() {
    let (db, count) = (Db::new().await, sized(2000, 50_000));
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    // The first calls are quick, so that it claims ahead, and more than the budget of 16 MiB is left.
    db.plant(100, "topic, payload", "'blobs', REPEAT('x', 384 << 10)").await;
    let (calls, log) = Log::pair();
    let hang = |batch: Vec<Message<Raw>>| async move {
        log.push(batch.len())?;
        if log.len() < 10 { Ok(()) } else { std::future::pending().await }
    };
    queue.subscribe(&Topic::new("blobs")).handle_batch(4, HOUR, hang).await.unwrap();
    calls.reach(10).await;
    // Until it has claimed all that it will.
    let (mut claimed, mut before) = (0, u64::MAX);
    while std::mem::replace(&mut before, claimed) != claimed {
        db.round_trip(&queue).await;
        claimed = db.count("topic = 'blobs' AND status > 0").await;
    }

    db.plant(count, "topic, payload", "'jobs', n").await;
    proxy.take_statements();
    record(queue.subscribe(&JOBS)).await.reach(count as usize).await;
    let is_write = |sql: &&String| ["UPDATE", "INSERT"].iter().any(|word| sql.contains(word));
    let writes = proxy.take_statements().iter().filter(is_write).count() as u64;
    assert!(writes * 4 < count, "{writes} statements locked or wrote {count} messages");
}

fn group_names(count: u64) -> Vec<String> {
    (0..count).map(|n| format!("group {n}")).collect()
}

#[tokio::test]
async fn a_large_payload_by_plain_sql_is_stored_once_for_all_groups() {
    let (db, groups, length) = (Db::new().await, sized(10, 400), sized(256 << 10, (4 << 20) - 2));
    let (queue, names) = (db.queue().await, group_names(groups));
    queue.declare(&TEXTS, names.iter().map(String::as_str)).await.unwrap();
    // An ordered message takes another way into its groups.
    let values = format!(r#"'texts', CONCAT('"', REPEAT('x', {length}), '"'), NULLIF(n, 0)"#);
    db.plant(2, "topic, payload, ordering_key", &values).await;

    let (lengths, log) = Log::pair();
    let handler = |message: Message<String>| async move { log.push(message.payload.len() as u64) };
    for name in names {
        queue.subscribe(&TEXTS).group(name).handle(handler.clone()).await.unwrap();
    }
    db.wait_status(DONE, 2 * groups).await;
    assert_eq!(lengths.all(), vec![length; 2 * groups as usize]);
    let stored = "SELECT (SELECT SUM(LENGTH(payload)) FROM mq_message)
        + (SELECT COALESCE(SUM(LENGTH(bytes)), 0) FROM mq_payload)";
    assert_eq!(db.number(stored).await / length, 2, "payloads stored, for two messages");
}

#[tokio::test]
async fn a_group_reads_no_other_groups_copies() {
    const MESSAGES: u64 = 200;
    let (db, groups) = (Db::new().await, sized(60, 200));
    let (router, names) = (db.queue().await, group_names(groups));
    router.declare(&JOBS, names.iter().map(String::as_str)).await.unwrap();
    db.plant(MESSAGES, "topic, payload", "'jobs', n").await;
    record(router.subscribe(&JOBS).group(&names[0]).concurrency(32)).await;
    db.wait_status(DONE, MESSAGES).await;
    router.shutdown().await;

    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    record(queue.subscribe(&JOBS).group(&names[30]).concurrency(MESSAGES as usize)).await;
    db.wait_status(DONE, 2 * MESSAGES).await;
    queue.shutdown().await;

    // Run again where the rows that each reads can be counted.
    let mut statements = proxy.take_statements();
    statements.retain(|sql| sql.contains("mq_message") && !sql.contains('?'));
    let (mut conn, mut total) = (db.pool.acquire().await.unwrap(), 0);
    for sql in statements {
        let before = rows_read(&mut conn).await;
        conn.execute(AssertSqlSafe(sql.clone())).await.unwrap();
        let read = rows_read(&mut conn).await - before;
        assert!(read <= 10 * MESSAGES, "{read} rows for {sql}");
        total += read;
    }
    assert!(total >= MESSAGES, "the statements that read the messages were not among these");
}

async fn rows_read(conn: &mut MySqlConnection) -> u64 {
    // Without `Handler_read_rnd_next`, which this very statement adds to.
    let sql =
        "SHOW SESSION STATUS WHERE Variable_name IN ('Handler_read_key', 'Handler_read_next')";
    let counters = conn.fetch_all(sql).await.unwrap();
    counters.iter().map(|row| row.get_unchecked::<&str, _>(1).parse::<u64>().unwrap()).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_is_claimed_and_settled_ahead_of_the_outcomes_of_other_backlogs() {
    let db = Db::new().await;
    db.plant(16_000, "topic, payload", "CONCAT('t', n % 4), '1'").await;
    let proxy = Proxy::to(&db).await;
    proxy.rule(|sql| sql.contains("mq:settle").then_some(Fault::Hold));
    // So long that no settle is given up during the test.
    let patient = |config: &mut Config| config.stuck_timeout = Duration::from_secs(600);
    let (queue, (seen, log)) = (db.queue_on(proxy.pool.clone(), patient).await, Log::pair());
    // With a slot for each message. One that waits long for a slot is given back, by a settle.
    for topic in (0..4).map(|n| Topic::<u64>::parse(format!("t{n}")).unwrap()) {
        let log = log.clone();
        let handler = |it: Message<u64>| async move { log.push(it.payload) };
        queue.subscribe(&topic).concurrency(4000).handle(handler).await.unwrap();
    }
    seen.reach(16_000).await;
    db.plant(20, "topic, payload", "'jobs', n").await;
    record(queue.subscribe(&JOBS).concurrency(20)).await.reach(20).await;

    proxy.release();
    db.wait_status(DONE, 16_020).await;
    let later = "updated_at > (SELECT MAX(updated_at) FROM mq_message WHERE topic = 'jobs')";
    let later = db.count(later).await;
    assert!(later > 2000, "only {later} were settled later");
}

#[tokio::test]
async fn a_subscription_is_declared_ahead_of_the_claims_of_many_topics() {
    const TOPICS: u64 = 60;
    let db = Db::new().await;
    let (proxy, (held, log)) = (Proxy::to(&db).await, Log::pair());
    let patient = |config: &mut Config| config.stuck_timeout = Duration::from_secs(600);
    let queue = db.queue_on(proxy.pool.clone(), patient).await;
    db.plant(2 * TOPICS, "topic, payload", &format!("CONCAT('t', n % {TOPICS}), '1'")).await;
    let ((started, start), gate) = (Log::pair(), Gate::new());
    for topic in (0..TOPICS).map(|n| Topic::<u64>::parse(format!("t{n}")).unwrap()) {
        let (start, opened) = (start.clone(), gate.clone());
        let handler = |_: Message<u64>| async move {
            start.push(())?;
            opened.cancelled().await;
            Ok(())
        };
        queue.subscribe(&topic).handle(handler).await.unwrap();
    }
    started.reach(TOPICS as usize).await;
    proxy.rule(move |sql| sql.contains("mq:claim").then(|| log.push(())).map(|_| Fault::Hold));
    // Now each asks for its second message.
    gate.cancel();
    // One on each of the queue's connections for such work.
    held.reach(5).await;

    proxy.take_statements();
    tokio::join!(record(queue.subscribe(&JOBS)), async { proxy.release() });
    let statements = proxy.take_statements();
    let before = statements.iter().take_while(|sql| !sql.contains("INTO mq_group"));
    let claims = before.filter(|sql| sql.contains("mq:claim")).count() as u64;
    assert!(claims < TOPICS / 2, "{claims} claims went first");
    db.wait_status(DONE, 2 * TOPICS).await;
}
