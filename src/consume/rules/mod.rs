//! The decisions of consuming, as pure functions.

pub(super) mod pick;
pub(super) mod policy;
pub(super) mod prefetch;
