use futures_util::future::join_all;
use sqlx::MySqlPool;

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

const INIT_SQL: &str = include_str!("../../init.sql");

async fn refusal(db: &Db) -> String {
    match Queue::new(db.pool.clone()).await {
        Err(Error::Unsupported(reason)) => reason,
        other => panic!("not refused: {other:?}"),
    }
}

#[tokio::test]
async fn many_instances_migrate_at_once_and_leave_other_tables_alone() {
    let db = Db::empty().await;
    for result in join_all((0..12).map(|_| migrate(&db.pool))).await {
        result.unwrap();
    }
    assert_eq!(db.numbers("SELECT version FROM mq_schema").await, [2]);
    let foreign = "SELECT COUNT(*) FROM information_schema.tables
        WHERE table_schema = DATABASE() AND table_name NOT LIKE 'mq\\_%'";
    assert_eq!(db.number(foreign).await, 0);

    send(&db.queue().await, 1).await;
    migrate(&db.pool).await.unwrap();
    assert_eq!(db.count("TRUE").await, 1);
}

#[tokio::test]
async fn a_migration_that_stopped_after_any_statement_is_finished() {
    let statements: Vec<&str> = INIT_SQL.split_inclusive("'reliable-mq';").collect();
    assert!(statements.len() > 5);
    for applied in 1..statements.len() {
        let db = Db::empty().await;
        db.run(statements[..applied].concat()).await;
        assert!(refusal(&db).await.contains("reliable_mq::migrate"));
        migrate(&db.pool).await.unwrap();
        send(&db.queue().await, 1).await;
    }
}

#[tokio::test]
async fn a_pool_with_autocommit_off_is_refused() {
    let db = Db::new().await;
    let pool = db.pool_after("SET autocommit = 0");
    let _warm = join_all([pool.acquire(), pool.acquire()]).await.pop();
    let refusal = Queue::new(pool.clone()).await.unwrap_err();
    assert!(matches!(&refusal, Error::Unsupported(text) if text.contains("autocommit = 1")));
}

#[tokio::test]
async fn a_foreign_table_is_refused_and_not_adopted() {
    let db = Db::empty().await;
    db.run("CREATE TABLE mq_message (id INT PRIMARY KEY)").await;
    assert!(refusal(&db).await.contains("mq_message was not made by reliable-mq"));
    assert!(matches!(migrate(&db.pool).await, Err(Error::Unsupported(_))));
    let tables = "SELECT COUNT(*) FROM information_schema.tables WHERE table_schema = DATABASE()";
    assert_eq!(db.number(tables).await, 1);
}

#[tokio::test]
async fn a_damaged_or_unknown_schema_is_refused_with_the_cure() {
    let db = Db::new().await;
    db.run("ALTER TABLE mq_dedup ENGINE = MyISAM").await;
    assert!(refusal(&db).await.contains("ENGINE = InnoDB"));
    db.run("DROP TABLE mq_dedup").await;
    assert!(refusal(&db).await.contains("mq_dedup is missing"));
    db.run("INSERT INTO mq_schema (version) VALUES (99)").await;
    assert!(refusal(&db).await.contains("version 99"));
}

#[tokio::test]
async fn a_pool_with_no_database_is_refused() {
    let mut url = url::Url::parse(&std::env::var("DATABASE_URL").unwrap()).unwrap();
    url.set_path("");
    let error = Queue::new(MySqlPool::connect(url.as_str()).await.unwrap()).await.unwrap_err();
    assert!(error.to_string().contains("names no database"), "{error}");
}

#[tokio::test]
async fn after_init_sql_four_privileges_run_everything() {
    let db = Db::empty().await;
    db.run(INIT_SQL).await;
    let (user, password) = (&db.name, uuid::Uuid::new_v4().to_string());
    // MariaDB's anonymous local account would win over a user at '%' alone.
    let accounts = format!("'{user}'@'%', '{user}'@'localhost'");
    for account in accounts.split(", ") {
        db.run(format!("CREATE USER {account} IDENTIFIED BY '{password}'")).await;
    }
    db.run(format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {user}.* TO {accounts}")).await;

    let pool =
        MySqlPool::connect_with(db.options().username(user).password(&password)).await.unwrap();
    let work = async {
        migrate(&pool).await.unwrap();
        let queue = db.queue_on(pool.clone(), |config| config.purge_interval = ms(50)).await;
        queue.declare(&JOBS, ["a", "b"]).await.unwrap();
        for group in ["a", "b"] {
            let subscription = queue.subscribe(&JOBS).group(group).retention(Duration::ZERO);
            let handler = |message: Message<u64>| async move {
                match message.retry_count {
                    0 => Err("again".into()),
                    _ => Ok(message.begin().await?.commit().await?),
                }
            };
            subscription.handle(handler).await.unwrap();
        }
        let keyed = |n: u64| Outgoing::new(&n).dedup_key(n.to_string());
        send_all(
            &queue,
            [keyed(1), keyed(1), keyed(2).ordering_key("k"), keyed(3).ordering_key("k")],
        )
        .await;
        db.wait_count("TRUE", 0).await;
        wait_for(0, async || db.number("SELECT COUNT(*) FROM mq_dedup").await).await;

        let lacking = async || {
            let mut findings = admin::doctor(&pool).await.unwrap();
            findings.retain(|finding| {
                finding.check == "privileges" && finding.level != admin::Level::Ok
            });
            findings.pop().map(|finding| finding.text)
        };
        assert_eq!(lacking().await, None);
        db.run(format!("REVOKE DELETE ON {user}.* FROM {accounts}")).await;
        assert!(
            lacking()
                .await
                .unwrap()
                .starts_with("the account lacks DELETE on mq_message, DELETE on")
        );
    };
    let result = futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(work)).await;
    db.run(format!("DROP USER {accounts}")).await;
    result.unwrap();
}

