//! Starting, replacing and ending subscriptions.

pub(super) mod builder;
pub(super) mod registry;
mod rejoin;
