//! Connecting, the schema, and what needs no database.

use tokio::net::TcpListener;

use crate::support::*;

#[tokio::test]
async fn migrate_cures_what_doctor_and_the_other_commands_report() {
    let db = Db::empty().await;
    let ask = async |arguments| run(program(arguments).args(["--database-url", &db.url()])).await;
    ask("stats").await.fails(5, "run `reliable-mq migrate`");
    has(
        &ask("doctor").await.fails(1, "1 problem").stdout,
        &["schema error", "`reliable-mq migrate`"],
    );
    let mut closed = program("doctor").env("DATABASE_URL", db.url()).spawn().unwrap();
    drop(closed.stdout.take());
    finish(closed).await.fails(1, "1 problem");

    has(&ask("migrate").await.ok(), &[&db.name]);
    ask("migrate").await.ok();
    ask("stats").await.fails(0, "no topics yet");

    let orphan = sqlx::query("INSERT INTO mq_message (topic, payload) VALUES ('typo', '1')");
    orphan.execute(&db.pool).await.unwrap();
    has(
        &ask("doctor").await.ok(),
        &["schema ok", "privileges ok", "topics warning nobody consumes \"typo\""],
    );
    let findings = ask("doctor --strict --json").await.fails(1, "problem").objects();
    assert!(
        findings
            .iter()
            .any(|finding| finding["check"] == "topics" && finding["level"] == "warning")
    );
}

#[tokio::test]
async fn migrate_shows_the_progress_of_an_upgrade_or_who_is_in_its_way() {
    let db = Db::empty().await;
    let sql = async |sql: &'static str| sqlx::raw_sql(sql).execute(&db.pool).await.unwrap();
    let migrate = async || run(program("migrate").env("DATABASE_URL", db.url())).await;
    sql(include_str!("../fixtures/schema-1.sql")).await;
    sql("UPDATE mq_instance SET expires_at = UTC_TIMESTAMP() + INTERVAL 1 HOUR").await;
    migrate().await.fails(5, "release 0.1 is alive (worker, pid 27073");

    sql("DELETE FROM mq_instance").await;
    let ran = migrate().await;
    has(&ran.stderr, &["0% copying messages", "100% recording the version"]);
    has(&ran.ok(), &["are current"]);
}

#[tokio::test]
async fn the_schema_and_completions_need_no_database() {
    assert_eq!(run(&mut program("migrate --print")).await.ok(), reliable_mq::INIT_SQL);
    assert_eq!(
        run(&mut program("migrate --print --upgrade")).await.ok(),
        reliable_mq::upgrade_sql()
    );
    for shell in ["bash", "zsh", "fish"] {
        has(&run(program("completions").arg(shell)).await.ok(), &["remove-group", "dry-run"]);
    }
    run(&mut program("stats")).await.fails(2, "set DATABASE_URL");
    run(&mut program("list --since yesterday")).await.fails(2, "a span such as 2h");
}

#[tokio::test]
async fn a_password_is_never_printed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });

    let url = |account: &str, end: &str| format!("mysql://{account}@127.0.0.1:{port}{end}");
    let good = url("app:hunter2", "/shop");
    let cannot_connect = format!("cannot connect to database \"shop\" on 127.0.0.1:{port}");
    for (arguments, url, code, text) in [
        ("--help", good.clone(), 0, ""),
        ("send --help", good.clone(), 0, ""),
        ("", good.clone(), 2, "DATABASE_URL"),
        ("stats", good.clone(), 5, &cannot_connect),
        (&good, String::new(), 2, "://***@"),
        (&format!("show {good}"), String::new(), 2, "://***@"),
        (&format!("send jobs {good}"), String::new(), 2, "://***@"),
        ("stats", url("app:hunter2", ""), 2, "names no database"),
        ("stats", url("app:hunter2", "/shop?ssl-mode=hunter2"), 2, "not valid"),
        ("stats", url("app:hunter2#", "/shop"), 2, "percent-encoded"),
        // The part before the slash parses as this test's own listener.
        ("stats", url(&format!("127.0.0.1:{port}/hunter2"), "/shop"), 2, "percent-encoded"),
        ("stats", good.replace("mysql", "postgres"), 2, "mysql://"),
    ] {
        let ran = run(program(arguments).env("DATABASE_URL", url)).await.fails(code, text);
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
    }
}
