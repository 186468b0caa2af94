//! The `failures` column in SQL. [`crate::history`] gives its format.

use super::sql::{NOW, string};
use crate::history::KEPT;

/// Of a dead letter whose callback failed for the last time.
pub(super) const CALLBACK_GIVEN_UP: &str = "(status = 3 AND callbacks_left = 0 AND stage = 6)";

pub(super) const LAST_ERROR: &str =
    "IF(JSON_VALID(failures), JSON_UNQUOTE(JSON_EXTRACT(failures, '$[0].error')), NULL)";

/// `column` with one more failure, whose text is the expression `error`.
pub(super) fn with(column: &str, error: &str) -> String {
    format!(
        "JSON_REMOVE(JSON_ARRAY_INSERT(
            IF(JSON_VALID({column}) AND {column} LIKE '[%', {column}, '[]'), '$[0]',
            JSON_OBJECT('at', DATE_FORMAT({NOW}, '%Y-%m-%dT%H:%i:%s.%fZ'), 'error', {error})
        ), '$[{KEPT}]')"
    )
}

/// The assignments that close a row, for this reason.
pub(super) fn close(reason: &str) -> String {
    let failures = with("failures", &string(reason));
    format!("status = 4, callbacks_left = 0, token = 0, updated_at = {NOW}, failures = {failures}")
}

/// A row that `instance` has not just declined to decode. It leaves such a row to the others for a
/// while, and then looks again, in case they have gone.
pub(super) fn not_declined_by(instance: u64) -> String {
    format!(
        "(failures IS NULL OR status <> 0 OR updated_at NOT BETWEEN {NOW} - INTERVAL 3 SECOND AND {NOW}
        OR failures NOT LIKE '[{{\"declined_by\":[%{instance}%')"
    )
}
