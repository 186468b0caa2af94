//! Answering promptly when the database hangs, while a request that is merely slow takes its time.

use std::time::Duration;

use axum::response::{IntoResponse, Response};

use super::problem::Problem;
use crate::admin::Admin;

const SUSPECT_AFTER: Duration = Duration::from_secs(2);
const PING_DEADLINE: Duration = Duration::from_secs(4);

/// Only for a request that changes nothing, since it drops `answer` when it gives up.
pub(super) async fn watch(admin: &Admin, answer: impl Future<Output = Response>) -> Response {
    let hung = async {
        loop {
            tokio::time::sleep(SUSPECT_AFTER).await;
            if let Err(error) = admin.ping(PING_DEADLINE).await {
                return Problem::from(error).into_response();
            }
        }
    };
    tokio::select! { biased; response = answer => response, response = hung => response }
}
