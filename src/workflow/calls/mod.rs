//! The calls that a workflow's function makes on its run, one kind to a file.

mod child;
pub(super) mod compensate;
mod fan_out;
mod steps;
mod transaction;
mod waits;

pub(super) use child::tell_parent;
pub(super) use steps::encode;
pub use transaction::StepTx;
