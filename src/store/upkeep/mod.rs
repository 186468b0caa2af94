//! The statements behind heartbeats, recovery and the purge.

mod bridged;
pub(super) mod instances;
pub(super) mod purge;
