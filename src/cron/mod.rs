//! Sending messages on a schedule, once for each tick however many instances run.
//!
//! `builder` checks a schedule and gives it to the `scheduler`, which runs two loops. `reconcile`
//! keeps the stored definition that of the latest live registration, and `ticker` fires it.

mod advice;
mod builder;
mod fields;
mod liveness;
mod owners;
mod reconcile;
mod registry;
mod rule;
mod scheduler;
mod syntax;
mod ticker;

pub use builder::{CatchUp, ScheduleBuilder};
pub(crate) use owners::Owners;
pub(crate) use scheduler::Scheduler;
