//! Every SQL statement, and the connections that run them.
//!
//! Our own transactions are READ COMMITTED. They take rows with `SKIP LOCKED` and then write them
//! by primary key, so they never wait for an application's transaction.

mod admin;
mod backfill;
#[cfg(feature = "rabbitmq")]
pub(crate) mod bridge;
mod claim;
#[cfg(feature = "cron")]
pub(crate) mod cron;
mod db;
mod declare;
mod dedup;
mod error;
mod failures;
mod group_ref;
mod groups;
mod lane;
mod marks;
mod message;
mod outcome;
mod patterns;
mod problems;
mod route;
mod rows;
mod scan;
mod schema;
mod send;
mod settings;
mod settle;
mod state;
#[cfg(all(test, feature = "testing"))]
mod state_tests;
mod tenants;
#[cfg(feature = "testing")]
pub(crate) mod testing;
mod topic_lock;
mod upkeep;
pub(crate) mod workflow;

pub(crate) use admin::{Action, Audit, Catalog, Found, LaneStats, Obstacle, Order, Walk};
pub(crate) use admin::{MOST_TENANTS, StoredLimits, TenantChange};
pub(crate) use backfill::Step;
pub(crate) use claim::Claimed;
pub(crate) use claim::brief::LEAST_ROWS as BRIEF_CLAIM_ROWS;
pub(crate) use claim::claimant::{Claimant, Request as LimitRequest};
pub(crate) use claim::handoff::Offer;
pub(crate) use claim::rate::Started;
pub(crate) use claim::runs::Head;
pub(crate) use claim::take::{EXPIRED_REASON, Progress, Window};
pub(crate) use db::autocommit::Autocommit;
pub(crate) use db::pooled_tx::{PooledTx, Spares, TxClaim};
pub(crate) use db::random::random_id;
pub(crate) use db::sharing::{DEFAULT_CONNECTIONS, LEAST_CONNECTIONS, Sharing};
pub(crate) use db::writers::OtherWriters;
pub(crate) use db::{PUBLISHERS, Store, WORK_CONNECTIONS};
use db::{connections, server, sql, vitess};
pub(crate) use declare::Wanted;
pub(crate) use error::{Error, Result};
pub(crate) use group_ref::{GroupId, GroupRef, KEEPER};
pub(crate) use groups::{Group, Standing};
pub(crate) use lane::{Lane, Position};
pub(crate) use marks::Marks;
pub(crate) use message::{Content, Counts, Row};
pub(crate) use outcome::{Outcome, Rewrite, RunPart, Settle, Settled};
pub(crate) use patterns::Pattern;
pub(crate) use route::Routed;
pub(crate) use route::order::Key;
pub(crate) use rows::{Fence, RowId};
pub(crate) use scan::Heads;
pub use schema::{INIT_SQL, UpgradeProgress, migrate, migrate_with_progress, upgrade_sql};
pub use send::amendment::{Amended, Which};
pub(crate) use send::draft::{Draft, Due};
pub use send::insert::Sent;
pub(crate) use send::insert::{Address, Guard};
use send::payloads;
pub(crate) use send::publish::Unpublished;
pub use send::statement::Statement;
pub(crate) use settings::{GroupLimits, Limits, Settings};
pub(crate) use state::{OrderingKey, SortedBy, State, Transition};
pub(crate) use upkeep::recovery::{Heartbeat, Stray};
pub(crate) use upkeep::statistics::Tally;
