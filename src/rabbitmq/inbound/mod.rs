//! Taking deliveries from the broker's queues into the database.

pub(super) mod delivery;
pub(super) mod feed;
pub(super) mod listen;
