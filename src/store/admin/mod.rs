//! The statements behind the admin API. They run on connections of their own.

mod audit;
mod catalog;
mod change;
mod control;
mod doctor;
mod read;
mod stats;
mod walk;

pub(crate) use audit::Audit;
pub(crate) use catalog::Catalog;
pub(crate) use change::Action;
#[cfg(feature = "rabbitmq")]
pub(super) use change::again;
pub(crate) use stats::LaneStats;
pub(crate) use walk::Walk;

use sqlx::mysql::MySqlRow;

use super::Store;
use super::sql::fetch;

/// The last failure, with its numbers taken out so that like errors compare equal.
fn error_pattern() -> String {
    format!(
        "REGEXP_REPLACE(LEFT(COALESCE({}, ''), 200), '[0-9]+', '#')",
        super::failures::LAST_ERROR
    )
}

impl Store {
    async fn query(&self, sql: String) -> sqlx::Result<Vec<MySqlRow>> {
        self.admin.insist(|conn| Box::pin(fetch(conn, sql.clone()))).await
    }
}
