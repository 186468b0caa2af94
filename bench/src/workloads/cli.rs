//! The `reliable-mq` program. Each time includes its start and its login.

use std::io::{BufWriter, Write};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Contender, MESSAGES, WIDE_BACKLOG, Workload, bulk, drain};
use crate::designs::{Kind, Library, TOPIC_NAME};
use crate::figures::{Figure, Figures, median_time, rate};
use crate::trial::Trial;
use crate::{program, seed};

pub const LARGE_TABLE: usize = 200_000;
/// The large table's rows for each one of the small table.
pub const TO_SMALL: usize = 100;

const READS: [(&str, &[&str]); 4] = [
    ("ms stats", &["stats"]),
    ("ms list", &["list"]),
    ("ms list dead", &["list", "--status", "dead"]),
    ("ms errors", &["errors"]),
];

pub fn send() -> Workload {
    Workload::new("cli-send", "`send` from a file", WIDE_BACKLOG)
        .needs("cli")
        .with(Contender::new("cli", send_file).versus("library", None).versus("bare", None))
        .with(bulk::contender("library", Kind::LIBRARY))
        .with(bulk::contender("bare", Kind::BARE))
}

pub fn admin() -> Workload {
    let about = "looking at a table, then a `resend` of its dead fifth";
    let contender = |name| Contender::new(name, look_and_resend);
    Workload::new("cli", about, LARGE_TABLE)
        .needs("cli")
        .with(contender("large").versus("small", None).versus("drain", None))
        .with(contender("small").share(TO_SMALL))
        .with(drain::plain("drain").share(5))
}

/// An untimed drain then checks what was stored.
async fn send_file(trial: Trial) -> Result<Figures> {
    let library = Library::open(&trial.database).await?;
    let file = tempfile::NamedTempFile::new()?;
    let mut lines = BufWriter::new(file.as_file());
    for order in trial.batches().flatten() {
        writeln!(lines, "{}", serde_json::to_string(&order)?)?;
    }
    lines.flush()?;
    trial.database.rest().await?;

    let start = Instant::now();
    program::run(&trial.database, &["send", TOPIC_NAME, &file.path().to_string_lossy()]).await?;
    let time = start.elapsed();
    trial.drain(&library).await?;
    Ok(rate(trial.size.messages, time, MESSAGES))
}

async fn look_and_resend(trial: Trial) -> Result<Figures> {
    let dead = seed::mixed(&trial).await?;
    let mut reads = Vec::new();
    for (unit, arguments) in READS {
        let read = async || program::run(&trial.database, arguments).await.map(drop);
        reads.push(Figure::new(median_time(5, read).await?, unit));
    }

    let resend = ["resend", "--topic", TOPIC_NAME, "--yes", "--reason", "a benchmark"];
    let start = Instant::now();
    let changed = &program::run(&trial.database, &resend).await?[0]["changed"];
    let time = start.elapsed();
    ensure!(*changed == dead, "{changed} of {dead} dead messages were resent");
    Ok([rate(dead, time, MESSAGES), reads].concat())
}
