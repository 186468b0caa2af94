//! The `reliable-mq` program. It parses, calls the library and prints.

mod commands;
mod confirm;
mod database;
mod filter;
mod lines;
mod output;
mod parse;
mod problem;
mod serve;
mod template;

use std::process::ExitCode;

use clap::Parser;

use commands::{Command, Context};
use database::Database;
use output::Out;
use problem::Problem;

const EXAMPLES: &str = "\
Examples:
  reliable-mq stats
  reliable-mq show --key ORDER_CREATED:42
  reliable-mq errors
  reliable-mq resend --topic order.created --reason 'the provider is back'

Exit codes: 0 done, 1 failed, 2 bad input, 3 not found, 4 refused, 5 database unusable,
6 outcome of a commit unknown, 130 interrupted";

/// Looks into a reliable-mq queue and changes it
#[derive(Parser)]
#[command(name = "reliable-mq", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Such as mysql://user:password@host/database
    #[arg(long, global = true, value_name = "URL", help_heading = "Global options")]
    #[arg(env = "DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// Print JSON, one object a line
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return problem::report_usage(&error),
    };
    let context = Context { database: Database::new(cli.database_url), out: Out::new(cli.json) };
    let result = cli.command.run(&context).await;
    context.database.disconnect().await;
    result.map_or_else(Problem::report, |()| ExitCode::SUCCESS)
}
