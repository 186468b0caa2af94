//! `send`

use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;
use reliable_mq::{Config, Error, Outgoing, Priority, Queue, Raw, Topic, Tx};
use serde::Serialize;
use tokio::sync::mpsc;

use super::Context;
use crate::lines::{Line, Lines, bad_line};
use crate::output::human::counted;
use crate::output::{note, progress, warn};
use crate::parse;
use crate::problem::{Exit, Problem, Result};
use crate::template::Template;

const BATCH_LINES: usize = 1024;
const BATCH_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The topic
    topic: String,
    /// One JSON value on each line [default: standard input]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// What each message is sent with.
#[derive(clap::Args)]
struct Options {
    /// Make them due after this span, such as 15m
    #[arg(long, value_name = "SPAN", value_parser = parse::duration, conflicts_with_all = ["at", "ordering_key"])]
    delay: Option<Duration>,
    /// Make them due at this time: '2030-01-31 14:00' (UTC) or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse::time, conflicts_with = "ordering_key")]
    at: Option<SystemTime>,
    /// Among due messages, the higher goes first
    #[arg(long, value_name = "high|normal|low", value_parser = parse::priority, conflicts_with = "ordering_key")]
    priority: Option<Priority>,
    /// Close those that have not started after this span
    #[arg(long, value_name = "SPAN", value_parser = parse::duration)]
    expires_in: Option<Duration>,
    /// Set a header. It can be repeated
    #[arg(short = 'H', long, value_name = "NAME=VALUE", value_parser = parse::header)]
    header: Vec<(String, String)>,
    /// Skip a line whose key the topic already has. Braces take a field, as in 'order:{id}'
    #[arg(long, value_name = "KEY")]
    dedup_key: Option<Template>,
    /// Run those of one key in order. Braces take a field, as in '{customer.id}'
    #[arg(long, value_name = "KEY")]
    ordering_key: Option<Template>,
}

#[derive(Default)]
struct Batch {
    line_numbers: Vec<u64>,
    messages: Vec<Outgoing<Raw>>,
}

#[derive(Default, Serialize)]
struct Summary {
    sent: u64,
    duplicates: u64,
    first_id: Option<u64>,
    last_id: Option<u64>,
}

pub(super) async fn run(Context { database, out }: &Context, args: Args) -> Result {
    let topic = Topic::<Raw>::parse(args.topic)?;
    let (source, size) = open(args.file.as_deref())?;
    let queue = Queue::new(database.pool().await?.clone()).await?;
    let result = send(&queue, &topic, source, size, args.options).await;
    // The messages are committed, so nothing that goes wrong here may look like a failure.
    let stats =
        if result.is_ok() { queue.admin().stats().await.unwrap_or_default() } else { Vec::new() };
    queue.shutdown().await;

    let summary = result?;
    if stats.iter().any(|stats| stats.topic == topic.name() && stats.group.is_none()) {
        warn(&format!("no group consumes {:?} yet, so its messages wait", topic.name()));
    }
    let sentence = summary.sentence(topic.name());
    out.result(&summary, &sentence).map_err(|problem| problem.and(&sentence))
}

/// The input, and its size if it has one.
fn open(path: Option<&Path>) -> Result<(Box<dyn Read + Send>, Option<u64>)> {
    let Some(path) = path.filter(|path| *path != Path::new("-")) else {
        return Ok((Box::new(stdin()), None));
    };
    let opened = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
    let (metadata, file) = opened.map_err(|error| {
        Exit::BadInput.because(format!("cannot open {}: {error}", path.display()))
    })?;
    Ok((Box::new(file), metadata.is_file().then_some(metadata.len())))
}

async fn send(
    queue: &Queue,
    topic: &Topic<Raw>,
    source: Box<dyn Read + Send>,
    size: Option<u64>,
    options: Options,
) -> Result<Summary> {
    let typed = size.is_none() && stdin().is_terminal();
    if typed {
        note("Reading one JSON value a line, until the end of input (Ctrl-D).");
    }
    let bar = if typed {
        ProgressBar::hidden()
    } else {
        progress::bar(size).with_message(counted(0, "message"))
    };
    let lines = Lines::new(bar.wrap_read(source), Config::default().max_payload_bytes);

    let mut tx = queue.begin().await?;
    let result = match insert(queue, &mut tx, topic, read_ahead(lines, options), &bar).await {
        Ok(summary) => tx.commit().await.map(|()| summary).map_err(Problem::from),
        Err(problem) => {
            // If this fails the connection closes, which rolls back too.
            let _ = tx.rollback().await;
            Err(problem)
        }
    };
    // The reading thread may still hold the bar.
    bar.finish_and_clear();
    result.map_err(|problem| match problem.exit {
        Exit::CommitUnknown => {
            problem.and("Either all or none were sent: look before you repeat it")
        }
        _ => problem.and("Nothing was sent"),
    })
}

