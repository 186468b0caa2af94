//! The commands that serve HTTP.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use url::Url;

use crate::support::*;

async fn start(mut command: Command) -> (Child, Url) {
    let mut child = command.args(["--listen", "127.0.0.1:0", "--json"]).spawn().unwrap();
    let printed: Value =
        serde_json::from_str(&first_line(child.stdout.take().unwrap()).await).unwrap();
    (child, printed["url"].as_str().unwrap().parse().unwrap())
}

/// `line` is the method and the path. Returns the whole response.
async fn request(server: &Url, line: &str, headers: &str) -> String {
    let (host, mut response) = (server.authority(), String::new());
    let mut stream = TcpStream::connect(host).await.unwrap();
    stream
        .write_all(format!("{line} HTTP/1.0\r\nHost: {host}\r\n{headers}\r\n").as_bytes())
        .await
        .unwrap();
    in_time(stream.read_to_string(&mut response)).await.unwrap();
    response
}

#[tokio::test]
async fn metrics_follow_the_database() {
    let f = Fixture::new().await;
    let (_child, url) = start(f.command("metrics --interval 100ms")).await;
    f.handle(["no", "no", "ok"].map(message)).await;
    let page = in_time(async {
        loop {
            let page = request(&url, &format!("GET {}", url.path()), "").await;
            if page.contains("reliable_mq_dead_letters{topic=\"jobs\",group=\"g\"} 2\n") {
                return page;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    });
    has(&page.await, &["200 OK", "text/plain; version=0.0.4", "reliable_mq_up 1\n"]);
    f.run(&format!("metrics --listen {}", url.authority())).await.fails(1, "cannot listen");
}

#[tokio::test]
async fn the_dashboard_opens_only_with_its_token() {
    let f = Fixture::new().await;
    f.handle([message("no")]).await;
    let (_child, url) = start(f.command("dashboard")).await;
    let token = url.query().unwrap().strip_prefix("token=").unwrap();
    let bearer = |token: &str| format!("Authorization: Bearer {token}\r\n");
    has(&request(&url, "GET /", "").await, &["401 Unauthorized"]);
    has(&request(&url, &format!("GET /?token={token}"), "").await, &["set-cookie"]);
    has(&request(&url, "GET /", &bearer(token)).await, &["200 OK", "jobs"]);
    let (_other, other) = start(f.command("dashboard")).await;
    has(&request(&other, "GET /", &bearer(token)).await, &["401 Unauthorized"]);

    let (mut command, chosen) = (f.command("dashboard --read-only"), "a-long-secret-of-our-own");
    command.env("RELIABLE_MQ_TOKEN", chosen);
    let (_read_only, read_only) = start(command).await;
    assert!(!read_only.as_str().contains(chosen));
    has(&request(&read_only, "GET /", &bearer(chosen)).await, &["200 OK"]);
    has(&request(&read_only, "POST /api/change/pause", &bearer(chosen)).await, &["403 Forbidden"]);
    assert!(
        !request(&url, "POST /api/change/pause", &bearer(token)).await.contains("403 Forbidden")
    );
    f.run("dashboard --listen 127.0.0.1:0 --token short").await.fails(2, "at least 16");
}
