//! The `failures` column: a JSON array of `{"at", "error"}`, newest first.

use super::sql::{NOW, string};

const KEPT: usize = 5;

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
