//! The statements behind heartbeats, recovery and the purge.

mod bridged;
mod instances;
mod misplaced;
pub(super) mod purge;
pub(super) mod recovery;
pub(super) mod statistics;
