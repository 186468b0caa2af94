//! What a database error means for the transaction and the connection.

use std::io;
use std::time::Duration;

use sqlx::mysql::MySqlDatabaseError;

/// ER_SP_DOES_NOT_EXIST, which releasing a savepoint gives once its transaction has ended.
pub(super) const NO_SAVEPOINT: u16 = 1305;

pub(super) fn number(error: &sqlx::Error) -> Option<u16> {
    let error = error.as_database_error()?;
    Some(error.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

/// Another transaction won: a deadlock, a lock timeout, a stale snapshot or a cluster's veto.
pub(super) fn is_conflict(error: &sqlx::Error) -> bool {
    matches!(number(error), Some(1213 | 1205 | 1020 | 3101))
}

/// The server answers but takes no writes, as a former primary does.
pub(super) fn is_read_only(error: &sqlx::Error) -> bool {
    matches!(number(error), Some(1290 | 1792 | 1836 | 1047))
}

/// The connection is gone, or is about to be.
pub(super) fn is_disconnect(error: &sqlx::Error) -> bool {
    use sqlx::Error::{Io, Protocol, Tls};
    matches!(error, Io(_) | Protocol(_) | Tls(_))
        || matches!(number(error), Some(1053 | 1927 | 4031 | 1159 | 1161))
}

pub(crate) fn is_outage(error: &sqlx::Error) -> bool {
    is_read_only(error) || is_disconnect(error)
}

/// sqlx has no timeout of its own, and a vanished server sends nothing.
pub(super) async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    tokio::time::timeout(deadline, call).await.map_err(|_| {
        let text = format!("the database gave no answer in {deadline:?}");
        io::Error::new(io::ErrorKind::TimedOut, text)
    })?
}