/// Parses the next batch while the server stores the last. An empty batch marks the end.
///
/// On a thread of its own, because a runtime would not shut down while a read blocks.
fn read_ahead(mut lines: Lines, options: Options) -> mpsc::Receiver<Result<Batch>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        loop {
            let batch = options.batch(&mut lines);
            let more = batch.as_ref().is_ok_and(|batch| !batch.messages.is_empty());
            if sender.blocking_send(batch).is_err() || !more {
                return;
            }
        }
    });
    receiver
}

async fn insert(
    queue: &Queue,
    tx: &mut Tx,
    topic: &Topic<Raw>,
    mut batches: mpsc::Receiver<Result<Batch>>,
    bar: &ProgressBar,
) -> Result<Summary> {
    let mut summary = Summary::default();
    while let Some(Batch { line_numbers, messages }) = batches.recv().await.transpose()? {
        if messages.is_empty() {
            return Ok(summary);
        }
        let results = queue.send_all(tx, topic, messages).await;
        for sent in results.map_err(|error| name_the_line(error, &line_numbers))? {
            if sent.duplicate {
                summary.duplicates += 1;
            } else {
                summary.sent += 1;
                summary.first_id.get_or_insert(sent.id);
                summary.last_id = Some(sent.id);
            }
        }
        bar.set_message(counted(summary.sent, "message"));
    }
    Err(Exit::Failed.because("reading stopped before the end of the input"))
}

/// The library names a refused message by its place in the batch.
fn name_the_line(error: Error, line_numbers: &[u64]) -> Problem {
    let text = error.to_string();
    let named = text.strip_prefix("message at index ").and_then(|rest| {
        let (index, what) = rest.split_once(": ")?;
        Some(bad_line(*line_numbers.get(index.parse::<usize>().ok()?)?, what))
    });
    named.unwrap_or_else(|| error.into())
}

impl Options {
    fn batch(&self, lines: &mut Lines) -> Result<Batch> {
        let (mut batch, mut bytes) = (Batch::default(), 0);
        while batch.messages.len() < BATCH_LINES && bytes < BATCH_BYTES {
            let Some(Line { number, json }) = lines.read()? else { break };
            if lines.count() > 1 && self.dedup_key.as_ref().is_some_and(Template::is_constant) {
                let text = "it has the first line's deduplication key: put a field in the key, as in 'order:{id}'";
                return Err(bad_line(number, text));
            }
            bytes += json.len();
            batch.line_numbers.push(number);
            batch.messages.push(self.message(&json).map_err(|what| bad_line(number, what))?);
        }
        Ok(batch)
    }

    fn message(&self, json: &str) -> std::result::Result<Outgoing<Raw>, String> {
        let mut message =
            Outgoing::new(&Raw::from(json)).priority(self.priority.unwrap_or_default());
        if let Some(lifetime) = self.expires_in {
            message = message.expires_in(lifetime);
        }
        if let Some(delay) = self.delay {
            message = message.delay(delay);
        }
        if let Some(time) = self.at {
            message = message.at(time);
        }
        if let Some(key) = &self.dedup_key {
            message = message.dedup_key(key.fill(json)?);
        }
        if let Some(key) = &self.ordering_key {
            message = message.ordering_key(key.fill(json)?);
        }
        Ok(self.header.iter().fold(message, |message, (name, value)| message.header(name, value)))
    }
}

impl Summary {
    fn sentence(&self, topic: &str) -> String {
        let mut sentence = match self.first_id.zip(self.last_id) {
            Some((id, _)) if self.sent == 1 => format!("Sent message {id} to {topic:?}."),
            Some((first, last)) => {
                format!(
                    "Sent {} to {topic:?}, from id {first} to {last}.",
                    counted(self.sent, "message")
                )
            }
            None if self.duplicates == 0 => "Sent nothing: the input is empty.".into(),
            None => "Sent nothing.".into(),
        };
        if self.duplicates > 0 {
            sentence += &format!(" Skipped {}.", counted(self.duplicates, "duplicate"));
        }
        sentence
    }
}
