//! `reliable-mq push` as a process.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::service::*;
use crate::support::*;

/// Arguments are split at spaces.
pub(crate) fn program(db: Option<&Db>, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_reliable-mq"));
    command.env_clear().envs(db.map(|db| ("DATABASE_URL", db.url())));
    command.args(arguments.split_whitespace()).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The exit code, and all that it printed.
pub(crate) async fn finish(child: Child) -> (i32, String) {
    let output = in_time(child.wait_with_output()).await.unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

pub(crate) fn terminate(child: &Child) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::TERM).unwrap();
}

pub(crate) async fn first_line(child: &mut Child) -> String {
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    in_time(lines.next_line()).await.unwrap().unwrap()
}

/// A directory that is deleted with this.
pub(crate) struct Scratch(pub(crate) std::path::PathBuf);

impl Scratch {
    pub(crate) fn new() -> Self {
        let path = std::env::temp_dir().join(format!("reliable-mq.{}", uuid::Uuid::new_v4()));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

async fn start_serving(db: &Db, arguments: &str) -> (Child, impl AsyncFn(&str) -> (u16, String)) {
    let arguments = format!("{arguments} --json --listen 127.0.0.1:0");
    let mut child = program(Some(db), &arguments).spawn().unwrap();
    let line: serde_json::Value = serde_json::from_str(&first_line(&mut child).await).unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = async move |path: &str| {
        let url = format!("{}{path}", line["url"].as_str().unwrap());
        let response = client.get(url).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    (child, get)
}

#[tokio::test]
async fn sigterm_lets_running_requests_end_and_starts_no_more() {
    let (db, gate) = (Db::new().await, Gate::new());
    db.plant(10, "topic, payload", "'jobs', n").await;
    let opened = gate.clone();
    let service = Port::new().serve(move |_| {
        let opened = opened.clone();
        async move { (opened.cancelled().await, ok()).1 }
    });
    let arguments = format!("push jobs --group g --to {} --concurrency 3", service.url);
    let (child, get) = start_serving(&db, &arguments).await;
    service.requests.reach(3).await;
    terminate(&child);
    wait_for(503, async || get("/health").await.0).await;
    gate.cancel();

    assert_eq!(finish(child).await.0, 0);
    assert_eq!(service.requests.len(), 3);
    assert_eq!(db.count("status = 2").await, 3);
    assert_eq!(db.count("status = 0 AND failures IS NULL").await, 7);
}

#[tokio::test]
async fn a_request_that_outlasts_the_grace_is_given_back_with_no_retry_used() {
    let (db, service) = (Db::new().await, Port::new().serve(|_| std::future::pending()));
    db.plant(1, "topic, payload", "'jobs', n").await;
    let arguments =
        format!("push jobs --group g --to {} --grace 100ms --max-retries 0", service.url);
    let child = program(Some(&db), &arguments).spawn().unwrap();
    service.requests.reach(1).await;
    terminate(&child);
    assert_eq!(finish(child).await.0, 0);
    assert_eq!(db.count("status = 0 AND retry_count = 0").await, 1);
}

#[tokio::test]
async fn an_outage_shows_in_its_health_and_log_and_no_secret_does() {
    let (db, port) = (Db::new().await, Port::new());
    db.plant(2, "topic, payload", "'jobs', n").await;
    let url = port.url.replace("://", "://ann:hunter2-1@") + "/hunter2-2?token=hunter2-3";
    let arguments =
        format!("push jobs --group g --to {url} --header x-key:hunter2-4 --retry 1ms,2ms");
    let (child, get) = start_serving(&db, &arguments).await;
    wait_for(true, async || get("/health").await.1.contains("unreachable")).await;
    let (status, health) = get("/health").await;
    assert_eq!(status, 200);

    let _service = port.serve(async |request| match request.number() {
        0 => reply("500 X", &format!("\x1b[2J {} {}", request.line, request.header("x-key"))),
        _ => ok(),
    });
    db.wait_count("status = 2 OR (status = 3 AND retry_count = 2)", 2).await;
    let bucket = r#"reliable_mq_handler_seconds_bucket{topic="jobs",group="g",le="30"}"#;
    assert!(get("/metrics").await.1.contains(bucket));
    terminate(&child);
    let (code, log) = finish(child).await;
    assert!(code == 0 && log.contains("unreachable") && log.contains("HTTP 500"), "{log}");
    let all = [log, health, db.failures(1).await.concat()];
    assert!(!all.concat().contains("hunter2") && !all[0].contains('\x1b'), "{all:?}");
}

#[tokio::test]
async fn https_needs_a_trusted_certificate_and_uses_no_retry_without_one() {
    const SERVE: &str = "
import http.server, ssl
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers['content-length']))
        self.send_response(204)
        self.end_headers()
server, tls = http.server.HTTPServer(('127.0.0.1', 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain('ours.pem', 'ours.key')
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
";
    let (db, dir) = (Db::new().await, Scratch::new());
    for name in ["ours", "other"] {
        let request = format!(
            "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
            -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -out {name}.pem -keyout {name}.key"
        );
        let mut openssl = Command::new("openssl");
        let output = openssl.args(request.split_whitespace()).current_dir(&dir.0).output().await;
        assert!(output.unwrap().status.success());
    }
    let mut python = Command::new("python3");
    python.args(["-c", SERVE]).current_dir(&dir.0).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut python = python.kill_on_drop(true).spawn().unwrap();
    let port = first_line(&mut python).await;
    let arguments = format!("push jobs --group g --max-retries 0 --to https://127.0.0.1:{port}");
    let trusting = |roots| {
        program(Some(&db), &arguments).env("SSL_CERT_FILE", dir.0.join(roots)).spawn().unwrap()
    };

    db.plant(1, "topic, payload", "'jobs', n").await;
    let (code, text) = finish(trusting("missing.pem")).await;
    assert!(code == 2 && text.contains("root certificates"), "{text}");
    let child = trusting("other.pem");
    db.wait_count("failures LIKE '%invalid peer certificate%'", 1).await;
    terminate(&child);
    finish(child).await;
    let _child = trusting("ours.pem");
    db.wait_status(DONE, 1).await;
}

#[tokio::test]
async fn a_cleartext_login_is_refused_unless_the_url_requires_tls() {
    let port = Port::new();
    let url = port.url.replace("http://", "mysql://ann:token@") + "/shop";
    for (mode, code, text) in [
        ("", 2, "needs TLS"),
        ("?ssl-mode=disabled", 2, "needs TLS"),
        ("?ssl-mode=preferred", 2, "needs TLS"),
        ("?ssl-mode=required", 5, "cannot connect"),
        ("?ssl-mode=verify_identity", 5, "cannot connect"),
    ] {
        let arguments = format!("stats --enable-cleartext-plugin --database-url {url}{mode}");
        let ran = finish(program(None, &arguments).spawn().unwrap()).await;
        assert!(ran.0 == code && ran.1.contains(text), "{ran:?}");
    }
}
