//! Deduplication keys. A row of `mq_dedup` names the message that last took its key, and the rows of that
//! message say whether it still holds it.
//!
//! A sender in Rust [takes](take) its key itself. For plain SQL and for debouncing, the router
//! [admits](admit) the message once it is committed.

pub(super) mod admit;
pub(super) mod free;
pub(super) mod holders;
pub(super) mod peek;
mod rules;
pub(super) mod take;

use crate::store::sql::{list, literal};

/// `FROM` and `WHERE` for the rows of these keys.
fn key_rows<'a>(topic: &str, keys: impl IntoIterator<Item = &'a [u8]>) -> String {
    format!(
        "FROM mq_dedup FORCE INDEX (PRIMARY) WHERE topic = {} AND dedup_key IN ({})",
        literal(topic),
        list(keys.into_iter().map(literal)),
    )
}

/// Ends an `INSERT` of keys, which then takes over those whose holder is in `ids`, a list as text.
fn take_over(ids: &str) -> String {
    format!(
        " ON DUPLICATE KEY UPDATE message_id = IF(FIND_IN_SET(message_id, {ids}), VALUES(message_id), message_id)"
    )
}
