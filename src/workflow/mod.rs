#![doc = include_str!("../guide/links.md")]
#![doc = include_str!("../../docs/workflows.md")]

mod admin;
mod builder;
mod calls;
mod client;
mod engine;
mod execution;
mod names;
mod results;
mod run;
mod runner;
mod sending;

pub use crate::records::{FanOut, RunInfo, RunPage, RunStatus, StepInfo, StepKind, StepStatus};
pub use builder::WorkflowBuilder;
pub use calls::StepTx;
pub(crate) use engine::Engine;
pub use names::{Signal, Step, Workflow};
pub use run::Run;
pub use sending::{SignalBuilder, StartBuilder};

/// The most steps of one run, with its waits and compensations.
const MOST_STEPS: usize = 25_000;
/// Of a step's result, a run's result or a signal. As hexadecimal it fits in the smallest packet.
const RESULT_BYTES: usize = 256 << 10;
/// Of all the results of one run.
const HISTORY_BYTES: usize = 32 << 20;
