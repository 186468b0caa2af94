//! The real program, against a real server.

mod changing;
#[allow(dead_code, unused_imports, reason = "this program needs only some of it")]
#[path = "../queue/support/mod.rs"]
mod common;
mod databases;
mod looking;
mod runs;
mod sending;
mod serving;
mod setup;
mod support;
mod tenants;
#[cfg(unix)]
mod terminal;
