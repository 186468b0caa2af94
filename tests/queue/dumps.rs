//! What other tools make of our tables: a backup restores, and a reader of the binary log goes on.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::support::*;

/// Runs one of MariaDB's client programs on the database. Returns its output, or its errors.
pub(crate) async fn client(
    db: &Db,
    program: &str,
    options: &[&str],
    input: &[u8],
) -> Result<Vec<u8>, String> {
    let url = url::Url::parse(&std::env::var("DATABASE_URL").unwrap()).unwrap();
    let encoded = url.password().unwrap_or_default().replace('+', "%2B").replace('&', "%26");
    let (password, _) = url::form_urlencoded::parse(encoded.as_bytes()).next().unwrap_or_default();
    let (server, mut command) = (server(), Command::new(program));
    command.args(["--no-defaults", "--protocol=tcp", "--host", server.get_host()]);
    command.args(["--port", &server.get_port().to_string(), "--user", server.get_username()]);
    command.args(options).arg(&db.name).env("MYSQL_PWD", &*password);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().expect("run scripts/test, or install mariadb-client");
    // The program stops reading at an error.
    let _ = in_time(child.stdin.take().unwrap().write_all(input)).await;
    let output = in_time(child.wait_with_output()).await.unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    if output.status.success() { Ok(output.stdout) } else { Err(errors) }
}

/// Every row of every table, with each value in hexadecimal.
pub(crate) async fn contents(db: &Db) -> Vec<String> {
    let mut rows = Vec::new();
    for table in db.texts("SHOW TABLES", 0).await {
        let columns = db.texts(format!("SHOW COLUMNS FROM {table}"), 0).await;
        let values = columns.iter().map(|name| format!("'{name}', HEX(CONCAT(`{name}`))"));
        let values = values.collect::<Vec<_>>().join(", ");
        let sql = format!("SELECT CONCAT_WS(' ', '{table}', {values}) FROM {table}");
        rows.extend(db.texts(sql, 0).await);
    }
    rows.sort();
    rows
}

#[tokio::test]
async fn the_backup_in_the_manual_restores() {
    let manual = include_str!("../../docs/tables.md");
    let options = manual.split_once("`mysqldump ").unwrap().1.split_once('`').unwrap().0;
    let options: Vec<&str> = options.split_whitespace().collect();
    let (db, restored) =
        (Db::restored(include_str!("../fixtures/schema-1.sql")).await, Db::empty().await);
    db.run("INSERT INTO mq_message (topic, payload, headers) VALUES (X'ff', X'00ff275c', '{\"é\": \"🦀\"}')")
        .await;

    let dump = client(&db, "mariadb-dump", &options, b"").await.unwrap();
    client(&restored, "mariadb", &[], &dump).await.unwrap();
    let rows = contents(&db).await;
    assert!(rows.len() > 80);
    assert_eq!(contents(&restored).await, rows);

    // The defaults, which place a new row in the index, have come along too.
    let mut placed = Vec::new();
    for db in [&db, &restored] {
        migrate(&db.pool).await.unwrap();
        db.run(
            "INSERT INTO mq_message (topic, payload, priority, execute_at, ordering_key)
            VALUES ('new', '1', 1, '2030-01-01', NULL), ('new', '22', 0, '2030-01-01', 'k')",
        )
        .await;
        let sql = "SELECT CONCAT_WS(' ', id, state, sort_key, size) FROM mq_message
            WHERE topic = 'new' ORDER BY id";
        placed.push(db.texts(sql, 0).await);
    }
    assert_eq!(placed[0], placed[1]);
}

/// Debezium parses all DDL in the binary log, and stops at a literal such as `TIMESTAMP'1970-01-01'`.
#[tokio::test]
async fn no_ddl_has_a_typed_time_literal() {
    let db = Db::new().await;
    let shown = db.texts("SHOW CREATE TABLE mq_message", 1).await.concat();
    for sql in [INIT_SQL.to_owned(), upgrade_sql(), shown] {
        let squeezed: String = sql.to_uppercase().split_whitespace().collect();
        assert!(squeezed.contains("1970-01-01"));
        for literal in ["TIMESTAMP'1", "DATE'1", "TIME'0"] {
            assert!(!squeezed.contains(literal), "{literal} in {sql}");
        }
    }
}
