//! Sending messages on a schedule, once for each tick however many instances run.

mod builder;
mod rule;
mod ticker;

pub use builder::{CatchUp, ScheduleBuilder};
pub(crate) use ticker::Ticker;
