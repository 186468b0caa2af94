//! Tests against a real server, each in a database of its own. `scripts/test` starts one.

mod admin_changes;
mod admin_control;
mod admin_looking;
mod batches;
mod cancellation;
mod consuming;
mod crashes;
mod dead_letters;
mod deduplication;
mod delays;
mod exactly_once;
mod groups;
mod locks;
mod model;
mod ordering;
mod outages;
mod purge;
mod retries;
mod sending;
mod setup;
mod shutdown;
mod support;
