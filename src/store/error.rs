//! Why a call to the store failed, and what that means for its transaction and its connection.

use std::io;
use std::time::Duration;

use sqlx::mysql::MySqlDatabaseError;

/// ER_SP_DOES_NOT_EXIST, which releasing a savepoint gives once its transaction has ended.
pub(super) const NO_SAVEPOINT: u16 = 1305;
pub(super) const NO_SUCH_TABLE: u16 = 1146;

/// What vtgate says while a shard has no primary to use. It has no error numbers for these.
const NO_PRIMARY: [&str; 16] = [
    "VT14002",
    "VT14003",
    "failed to automatically buffer",
    "VT15001",
    "VT09032",
    "code = Unavailable",
    "primary is not serving",
    "no healthy tablet",
    "no available tablet",
    "is either down or nonexistent",
    "is being resharded",
    "operation not allowed in state",
    "can't accept new connections",
    "wrong tablet type",
    "invalid tablet type",
    "code = Aborted desc = transaction",
];

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The server refused a statement, or the connection broke.
    #[error(transparent)]
    Sql(#[from] sqlx::Error),
    /// No connection could be opened, for whatever reason.
    #[error(transparent)]
    Connect(sqlx::Error),
    #[error("the database gave no answer in {0:?}")]
    TimedOut(Duration),
    /// Heartbeats show that a second server takes writes. The text names the cure.
    #[error("{0}")]
    SecondWriter(String),
    /// This queue cannot do that. The text names the cure.
    #[error("{0}")]
    Refused(String),
    /// The tables hold something that the queue never writes.
    #[error("{0}")]
    Unexpected(String),
    #[error("the connection broke during the commit")]
    CommitUnanswered,
}

impl Error {
    pub(crate) fn unexpected(what: impl ToString) -> Self {
        Self::Unexpected(what.to_string())
    }

    /// The server's error number.
    pub(super) fn number(&self) -> Option<u16> {
        let (Self::Sql(error) | Self::Connect(error)) = self else { return None };
        Some(error.as_database_error()?.try_downcast_ref::<MySqlDatabaseError>()?.number())
    }

    /// Another transaction won: a deadlock, a lock timeout, a stale snapshot or a cluster's veto.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self.number(), Some(1213 | 1205 | 1020 | 3101))
    }

    /// A read with `NOWAIT` met a lock.
    pub(super) fn is_locked(&self) -> bool {
        matches!(self.number(), Some(3572 | 1205))
    }

    /// The server stopped the statement at the time limit that it was given.
    pub(super) fn is_past_limit(&self) -> bool {
        matches!(self.number(), Some(3024 | 1969))
    }

    /// The server answers but takes no writes, as a former primary does.
    pub(super) fn is_read_only(&self) -> bool {
        match self.number() {
            // `read_only`, `innodb_read_only`, and a read-only schema or transaction.
            Some(1290 | 1836 | 1015 | 1036 | 1874 | 3989 | 1792) => true,
            // A node of Galera or Group Replication that has lost its cluster, or is stepping down.
            Some(1047 | 3100 | 3796 | 4094) => true,
            _ => false,
        }
    }

    /// As the answer to a `COMMIT`, it shows that nothing was committed. A node that loses its cluster
    /// during a commit may have passed the transaction on, so its errors do not show that.
    pub(super) fn refuses_commit(&self) -> bool {
        self.is_conflict() || (self.is_read_only() && !matches!(self.number(), Some(1047 | 3100)))
    }

    /// The connection is gone, or cannot be used again.
    pub(super) fn is_disconnect(&self) -> bool {
        use sqlx::Error::{Io, Protocol, Tls};
        match self.number() {
            // The server is shutting down, is offline, or has ended the session.
            Some(1053 | 3032 | 1927 | 4031 | 1152 | 1159 | 1161 | 1184) => true,
            // MySQL Router or ProxySQL has no server behind it.
            Some(2002 | 2003 | 2006 | 2013 | 9001) => true,
            // Vitess has no primary behind it, or has ended the transaction.
            Some(1105 | 1317) => NO_PRIMARY.iter().any(|text| self.to_string().contains(text)),
            Some(_) => false,
            None => match self {
                Self::Sql(error) | Self::Connect(error) => {
                    matches!(error, Io(_) | Protocol(_) | Tls(_))
                }
                _ => matches!(self, Self::TimedOut(_)),
            },
        }
    }

    /// The database cannot be used now, whatever the statement. A timeout alone does not show that.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::Connect(_) => true,
            Self::TimedOut(_) => false,
            // The numbers say that the server or the account has no connection left.
            _ => {
                self.is_read_only()
                    || self.is_disconnect()
                    || matches!(self.number(), Some(1040 | 1203 | 1226))
            }
        }
    }
}

/// The public errors carry sqlx's, which is the type that users already match on.
impl From<Error> for sqlx::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Sql(error) | Error::Connect(error) => error,
            Error::TimedOut(_) => io::Error::new(io::ErrorKind::TimedOut, error).into(),
            Error::CommitUnanswered => io::Error::other(error).into(),
            Error::SecondWriter(_) | Error::Refused(_) => Self::Configuration(error.into()),
            Error::Unexpected(_) => Self::Decode(error.into()),
        }
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(reason) => Self::Unsupported(reason),
            error => Self::Database(error.into()),
        }
    }
}

/// sqlx has no timeout of its own, and a vanished server sends nothing.
pub(super) async fn within<T, E: Into<Error>>(
    deadline: Duration,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let result = tokio::time::timeout(deadline, call).await;
    result.map_err(|_| Error::TimedOut(deadline))?.map_err(Into::into)
}
