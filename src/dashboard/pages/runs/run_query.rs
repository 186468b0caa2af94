//! Which run a page is about.

use serde::Deserialize;

use crate::admin::RunInfo;
use crate::dashboard::Database;
use crate::dashboard::problem::Problem;

#[derive(Deserialize)]
pub(super) struct RunQuery {
    pub(super) workflow: String,
    pub(super) key: String,
    pub(super) after: Option<u32>,
}

impl RunQuery {
    pub(super) async fn find(&self, app: &Database) -> Result<RunInfo, Problem> {
        let missing =
            || Problem::not_found("there is no such run: it was never started, or has been purged");
        app.admin.run(&self.workflow, &self.key).await?.ok_or_else(missing)
    }
}
