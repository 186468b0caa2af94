//! Connections to the broker, and what is declared on them.

pub(super) mod broker;
mod dial;
pub(super) mod repair;
mod stream;
pub(super) mod topology;
