//! Global settings, which are the only ones that reach the queue's own connections.

use sqlx::MySqlPool;

use crate::private::Server;
use crate::support::*;
use crate::traffic::traffic;

/// `value` is written as the server shows it.
async fn traffic_with(server: &mut Server, name: &'static str, value: &str) {
    let quote = if value.parse::<u64>().is_ok() { "" } else { "'" };
    server.set(name, &format!("{quote}{value}{quote}")).await;
    let db = server.empty_db().await;
    let pool = db.pool_of(10).await;
    let row = pool.fetch_one(sqlx::AssertSqlSafe(format!("SELECT @@{name}"))).await.unwrap();
    let shown: &str = sqlx::Row::get_unchecked(&row, 0);
    // sqlx adds modes of its own to every session, but no strict one.
    let holds = match value {
        "" => !shown.contains("STRICT"),
        _ => shown.split(',').any(|part| part == value),
    };
    assert!(holds, "{name} is {shown}");
    traffic(&db, &pool).await;
}

async fn at_isolation_level(level: &str) {
    let mut server = Server::take().await;
    let name = if server.is_mariadb().await { "tx_isolation" } else { "transaction_isolation" };
    traffic_with(&mut server, name, level).await;
}

#[tokio::test]
async fn read_uncommitted() {
    at_isolation_level("READ-UNCOMMITTED").await;
}

#[tokio::test]
async fn read_committed() {
    at_isolation_level("READ-COMMITTED").await;
}

#[tokio::test]
async fn repeatable_read() {
    at_isolation_level("REPEATABLE-READ").await;
}

#[tokio::test]
async fn safe_updates() {
    traffic_with(&mut *Server::take().await, "sql_safe_updates", "1").await;
}

#[tokio::test]
async fn safe_updates_during_an_upgrade() {
    let mut server = Server::take().await;
    let db = server.empty_db().await;
    db.run(include_str!("../fixtures/schema-1.sql")).await;
    db.run("UPDATE mq_journey SET state = 3").await;
    server.set("sql_safe_updates", "1").await;
    migrate(&db.pool).await.unwrap();
    assert_eq!(db.numbers("SELECT status FROM mq_message WHERE id = 17").await, [u64::from(DEAD)]);
}

#[tokio::test]
async fn serializable() {
    at_isolation_level("SERIALIZABLE").await;
}

#[tokio::test]
async fn an_empty_sql_mode() {
    traffic_with(&mut *Server::take().await, "sql_mode", "").await;
}

#[tokio::test]
async fn an_ansi_sql_mode() {
    traffic_with(&mut *Server::take().await, "sql_mode", "ANSI").await;
}

#[tokio::test]
async fn no_backslash_escapes() {
    traffic_with(&mut *Server::take().await, "sql_mode", "NO_BACKSLASH_ESCAPES").await;
}

#[tokio::test]
async fn ids_that_step_by_three() {
    let mut server = Server::take().await;
    server.set("auto_increment_offset", "2").await;
    traffic_with(&mut server, "auto_increment_increment", "3").await;
}

#[tokio::test]
async fn required_primary_keys() {
    let mut server = Server::take().await;
    let name = match server.is_mariadb().await {
        true => "innodb_force_primary_key",
        false => "sql_require_primary_key",
    };
    traffic_with(&mut server, name, "1").await;
}

#[tokio::test]
async fn a_setting_that_breaks_a_promise_is_refused_and_the_nearest_that_keeps_it_works() {
    let mut server = Server::take().await;
    let db = server.empty_db().await;
    for (name, refused, cure, accepted) in [
        ("binlog_format", "'STATEMENT'", "binlog_format = ROW", "'MIXED'"),
        ("max_allowed_packet", "1047552", "at least 1048576", "1048576"),
    ] {
        server.set(name, refused).await;
        for result in [migrate(&db.pool).await, Queue::new(db.pool.clone()).await.map(drop)] {
            let named = matches!(&result, Err(Error::Unsupported(text)) if text.contains(cure));
            assert!(named, "{result:?}");
        }
        assert!(db.pool.fetch_all("SHOW TABLES").await.unwrap().is_empty());
        server.set(name, accepted).await;
    }
    traffic(&db, &db.pool_of(10).await).await;
}

#[tokio::test]
async fn due_times_survive_a_zone_with_a_missing_and_a_repeated_hour() {
    let server = Server::take().await;
    let db = Db::on(server.options()).await;
    // Without sqlx's `time_zone`, every session has the zone of the server's machine.
    let pool = MySqlPool::connect_with(db.options().timezone(None)).await.unwrap();
    let skipped = "SELECT UNIX_TIMESTAMP('2024-03-31 03:00') - UNIX_TIMESTAMP('2024-03-31 01:59')";
    let row = pool.fetch_one(skipped).await.unwrap();
    assert_eq!(sqlx::Row::get_unchecked::<&str, _>(&row, 0), "60");

    // 02:30 UTC on the day that Berlin skips 02:30, both of its 02:30 in October, and 2040.
    let seconds = [1_711_852_200, 1_729_989_000, 1_729_992_600, 2_216_255_400];
    let times = seconds.into_iter().flat_map(|seconds| {
        [499_000_000, 500_000_000, 999_999_000]
            .map(|nanos| SystemTime::UNIX_EPOCH + Duration::new(seconds, nanos))
    });
    let times: Vec<_> = times.collect();
    let (queue, (seen, log)) = (db.queue_on(pool, |_| ()).await, Log::pair());
    let sent = send_all(&queue, times.iter().map(|time| Outgoing::new(&0).at(*time))).await;
    for (sent, time) in sent.iter().zip(&times) {
        let stored = queue.admin().message(sent.id).await.unwrap().unwrap();
        assert_eq!(stored.groups[0].execute_at, *time);
    }
    // By the zone's clock this one would be due.
    send_all(&queue, [Outgoing::new(&0).delay(HOUR / 2)]).await;
    let handler = |message: Message<u64>| async move { log.push(message.execute_at) };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();
    db.wait_status(DONE, 9).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.sorted(), times[..9]);
}
