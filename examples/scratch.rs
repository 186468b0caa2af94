//! Runs a command in a throwaway database on the server in `DATABASE_URL`, and then drops it.
//! `scripts/demo` runs the other examples through this one, so that they leave nothing behind.
//!
//! ```text
//! cargo run --example scratch -- cargo run --example quickstart
//! ```

use std::process::ExitCode;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use url::Url;

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let program = arguments.next().context("usage: scratch COMMAND...")?;
    let server = std::env::var("DATABASE_URL").context("DATABASE_URL is not set")?;
    let mut server = Url::parse(&server).context("DATABASE_URL is not a URL")?;
    server.set_path("");

    let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let name = format!("mq_scratch_{}_{}", std::process::id(), now.as_micros());
    let mut database = server.clone();
    database.set_path(&name);

    // Listening first leaves no moment at which a signal would strand the database.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    execute(&server, format!("CREATE DATABASE {name}")).await?;

    let mut command = Command::new(&program);
    command.args(arguments).env("DATABASE_URL", database.as_str()).kill_on_drop(true);
    let code = tokio::select! {
        status = command.status() => status.map(|status| status.code().unwrap_or(1)),
        _ = interrupt.recv() => Ok(130),
        _ = terminate.recv() => Ok(143),
    };

    execute(&server, format!("DROP DATABASE {name}")).await?;
    let code = code.with_context(|| format!("could not run {}", program.display()))?;
    Ok(ExitCode::from(code as u8))
}

/// Connects each time, since the command may run for longer than the server keeps an idle client.
async fn execute(server: &Url, statement: String) -> Result<()> {
    let mut connection = MySqlConnection::connect(server.as_str())
        .await
        .context("could not connect to the server in DATABASE_URL")?;
    connection.execute(AssertSqlSafe(statement.as_str())).await.context(statement)?;
    Ok(connection.close().await?)
}
