//! The peak resident memory of a process that does nothing but drain a backlog. Linux only.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use reliable_mq::Config;
use tokio::process::Command;
use url::Url;

use super::{Contender, Workload};
use crate::designs::{Design, Library};
use crate::figures::{Figure, Figures};
use crate::tally::Tally;
use crate::trial::Trial;

const PEAK: &str = "MB peak RSS";

pub fn many() -> Workload {
    let about = "a consumer process over a long backlog";
    Workload::new("memory", about, 2_000_000).with(library())
}

pub fn large() -> Workload {
    let about = "a consumer process over a backlog of large payloads";
    let mut workload = Workload::new("memory-large", about, 1_000);
    workload.size.payload_bytes = 1 << 20;
    workload.with(library())
}

fn library() -> Contender {
    Contender::new("library", run).at_most(150.0, PEAK)
}

async fn run(trial: Trial) -> Result<Figures> {
    let library = Library::open(&trial.database).await?;
    trial.fill(&library).await?;
    library.stop().await?;

    let clock = trial.start_clock().await?;
    let consumer = Command::new(std::env::current_exe()?)
        .arg(format!("--consume={}", trial.size.messages))
        .env("DATABASE_URL", trial.database.url.as_str())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let output = consumer.wait_with_output().await?;
    ensure!(output.status.success(), "consumer: {}", output.status);
    clock.until_settled(&library, trial.size.messages).await?;

    let kib: f64 = String::from_utf8(output.stdout)?.trim().parse()?;
    let value = kib * 1024.0 / 1e6;
    Ok(vec![Figure::new(value, PEAK)])
}

/// The consumer process. It prints its peak in KiB, of which the tally is a byte a message.
pub async fn consume(url: &Url, messages: usize) -> Result<()> {
    let library = Library::connect(url, 2, Config::default()).await?;
    let tally = Tally::new(messages);
    library.consume(tally.handler()).await?;
    tally.finish(&[&library]).await?;

    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let peak = peak.context("the kernel reports no peak memory")?;
    println!("{}", peak.trim_end_matches("kB").trim());
    Ok(())
}
