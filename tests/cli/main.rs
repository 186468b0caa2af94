//! The real program, against a real server.

mod changing;
mod looking;
mod sending;
mod serving;
mod setup;
mod support;
#[cfg(unix)]
mod terminal;
