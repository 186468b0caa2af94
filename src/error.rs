//! The one error type.

/// What can go wrong in a call to the queue. Each variant says what to do next.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An input was refused before any SQL ran. The transaction is still usable.
    #[error("{0}")]
    InvalidInput(String),

    /// The connection is in no transaction, so nothing was sent.
    #[error("the connection is in no transaction: call `begin` before `send`")]
    NotInTransaction,

    /// The transaction was rolled back and nothing in it was sent. Run all of it again.
    #[error("the transaction was rolled back: run all of it again")]
    TransactionLost(#[source] Option<sqlx::Error>),

    /// The commit got no answer. Either all of the transaction was written, or none of it.
    #[error("the outcome of the commit is unknown")]
    CommitUnknown(#[source] sqlx::Error),

    /// The message is settled or belongs to another claim, so its transaction wrote nothing.
    #[error("the claim on the message was lost, so nothing was written")]
    ClaimLost,

    /// This queue already has a subscription to the topic in that group.
    #[error(
        "group {group:?} of topic {topic:?} is already subscribed: add `.replace()` to take over"
    )]
    AlreadySubscribed {
        /// The topic's name.
        topic: String,
        /// The group's name.
        group: String,
    },

    /// The queue or bridge was shut down. Sending still works, but nothing new can be started.
    #[error("the queue was shut down")]
    ShutDown,

    /// An admin call named a message, topic or group that does not exist.
    #[error("{0}")]
    NotFound(String),

    /// An admin change is not allowed in the current state, so nothing changed. The text says why.
    #[error("{0}")]
    Refused(String),

    /// The server, one of its settings or the schema would break a promise. The text names the cure.
    #[error("{0}")]
    Unsupported(String),

    /// Any other database error.
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}
