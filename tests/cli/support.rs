//! Running the program, and filling its database.

use std::process::Stdio;
pub(crate) use std::time::Duration;

use reliable_mq::testing;
use reliable_mq::{Failure, Message, Outgoing, Queue, Raw, Topic};
pub(crate) use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

pub(crate) use crate::common::Db;

pub(crate) const JOBS: Topic<Raw> = Topic::new("jobs");
const DEADLINE: Duration = Duration::from_secs(40);

pub(crate) async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, future).await.expect("it did not finish")
}

/// Arguments are split at spaces, and `~` stands for a space inside one.
pub(crate) fn program(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_reliable-mq"));
    command.args(arguments.split_whitespace().map(|argument| argument.replace('~', " ")));
    for name in ["DATABASE_URL", "RELIABLE_MQ_BY", "RELIABLE_MQ_TOKEN", "CLICOLOR_FORCE"] {
        command.env_remove(name);
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) async fn finish(child: Child) -> Ran {
    let output = in_time(child.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

pub(crate) async fn run(command: &mut Command) -> Ran {
    finish(command.spawn().unwrap()).await
}

pub(crate) async fn first_line(stream: impl AsyncRead + Unpin) -> String {
    in_time(BufReader::new(stream).lines().next_line()).await.unwrap().unwrap()
}

impl Ran {
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn fails(self, code: i32, text: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(text),
            "expected {code} and {text:?}: {self:?}"
        );
        self
    }

    pub(crate) fn objects(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[track_caller]
pub(crate) fn has(text: &str, parts: &[&str]) {
    // Columns are as wide as their content, so runs of spaces count as one.
    let squeezed = text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    parts.iter().for_each(|part| assert!(squeezed.contains(part), "no {part:?} in:\n{text}"));
}

pub(crate) struct Fixture {
    pub(crate) db: Db,
    pub(crate) queue: Queue,
}

impl Fixture {
    pub(crate) async fn new() -> Self {
        let db = Db::empty().await;
        Self { queue: testing::queue(&db.pool).await.unwrap(), db }
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = program(arguments);
        command.env("DATABASE_URL", self.db.url());
        command
    }

    pub(crate) async fn run(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments)).await
    }

    pub(crate) async fn json(&self, arguments: &str) -> Vec<Value> {
        let ran = run(self.command(arguments).arg("--json")).await;
        assert_eq!(ran.code, Some(0), "{ran:?}");
        ran.objects()
    }

    pub(crate) async fn feed(&self, arguments: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut child = self.command(arguments).spawn().unwrap();
        // The program stops reading at a bad line.
        let _ = in_time(child.stdin.take().unwrap().write_all(input.as_ref())).await;
        finish(child).await
    }

    pub(crate) async fn send(&self, messages: impl IntoIterator<Item = Outgoing<Raw>>) {
        let mut tx = self.queue.begin().await.unwrap();
        self.queue.send_all(&mut tx, &JOBS, messages).await.unwrap();
        tx.commit().await.unwrap();
    }

    /// Has group `g` handle the messages, and leaves no subscription. Any payload but `ok` dies,
    /// with itself as the error.
    pub(crate) async fn handle(&self, messages: impl IntoIterator<Item = Outgoing<Raw>>) {
        self.subscribe().await;
        self.send(messages).await;
        testing::run_until_idle(&self.queue, DEADLINE).await.unwrap();
        self.queue.unsubscribe(&JOBS, "g").await;
    }

    pub(crate) async fn subscribe(&self) {
        let handler = |message: Message<Raw>| async move {
            match String::from_utf8_lossy(&message.payload) {
                text if text == "ok" => Ok(()),
                text => Err(Failure::permanent(text.into_owned())),
            }
        };
        self.queue.subscribe(&JOBS).group("g").concurrency(8).handle(handler).await.unwrap();
    }

    /// The `status` column, by id.
    pub(crate) async fn statuses(&self) -> Vec<u8> {
        sqlx::query_scalar("SELECT status FROM mq_message ORDER BY id")
            .fetch_all(&self.db.pool)
            .await
            .unwrap()
    }
}

pub(crate) fn message(payload: impl Into<Vec<u8>>) -> Outgoing<Raw> {
    Outgoing::new(&Raw(payload.into()))
}
