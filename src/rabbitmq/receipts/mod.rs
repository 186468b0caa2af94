//! Receipts, which tell a sender what its consumer did with a message.

pub(super) mod deaths;
pub(super) mod journey;
pub(super) mod receipt;
pub(super) mod report;
pub(super) mod track;
