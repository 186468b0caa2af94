//! Why a command ends early, and the exit code that tells a script.

use std::process::ExitCode;

use clap::CommandFactory;
use clap::error::ErrorKind;
use console::style;
use reliable_mq::Error;

use crate::output::{safe, to_stderr};

pub(crate) type Result<T = ()> = std::result::Result<T, Problem>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// The reader has had enough, as `head` does.
    PipeClosed = 0,
    Failed = 1,
    BadInput = 2,
    NotFound = 3,
    Refused = 4,
    Database = 5,
    CommitUnknown = 6,
    Interrupted = 130,
}

#[derive(Debug)]
pub(crate) struct Problem {
    pub(crate) exit: Exit,
    pub(crate) text: String,
}

impl Exit {
    pub(crate) fn because(self, text: impl Into<String>) -> Problem {
        Problem { exit: self, text: text.into() }
    }
}

impl Problem {
    /// Adds what the problem has left behind.
    pub(crate) fn and(self, consequence: &str) -> Self {
        self.exit.because(format!("{}. {consequence}", self.text.trim_end_matches('.')))
    }

    pub(crate) fn print(&self) {
        let label = style("error:").red().bold().for_stderr();
        to_stderr(format_args!("{label} {}", safe::line(&without_passwords(&self.text))));
    }

    pub(crate) fn report(self) -> ExitCode {
        if self.exit != Exit::PipeClosed {
            self.print();
        }
        ExitCode::from(self.exit as u8)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let exit = match error {
            Error::InvalidInput(_) => Exit::BadInput,
            Error::NotFound(_) => Exit::NotFound,
            Error::Refused(_) => Exit::Refused,
            Error::Unsupported(_) | Error::Database(_) | Error::TransactionLost(_) => {
                Exit::Database
            }
            Error::CommitUnknown(_) => Exit::CommitUnknown,
            _ => Exit::Failed,
        };
        exit.because(for_operators(&reliable_mq::Failure::from(error).to_string()))
    }
}

/// The library names its own function as the cure for a missing schema.
pub(crate) fn for_operators(text: &str) -> String {
    text.replace("call `reliable_mq::migrate`", "run `reliable-mq migrate`")
}

/// Prints help, or a mistake in the arguments. clap quotes a misplaced argument, which may be a URL.
pub(crate) fn report_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        let _ = error.print();
        return ExitCode::SUCCESS;
    }
    let text = match error.kind() {
        // clap would print the help itself, but counts DATABASE_URL as an argument.
        ErrorKind::MissingSubcommand => crate::Cli::command().render_help().to_string(),
        _ => error.to_string(),
    };
    to_stderr(safe::lines(without_passwords(&text).trim_end()));
    ExitCode::from(Exit::BadInput as u8)
}

fn without_passwords(text: &str) -> String {
    let arguments = std::env::args_os().chain(std::env::var_os("DATABASE_URL"));
    arguments.fold(text.to_owned(), |text, argument| {
        let argument = argument.to_string_lossy();
        match argument.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')) {
            Some((account, _)) => text.replace(&format!("://{account}@"), "://***@"),
            None => text,
        }
    })
}
