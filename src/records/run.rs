//! Runs of workflows, as an operator or an API sees them.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Cursor;
use crate::Error;

/// An enum with a name for each variant. Tables hold its place in the list, so only add at the end.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$its_doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$its_doc])* #[serde(rename = $name)] $variant,)*
        }

        impl $type {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in lower case.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let found = Self::ALL.iter().copied().find(|it| it.as_str() == text);
                let names = [$($name),*].join(", ");
                found.ok_or_else(|| Error::invalid(format!("{text:?} is not one of: {names}")))
            }
        }
    };
}

named! {
    /// Where a run stands.
    RunStatus {
        /// It is due, and waits for a handler.
        Pending = "pending",
        /// An instance is executing it.
        Running = "running",
        /// It waits for a time, a signal, a retry, a child run or a fan-out.
        Waiting = "waiting",
        /// It cannot go on until an operator retries or cancels it. Its message is a dead letter.
        Stuck = "stuck",
        /// Its function returned a result.
        Done = "done",
        /// Its function returned an error, and its compensations have run.
        Failed = "failed",
        /// It was cancelled, and its compensations have run.
        Cancelled = "cancelled",
    }
}

named! {
    /// Which call of a run made a step.
    StepKind {
        /// `run.step`.
        Step = "step",
        /// `run.transaction`.
        Transaction = "transaction",
        /// `run.sleep`.
        Sleep = "sleep",
        /// `run.wait_for`.
        Signal = "signal",
        /// `run.child`.
        Child = "child",
        /// `run.fan_out`.
        FanOut = "fan-out",
        /// `run.compensate` or `run.compensate_transaction`.
        Compensation = "compensation",
    }
}

named! {
    /// Where a step stands. One that is in its first attempt has no record yet.
    StepStatus {
        /// It waits for its time, its signal, its next attempt, its child run or its messages.
        Waiting = "waiting",
        /// It has a result.
        Done = "done",
        /// It has failed for good.
        Failed = "failed",
        /// Its signal did not come in time.
        TimedOut = "timed out",
        /// It is a child run or a fan-out that was cancelled.
        Cancelled = "cancelled",
        /// It is a compensation that has not been needed.
        Registered = "registered",
    }
}

impl RunStatus {
    /// Whether it is done, failed or cancelled.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }
}

/// One run of a workflow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RunInfo {
    /// The id of its message, which holds its input.
    pub id: u64,
    /// The workflow's name.
    pub workflow: String,
    /// The key that it was started with.
    pub key: String,
    /// The tenant that it was started with.
    pub tenant: Option<String>,
    /// The status.
    pub status: RunStatus,
    /// It has failed or was cancelled, and its compensations have yet to finish.
    pub compensating: bool,
    /// Why it failed, was cancelled or is stuck, or waits for a retry outside its steps.
    pub error: Option<String>,
    /// What it last gave to `run.progress`.
    pub progress: Option<serde_json::Value>,
    /// The result of a run that is done, as text. A list leaves it out.
    pub result: Option<String>,
    /// The first 100 steps that it waits for. A list leaves them out.
    pub waiting_for: Vec<StepInfo>,
    /// When it was started.
    #[serde(with = "humantime_serde")]
    pub created_at: SystemTime,
    /// When it finished.
    #[serde(with = "humantime_serde")]
    pub ended_at: Option<SystemTime>,
}

/// One entry of a run's timeline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StepInfo {
    /// Its place in the timeline, which is in the order of each step's last change.
    pub position: u32,
    /// Its name. The waits for a signal are `signal:NAME`, `signal:NAME:2` and so on.
    pub name: String,
    /// The call that made it.
    pub kind: StepKind,
    /// The status.
    pub status: StepStatus,
    /// How many attempts have failed.
    pub failures: u32,
    /// The last failure.
    pub error: Option<String>,
    /// The first 1,000 bytes of its result, as text.
    pub result: Option<String>,
    /// The name of its signal, or the key of its child run.
    pub target: Option<String>,
    /// For a fan-out, how far its messages have come.
    pub fan_out: Option<FanOut>,
    /// When it was first reached.
    #[serde(with = "humantime_serde")]
    pub started_at: SystemTime,
    /// When it last changed, which for a finished step is its end.
    #[serde(with = "humantime_serde")]
    pub updated_at: SystemTime,
    /// While it waits: when its sleep ends, its signal times out or its next attempt is due.
    #[serde(with = "humantime_serde")]
    pub due_at: Option<SystemTime>,
}

/// What has become of the messages of a fan-out. With several groups, each counts by its worst ending.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FanOut {
    /// How many have been sent.
    pub sent: u32,
    /// Those that have yet to end in some group.
    pub unfinished: u32,
    /// Those that were handled.
    pub done: u32,
    /// The dead letters.
    pub dead: u32,
    /// Those that were closed.
    pub closed: u32,
    /// The places among the payloads, counted from 0, of the first 1,000 that are dead or closed.
    pub not_done: Vec<u32>,
}

/// Part of a list of runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RunPage {
    /// The runs. There may be few or none although more follow.
    pub runs: Vec<RunInfo>,
    /// Where to go on.
    pub next: Option<Cursor>,
}
