//! The statements behind schedules.

mod schedulers;
mod schedules;

pub(crate) use schedulers::{Peer, Rank, Ranks};
pub(crate) use schedules::{Firing, Lookup, Schedule};
