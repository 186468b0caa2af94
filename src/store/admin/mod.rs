//! The statements behind the admin API. They run on connections of their own.

mod action;
mod audit;
mod backlog;
mod by_ending;
mod by_id;
mod catalog;
mod change;
mod columns;
mod control;
mod counts;
mod doctor;
mod limits;
mod read;
pub(super) mod schedules;
mod selection;
mod stats;
mod step;
mod tenants;
mod walk;

pub(crate) use action::{Action, Obstacle};
pub(crate) use audit::Audit;
pub(crate) use backlog::MOST_TENANTS;
pub(crate) use catalog::Catalog;
pub(crate) use counts::LaneStats;
pub(crate) use limits::{StoredLimits, TenantChange};
pub(crate) use walk::{Found, Order, Walk};

use sqlx::mysql::MySqlRow;

use super::Store;
use super::sql::fetch;
use crate::store::Result;

impl Store {
    pub(super) async fn query(&self, sql: String) -> Result<Vec<MySqlRow>> {
        self.admin.insist(|conn| Box::pin(fetch(conn, sql.clone()))).await
    }
}
