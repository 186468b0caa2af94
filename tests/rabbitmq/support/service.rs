//! The orders example in a real process: this test program, run again.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStdout, Command};

use super::{Db, Value, in_time};

/// The test that begins by calling [`run_if_child`].
const ENTRY: &str = "example::the_flow_runs_with_no_broker";
const VARIABLE: &str = "RELIABLE_MQ_TEST_SERVICE";
pub(crate) const TOKEN: &str = "a-token-for-the-tests";

/// Dropping it is `kill -9`.
pub(crate) struct Service {
    address: String,
    process: Child,
    _output: Lines<BufReader<ChildStdout>>,
}

pub(crate) fn url_of(db: &Db) -> String {
    let mut url = url::Url::parse(&std::env::var("DATABASE_URL").unwrap()).unwrap();
    url.set_path(&db.name);
    url.into()
}

fn command(arguments: &str, environment: &[(&str, &str)]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", ENTRY, "--nocapture"]).env(VARIABLE, arguments).env("PORT", "0");
    command.env_remove("LISTEN_ON").env_remove("ADMIN_TOKEN").envs(environment.iter().copied());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    command
}

/// What the example says as it refuses to start.
pub(crate) async fn refusal(arguments: &str, environment: &[(&str, &str)]) -> String {
    let mut process = command(arguments, environment).stderr(Stdio::piped()).spawn().unwrap();
    let _input = process.stdin.take();
    let output = in_time(process.wait_with_output()).await.unwrap();
    String::from_utf8_lossy(&output.stderr).into_owned()
}

impl Service {
    pub(crate) async fn start(arguments: &str, environment: &[(&str, &str)]) -> Self {
        let mut process = command(arguments, environment).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        loop {
            let line = in_time(output.next_line()).await.unwrap().expect("the service ended");
            if let Some((_, address)) = line.split_once("listening on http://") {
                return Self { address: address.to_owned(), process, _output: output };
            }
        }
    }

    /// The status, and the body as JSON, or else as a string. Each of `headers` ends in CRLF.
    pub(crate) async fn request(&self, line: &str, headers: &str, body: &str) -> (u16, Value) {
        let request = format!(
            "{line} HTTP/1.0\r\nHost: {}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n{headers}\r\n{body}",
            self.address,
            body.len(),
        );
        let (mut stream, mut response) =
            (TcpStream::connect(&self.address).await.unwrap(), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        in_time(stream.read_to_string(&mut response)).await.unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| body.into()))
    }

    /// Sends SIGTERM while an order's body has yet to come. The connection is returned.
    pub(crate) async fn terminate_during_order(&self, body_bytes: usize) -> TcpStream {
        let head = format!(
            "POST /orders HTTP/1.1\r\nHost: {}\r\nContent-Type: application/json\r\n\
            Content-Length: {body_bytes}\r\nExpect: 100-continue\r\n\r\n",
            self.address,
        );
        let mut stream = TcpStream::connect(&self.address).await.unwrap();
        stream.write_all(head.as_bytes()).await.unwrap();
        // The server asks for the body once its route is running.
        let mut go_on = [0; "HTTP/1.1 100 Continue\r\n\r\n".len()];
        in_time(stream.read_exact(&mut go_on)).await.unwrap();
        let process = Pid::from_raw(self.process.id().unwrap().cast_signed()).unwrap();
        kill_process(process, Signal::TERM).unwrap();
        stream
    }

    /// With the token.
    pub(crate) async fn call(&self, line: &str, body: &str) -> (u16, Value) {
        self.request(line, &format!("Authorization: Bearer {TOKEN}\r\n"), body).await
    }

    pub(crate) async fn ok(&self, line: &str) -> Value {
        let (status, body) = self.call(line, "").await;
        assert_eq!(status, 200, "{line}: {body}");
        body
    }
}

pub(crate) async fn run_if_child() {
    let Ok(arguments) = std::env::var(VARIABLE) else { return };
    let run = crate::orders_example::run(arguments.split_whitespace().map(str::to_owned).collect());
    let (mut input, mut sink) = (tokio::io::stdin(), tokio::io::sink());
    tokio::select! {
        result = run => eprintln!("{result:?}"),
        // Standard input closes when the test ends, however it ends.
        _ = tokio::io::copy(&mut input, &mut sink) => {}
    }
    std::process::exit(1);
}
