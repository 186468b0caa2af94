//! Tests that change a server's global settings, restart it or read its counters. They take turns on
//! one private server, of the kind that `scripts/test` chose.

mod counters;
mod globals;
mod logins;
mod private;
#[allow(dead_code, unused_imports, reason = "this program needs only some of it")]
#[path = "../queue/support/mod.rs"]
mod support;
mod traffic;
