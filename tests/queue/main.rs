//! Tests against a real server, each in a database of its own. `scripts/test` starts one.

mod admin_callbacks;
mod admin_changes;
mod admin_control;
mod admin_errors;
mod admin_looking;
mod admin_paging;
mod amending;
mod batches;
mod brief_claims;
mod brief_successors;
mod bystanders;
mod cancellation;
mod consuming;
mod crashes;
mod databases;
mod dead_letters;
mod deduplication;
mod delays;
mod deploys;
mod dumps;
mod exactly_once;
mod floods;
mod flow_control;
mod groups;
mod health;
mod large_payloads;
mod liveness;
mod locks;
mod migration;
mod model;
mod neighbours;
mod ordering;
mod outages;
mod payloads;
mod priorities;
mod proxies;
mod purge;
mod restores;
mod retries;
#[cfg(feature = "cron")]
mod schedule_holders;
#[cfg(feature = "cron")]
mod schedule_rules;
#[cfg(feature = "cron")]
mod schedules;
mod sending;
mod setup;
mod shutdown;
mod stored_format;
mod successors;
mod support;
mod tools;
