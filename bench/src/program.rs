//! Runs the `reliable-mq` program that `BENCH_CLI` names, on a trial's database.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use crate::database::Database;

pub fn command(database: &Database, arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(std::env::var_os("BENCH_CLI").context("BENCH_CLI is not set")?);
    command.args(arguments).arg("--json").env("DATABASE_URL", database.url.as_str());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    Ok(command)
}

/// Returns the objects that it printed, of which there is at least one.
pub async fn run(database: &Database, arguments: &[&str]) -> Result<Vec<Value>> {
    let output = command(database, arguments)?.output().await?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{arguments:?}: {}: {errors}", output.status);
    let objects = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let objects: Vec<_> = objects.collect::<Result<_, _>>()?;
    ensure!(!objects.is_empty(), "{arguments:?} printed nothing");
    Ok(objects)
}
