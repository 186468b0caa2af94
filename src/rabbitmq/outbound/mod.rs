//! Publishing to the broker, and taking back what it could not deliver.

mod backpressure;
pub(super) mod batch;
pub(super) mod collect;
mod confirm;
pub(super) mod dead_letters;
pub(super) mod forward;
mod handler;
mod mend;
pub(super) mod publisher;
pub(super) mod resend;
pub(super) mod wire;
