//! Promises that only the server's global counters can show.

use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, MySqlConnection, Row};

use crate::private::Server;
use crate::support::proxy::Proxy;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn sixteen_producers_and_eight_consumers_meet_no_lock_error() {
    let server = Server::take().await;
    let db = Db::on(server.options()).await;
    let deadlocks =
        "SELECT count FROM information_schema.innodb_metrics WHERE name = 'lock_deadlocks'";
    let before = db.number(deadlocks).await;
    let ((seen, log), mut queues) = (Log::pair(), Vec::new());
    for _ in 0..8 {
        let (queue, log) =
            (db.queue_with(|config| config.purge_interval = ms(50)).await, log.clone());
        let subscription = queue.subscribe(&JOBS).concurrency(4).retention(Duration::ZERO);
        subscription.handle(|message| async move { log.push(message.payload) }).await.unwrap();
        queues.push(queue);
    }
    let produce = async |(producer, queue): (u64, &Queue)| {
        for n in producer * 100..(producer + 1) * 100 {
            let mut tx = queue.begin().await.unwrap();
            write_effect(&mut tx, n).await.unwrap();
            let send = queue.send(&mut tx, &JOBS, &n);
            if n % 3 == 0 { send.dedup_key(n.to_string()) } else { send }.await.unwrap();
            tx.commit().await.unwrap();
        }
    };
    join_all((0..16).zip(queues.iter().cycle()).map(produce)).await;
    db.wait_count("TRUE", 0).await;
    assert_eq!(seen.sorted(), range(1600));
    join_all(queues.iter().map(Queue::shutdown)).await;
    assert_eq!(db.number(deadlocks).await, before);

    // The counter does count.
    lose_to_deadlock(&db.pool, &mut db.pool.begin().await.unwrap()).await;
    assert_eq!(db.number(deadlocks).await, before + 1);
}

/// Pages and not rows, because the counters of rows leave out the dead entries that are passed over.
#[tokio::test]
async fn an_old_snapshot_adds_nothing_to_what_a_claim_or_a_settle_reads() {
    const MOST_PAGES: u64 = 100;
    let server = Server::take().await;
    let db = Db::on(server.options()).await;
    let mut snapshot =
        db.pool.begin_with("START TRANSACTION WITH CONSISTENT SNAPSHOT").await.unwrap();
    let proxy = Proxy::to(&db).await;
    let (queue, sender) = (db.queue_on(proxy.pool.clone(), |_| ()).await, db.queue().await);
    // A long name makes for many pages of entries from few messages.
    let topic = Topic::parse("t".repeat(128)).unwrap();
    let backlog = sized(20_000, 1_000_000);
    db.plant(backlog, "topic, payload", &format!("'{topic}', n")).await;
    queue.declare(&topic, [DEFAULT_GROUP]).await.unwrap();
    if server.is_mariadb().await {
        // It reads on past the end of a lane until it meets a live entry, so each gets one.
        let columns = "topic, payload, priority, execute_at";
        db.plant(3, columns, &format!("'{topic}', 0, n - 1, '2100-01-01'")).await;
    } else {
        // Routing fills the lane after that of new messages with dead entries too.
        queue.declare(&topic, ["absent"]).await.unwrap();
    }
    let seen = record(queue.subscribe(&topic).concurrency(8)).await;
    seen.take(backlog as usize).await;
    db.wait_status(DONE, backlog).await;

    // The first ones let the statements about the backlog end.
    for n in 0..10 {
        if n == 5 {
            proxy.take_statements();
        }
        let mut tx = sender.begin().await.unwrap();
        sender.send(&mut tx, &topic, &n).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(seen.take(1).await, [n]);
    }
    join_all([&queue, &sender].map(Queue::shutdown)).await;

    // That leaves out the scan from the head, which is prepared, and is held back by its own cost.
    let mut statements = proxy.take_statements();
    statements.retain(|sql| sql.contains("mq_message") && !sql.contains('?'));
    statements.sort();
    statements.dedup();
    for kind in ["FOR UPDATE SKIP LOCKED", "mq:claim", "mq:settle"] {
        assert!(statements.iter().any(|sql| sql.contains(kind)), "{kind}");
    }
    let mut conn = db.pool.acquire().await.unwrap();
    conn.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED").await.unwrap();
    for sql in statements {
        let pages = pages_read(&mut conn, &sql, MOST_PAGES).await;
        assert!(pages <= MOST_PAGES, "{pages} pages for {sql}");
    }

    // The dead entries are there, and this measure sees them.
    let from_head = format!("SELECT id FROM mq_message WHERE topic = '{topic}' AND state = 2");
    let pages = pages_read(&mut conn, &from_head, 0).await;
    assert!(pages > MOST_PAGES * 2, "{pages} pages");
    assert!(snapshot.fetch_all("SELECT id FROM mq_message").await.unwrap().is_empty());
}

/// The least of some runs, since the server's background threads add to the same counter.
async fn pages_read(conn: &mut MySqlConnection, sql: &str, low_enough: u64) -> u64 {
    const COUNTER: &str = "SHOW GLOBAL STATUS LIKE 'Innodb_buffer_pool_read_requests'";
    let mut least = u64::MAX;
    for _ in 0..20 {
        let measured = format!("{COUNTER}; {sql}; ROLLBACK; {COUNTER}");
        let rows = conn.fetch_all(AssertSqlSafe(measured)).await.unwrap();
        let count = |row: usize| rows[row].get_unchecked::<&str, _>(1).parse::<u64>().unwrap();
        least = least.min(count(rows.len() - 1) - count(0));
        if least <= low_enough {
            break;
        }
        sleep(ms(20)).await;
    }
    least
}