#[tokio::test]
async fn queues_in_two_databases_never_meet() {
    let (one, two) = (Db::new().await, Db::new().await);
    let (first, second) = (one.queue().await, two.queue().await);
    let (in_one, in_two) =
        (record(first.subscribe(&JOBS)).await, record(second.subscribe(&JOBS)).await);

    assert_eq!(send(&first, 1).await, send(&second, 2).await);
    // A message goes where its transaction is, whichever queue sends it.
    let mut tx = second.begin().await.unwrap();
    first.send(&mut tx, &JOBS, &3).await.unwrap();
    tx.commit().await.unwrap();

    one.wait_status(DONE, 1).await;
    two.wait_status(DONE, 2).await;
    assert_eq!((in_one.all(), in_two.sorted()), (vec![1], vec![2, 3]));
}

#[tokio::test]
async fn bad_options_are_refused_by_name() {
    let db = Db::new().await;
    let bad = config(|config| config.stuck_timeout = Duration::ZERO);
    let error = Queue::with_config(db.pool.clone(), bad).await.unwrap_err();
    assert_eq!(error.to_string(), "stuck_timeout is 0ns, but must be 100ms to 100 years");

    let queue = db.queue().await;
    let subscribe = || queue.subscribe(&JOBS);
    for (subscription, expected) in [
        (subscribe().concurrency(0), "concurrency is 0"),
        (subscribe().group(""), "1 to 128"),
        (subscribe().group("g".repeat(129)), "1 to 128"),
        (subscribe().timeout(Duration::MAX), "100 years"),
        (subscribe().retention(Duration::MAX), "100 years"),
        (subscribe().retry(Exponential::default().factor(0.0)), "factor"),
        (queue.subscribe(&Topic::new("a\nb")), "control character"),
    ] {
        let error = subscription.handle(|_| async { Ok(()) }).await.unwrap_err();
        assert!(matches!(&error, Error::InvalidInput(text) if text.contains(expected)), "{error}");
    }
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_group").await, 0);
}

#[tokio::test]
async fn the_longest_settings_overflow_nothing() {
    let (db, century) = (Db::new().await, HOUR * 24 * 36_525);
    let queue = db
        .queue_with(|config| {
            (config.stuck_timeout, config.scan_interval, config.purge_interval) =
                (century, century, century);
            (config.retention, config.handler_timeout, config.shutdown_grace) =
                (century, century, century);
            (config.channel_capacity, config.channel_bytes) = (usize::MAX, usize::MAX);
            config.retry = Fixed::new(century).into();
        })
        .await;
    queue
        .subscribe(&JOBS)
        .concurrency(1_000_000)
        .handle(|_| async { Err("later".into()) })
        .await
        .unwrap();
    send(&queue, 1).await;
    db.wait_count("retry_count = 1 AND execute_at > UTC_TIMESTAMP() + INTERVAL 99 YEAR", 1).await;
    in_time(queue.shutdown()).await;
}

#[tokio::test]
async fn a_pool_that_switches_to_another_database_is_refused() {
    let (named, used) = (Db::new().await, Db::new().await);
    let pool = named.pool_after(format!("USE {}", used.name).leak());
    let refusal = Queue::new(pool.clone()).await.unwrap_err();
    assert!(matches!(&refusal, Error::Unsupported(text) if text.contains(&used.name)), "{refusal}");
    assert!(matches!(migrate(&pool).await, Err(Error::Unsupported(_))));
    assert_eq!(admin::doctor(&pool).await.unwrap()[0].level, admin::Level::Error);
}

#[tokio::test]
async fn a_slow_or_busy_pool_skips_no_check() {
    let db = Db::new().await;
    let slow = db.pool_after("DO SLEEP(1.2); SET autocommit = 0");
    assert!(matches!(Queue::new(slow).await, Err(Error::Unsupported(_))));

    let busy = db.pool_of(1).await;
    let _held = busy.acquire().await.unwrap();
    in_time(Queue::new(busy.clone())).await.unwrap();
}

#[tokio::test]
async fn a_proxy_that_commits_between_statements_is_refused() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    // vtgate, unlike MySQL, commits at this `SET` even where autocommit is on already.
    let on_vitess = std::env::var("VTGATE_URL").is_ok();
    let commit = if on_vitess { "SET autocommit = 1" } else { "COMMIT" };
    proxy.rule(move |_| Some(Fault::Before(commit)));
    let refusal = Queue::new(proxy.pool.clone()).await.unwrap_err();
    assert!(
        matches!(&refusal, Error::Unsupported(why) if why.contains("a proxy commits")),
        "{refusal}"
    );
}
