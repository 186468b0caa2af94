//! Connections to the broker, and what is declared on them.

pub(super) mod broker;
mod dial;
pub(super) mod repair;
pub(super) mod returns;
mod stream;
pub(super) mod topology;
