//! Making the fixture, by the command in CONTRIBUTING.md.

use sqlx::{AssertSqlSafe, Row};

use super::*;

const HEAD: &str = "\
-- Schema version 2, as a process that was killed would have left it. Every later version must open and finish it.
-- tests/workflow/stored_format/make.rs dumped it from a real run, and replaced only the names of the hosts.
-- Each payload or key names the state of its message or run.
";

#[tokio::test]
#[ignore = "it writes the fixture"]
async fn make_the_fixture() {
    let db = Db::new().await;
    let queue = Program { mended: false, log: Log::pair().0 }.deploy(&db).await;
    let admin = queue.admin();
    let publish = |topic: &Topic<String>, payload: &str| queue.publish(topic, &payload.to_owned());
    let task = |tenant: &'static str, payload| publish(&TASKS, payload).tenant(tenant);
    let settle = async |payload: &str, state: &str| {
        db.wait_count(&format!("topic = 'tasks' AND payload = '\"{payload}\"' AND {state}"), 1)
            .await
    };

    admin.pause_tenant(&tenant("paused"), &by()).await.unwrap();
    let limits = LimitChange::new().weight(3).rate_limit(admin::RateLimit::new(50, HOUR));
    admin.set_limits(&tenant("busy"), limits, &by()).await.unwrap();
    task("acme", "done").dedup_key("once").header("language", "de").await.unwrap();
    task("acme", "retrying").await.unwrap();
    task("acme", "delayed").delay(WAIT).await.unwrap();
    task("acme", "dead").ordering_key("k").await.unwrap();
    task("acme", "blocked").ordering_key("k").await.unwrap();
    task("acme", "superseded").debounce("burst", WAIT).await.unwrap();
    task("acme", "debounced").debounce("burst", WAIT).await.unwrap();
    task("busy", "running").await.unwrap();
    task("held", "postponed").await.unwrap();
    settle("running", "status = 1").await;
    settle("postponed", "failures IS NOT NULL").await;
    task("busy", "low").priority(Priority::Low).await.unwrap();
    task("busy", "unique").dedup_key("unique").dedup_until(Until::Finished).await.unwrap();
    task("busy", "high").priority(Priority::High).await.unwrap();
    task("held", "queued").await.unwrap();
    publish(&TASKS, &large()).tenant("paused").await.unwrap();
    publish(&TASKS, "done without a tenant").await.unwrap();
    publish(&AUDITED, "kept").tenant("acme").await.unwrap();
    publish(&UNCONSUMED, "new").tenant("acme").await.unwrap();
    publish(&UNCONSUMED, "new and ordered").ordering_key("k").await.unwrap();
    db.run(r#"INSERT INTO mq_message (topic, payload, dedup_key) VALUES ('unconsumed', '"new and keyed"', 'k')"#)
        .await;

    for (key, status, _) in RUNS {
        if status == RunStatus::Pending {
            continue;
        }
        let mut tx = queue.begin().await.unwrap();
        queue.start(&mut tx, &FLOW, key, &0).tenant("acme").await.unwrap();
        tx.commit().await.unwrap();
        if status == RunStatus::Cancelled {
            reach(&queue, key, RunStatus::Waiting).await;
            admin.cancel_run("flow", key, &by()).await.unwrap();
        }
        reach(&queue, key, status).await;
    }
    signal(&queue, "sleeping", 3).await;
    wait_for(MESSAGES.map(String::from).to_vec(), async || messages(&db).await).await;
    db.wait_count(
        "state = 12 OR (topic LIKE 'workflow%' AND status = 0 AND execute_at < UTC_TIMESTAMP(6))",
        0,
    )
    .await;
    db.wait_count("topic LIKE 'workflow%' AND status = 1", 2).await;
    for topic in PAUSED {
        admin.pause(topic, None, &by()).await.unwrap();
    }
    start(&queue, "pending", 0).await;
    signal(&queue, "signalled", 2).await;
    wait_for(1, async || {
        db.number(
            "SELECT COUNT(*) FROM mq_step WHERE name = 'mq:undo' AND run_id IN
        (SELECT id FROM mq_message WHERE status = 1)",
        )
        .await
    })
    .await;

    let dump = dump(&db).await;
    assert_opens_whole(&Db::restored(&dump).await).await;
    std::fs::write(FIXTURE, dump).unwrap();
}

/// Not `mysqldump`, whose tables only its own kind of server takes.
async fn dump(db: &Db) -> String {
    let mut sql = format!("{HEAD}\n{INIT_SQL}\n{EFFECTS};\n");
    let mut snapshot =
        db.pool.begin_with("START TRANSACTION WITH CONSISTENT SNAPSHOT").await.unwrap();
    for table in db.texts("SHOW TABLES", 0).await.iter().filter(|table| *table != "mq_schema") {
        let columns = db.texts(format!("SHOW COLUMNS FROM {table}"), 0).await;
        let values = columns.iter().map(|column| match &**column {
            "host" | "server" => "'fixture'".into(),
            _ => format!("CAST(`{column}` AS BINARY)"),
        });
        let select = format!("SELECT {} FROM {table}", Vec::from_iter(values).join(", "));
        let rows = snapshot.fetch_all(AssertSqlSafe(select)).await.unwrap();
        let rows = rows.iter().map(|row| {
            let values = (0..row.len()).map(|column| literal(row.get_unchecked(column)));
            format!("({})", Vec::from_iter(values).join(","))
        });
        let rows = Vec::from_iter(rows).join(",\n");
        if !rows.is_empty() {
            sql += &format!("\nINSERT INTO {table} (`{}`) VALUES\n{rows};\n", columns.join("`, `"));
        }
    }
    sql
}

fn literal(value: Option<Vec<u8>>) -> String {
    let is_plain = |byte: &u8| (b' '..=b'~').contains(byte) && !b"\\'".contains(byte);
    match value {
        None => "NULL".into(),
        Some(bytes) if bytes.iter().all(is_plain) => {
            format!("'{}'", String::from_utf8(bytes).unwrap())
        }
        Some(bytes) => {
            format!("X'{}'", String::from_iter(bytes.iter().map(|it| format!("{it:02x}"))))
        }
    }
}
