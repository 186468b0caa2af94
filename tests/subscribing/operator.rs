//! Patterns and backfills on the command line and in the dashboard.

use reliable_mq::dashboard::{Access, Dashboard};
use serde_json::{Value, json};

use crate::support::*;

const SECRET: &str = "correct-horse";

/// Three messages that `old` has handled, the first of them in 2020, and a pattern that came too late.
async fn late_pattern() -> (Db, Queue, Log) {
    let db = Db::new().await;
    let queue = db.queue().await;
    record(queue.subscribe(&JOBS).group("old")).await;
    send_range(&queue, 0..3).await;
    db.wait_status(DONE, 3).await;
    db.run("UPDATE mq_message SET created_at = '2020-01-01' WHERE payload = '0'").await;
    let seen = record(queue.subscribe_matching("jobs.#").group("<b>late")).await;
    wait_for(1, async || queue.admin().stats().await.unwrap()[0].instances).await;
    (db, queue, seen)
}

#[tokio::test]
async fn the_command_line_lists_backfills_and_removes_a_pattern() {
    let (db, _queue, seen) = late_pattern().await;
    let run = async |words: &str| {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_reliable-mq"));
        command.env("DATABASE_URL", db.url()).args(words.split(' '));
        let output = command.output().await.unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let says = |(code, text): (i32, String), expected, part: &str| {
        assert!(code == expected && text.contains(part), "{code}: {text}");
    };
    says(run("patterns").await, 0, "keeps it for others");
    says(run("stats").await, 0, "by pattern jobs.#");
    says(run("backfill jobs -g <b>late --since 1d --reason late").await, 4, "--yes");
    says(run("backfill jobs -g <b>late --since 1d --reason late -y").await, 0, "Gave 2 messages");
    assert_eq!(seen.take(2).await.iter().sum::<u64>(), 3);
    says(run("audit").await, 0, "backfill");

    says(run("remove-group jobs -g <b>late --force --reason x -y").await, 2, "remove that pattern");
    says(run("remove-pattern jobs.# --reason x -y").await, 3, "there is no pattern");
    says(run("remove-pattern jobs.# -g <b>late --reason x -y").await, 4, "--force");
    says(run("remove-pattern jobs.# -g <b>late --reason x -y --force").await, 0, "Removed");
    says(run("patterns").await, 0, "There is no pattern.");
}

#[tokio::test]
async fn the_dashboard_lists_backfills_and_removes_a_pattern() {
    let (_db, queue, seen) = late_pattern().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    let router: axum::Router = Dashboard::new(queue.admin(), Access::token(SECRET)).router();
    tokio::spawn(axum::serve(listener, router).into_future());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let page = async |path: &str| {
        let request = client.get(format!("{base}{path}")).bearer_auth(SECRET);
        request.send().await.unwrap().error_for_status().unwrap().text().await.unwrap()
    };
    let post = |path: &str| {
        client.post(format!("{base}{path}")).bearer_auth(SECRET).header("origin", &base)
    };

    let overview = page("/").await;
    assert!(
        overview.contains("change/remove-pattern") && !overview.contains("<b>late"),
        "{overview}"
    );
    let group = "topic=jobs&group=%3Cb%3Elate";
    assert!(page(&format!("/?{group}")).await.contains("change/backfill"));
    assert!(page(&format!("/change/backfill?{group}")).await.contains("name=\"since\""));
    let form = post(&format!("/change/backfill?{group}"))
        .header("content-type", "application/x-www-form-urlencoded");
    form.body("reason=late&since=2021-01-01T00%3A00")
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    assert_eq!(seen.take(2).await.iter().sum::<u64>(), 3);
    wait_for(false, async || queue.admin().stats().await.unwrap()[0].backfilling).await;

    let change = async |action: &str, topic: &str, force: bool| {
        let body = json!({ "filter": { "topic": topic, "group": "<b>late" }, "reason": "x", "force": force });
        let response = post(&format!("/api/change/{action}")).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json::<Value>().await.unwrap()["changed"].as_u64())
    };
    assert_eq!(change("backfill", "jobs", false).await, (200, Some(1)));
    assert_eq!(seen.take(1).await, [0]);
    assert!(page("/api/patterns").await.contains(r#""topics":["jobs"]"#));
    assert!(
        page("/change/remove-pattern?topic=jobs.%23&group=%3Cb%3Elate").await.contains("is in use")
    );
    assert_eq!(change("remove-pattern", "jobs.#", false).await.0, 409);
    assert_eq!(change("remove-pattern", "jobs.#", true).await.0, 200);
    assert_eq!(page("/api/patterns").await, "[]");
}
