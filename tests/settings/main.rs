//! Tests that change a server's global settings, step its clock, restart it or read its counters. They take turns on
//! one private server, of the kind that `scripts/test` chose.

mod clock;
mod counters;
#[path = "../../faults/stage/clock.rs"]
mod faketime;
mod globals;
mod logins;
mod private;
#[allow(dead_code, unused_imports, reason = "this program needs only some of it")]
#[path = "../queue/support/mod.rs"]
mod support;
mod traffic;
