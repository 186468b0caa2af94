//! Taking deliveries from the broker's queues into the database.

mod batch;
pub(super) mod delivery;
pub(super) mod feed;
mod identity;
pub(super) mod listen;
mod turn;
