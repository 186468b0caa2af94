//! Closing messages that are past their deadline when a claim or a router reaches them.

use sqlx::MySqlConnection;

use super::Result;
use super::failures;
use super::rows::{self, Listed};
use crate::time::Micros;

pub(crate) const EXPIRED: &str = "expired: it was not started by its deadline";

/// Takes the expired out of these locked rows, so that they use up no limit and get no copies.
pub(super) async fn close_expired(
    conn: &mut MySqlConnection,
    listed: &mut Vec<Listed>,
    now: Micros,
) -> Result<()> {
    let is_expired = |listed: &mut Listed| listed.row.terms.expires_at.is_some_and(|at| at <= now);
    let expired: Vec<_> = listed.extract_if(.., is_expired).map(|listed| listed.row.id).collect();
    if expired.is_empty() {
        return Ok(());
    }
    rows::update(conn, &failures::close(EXPIRED), expired).await
}
