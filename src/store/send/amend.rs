//! Cancelling or rescheduling a delayed message inside the caller's transaction.

use sqlx::MySqlConnection;

use super::insert::probe;
use crate::Error;
use crate::store::error::within;
use crate::store::rows::BY_ID;
use crate::store::sql::{CALLER_DEADLINE as DEADLINE, execute, fetch, get, literal, uncommitted};
use crate::store::state::{AMENDABLE, CANCELLED};
use crate::store::{Due, Result, Store, Transition, failures};

/// A message's id, and whether it has a deduplication key.
type Candidate = (u64, bool);

/// Names a message for [`cancel`](crate::Queue::cancel) or [`reschedule`](crate::Queue::reschedule).
///
/// A string converts into a deduplication key. A number converts into nothing, since an order's id
/// would then cancel some other order's message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Which {
    /// The id that `send` returned.
    Id(u64),
    /// The deduplication key that it was sent with.
    DedupKey(String),
}

impl From<&str> for Which {
    fn from(key: &str) -> Self {
        Self::DedupKey(key.into())
    }
}

impl From<String> for Which {
    fn from(key: String) -> Self {
        Self::DedupKey(key)
    }
}

impl From<&String> for Which {
    fn from(key: &String) -> Self {
        Self::DedupKey(key.clone())
    }
}

/// What became of a cancel or a reschedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "it may have been too late"]
#[non_exhaustive]
pub enum Amended {
    /// It takes effect, for every group, if the transaction commits.
    InTime,
    /// The message is due already, and may have been handled. Nothing changed.
    TooLate,
    /// The topic has no such message: it was never sent, or is cancelled or purged.
    NotFound,
}

impl Store {
    /// Moves the message to `due`, or with `None` cancels it.
    pub(crate) async fn amend(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        which: &Which,
        due: Option<Due>,
    ) -> Result<Amended, Error> {
        probe(conn, 1).await?;
        let (candidates, mut outcome) = self.peek(topic, which).await?;
        for candidate in candidates {
            let result = within(DEADLINE, self.amend_row(conn, candidate, due)).await;
            match self.finish_write(conn, result).await? {
                Amended::InTime => return Ok(Amended::InTime),
                Amended::TooLate => outcome = Amended::TooLate,
                Amended::NotFound => {}
            }
        }
        Ok(outcome)
    }

    async fn amend_row(
        &self,
        conn: &mut MySqlConnection,
        (id, keyed): Candidate,
        due: Option<Due>,
    ) -> Result<Amended> {
        let (prefix, row) = (self.server.past_snapshot(), format!("id = {id} AND copy = 0"));
        let mark = format!("owner = {}", fastrand::u32(1..));
        let set = match due {
            Some(due) => Transition::Reschedule.sql_due(&due.sql()),
            None => format!("{}, {mark}", failures::close("cancelled before it was due")),
        };
        // The clock is read after the lock: a brief claim leaves no other trace in the row.
        let mut sql = format!(
            "{prefix}SELECT 1 FROM {BY_ID} WHERE {row} FOR UPDATE;
            {prefix}UPDATE {BY_ID} SET {set} WHERE {row} AND {AMENDABLE}"
        );
        if due.is_none() && keyed {
            // In the same packet, which the server finishes even if this future is dropped. The mark
            // keeps it from looking for a key that another cancel took, which would lock a gap.
            // It is part of the key, because MySQL would read the key before it checks a condition.
            sql += &format!(
                "; {prefix}DELETE d FROM {BY_ID} STRAIGHT_JOIN mq_dedup d FORCE INDEX (PRIMARY)
                ON d.topic = mq_message.topic AND d.dedup_key = IF({mark}, mq_message.dedup_key, NULL)
                WHERE {row} AND d.message_id = {id}"
            );
        }
        if execute(conn, sql).await? > 0 {
            return Ok(Amended::InTime);
        }
        let sql = format!(
            "{prefix}SELECT 1 FROM {BY_ID} WHERE {row} AND NOT {CANCELLED} LOCK IN SHARE MODE"
        );
        Ok(if fetch(conn, sql).await?.is_empty() { Amended::NotFound } else { Amended::TooLate })
    }

    /// The rows that may be amendable, and the outcome if none is. Locking a row that is not there
    /// would lock a gap against other senders, so this looks first, on a connection of ours: at what
    /// is committed, and then at what is not, which includes the caller's own sends.
    async fn peek(&self, topic: &str, which: &Which) -> Result<(Vec<Candidate>, Amended)> {
        let topic = literal(topic);
        let id = match which {
            Which::Id(id) => id.to_string(),
            Which::DedupKey(key) => {
                format!(
                    "(SELECT message_id FROM mq_dedup WHERE topic = {topic} AND dedup_key = {})",
                    literal(key)
                )
            }
        };
        let select = format!(
            "SELECT id, {AMENDABLE} AS amendable, {CANCELLED} AS cancelled,
                EXISTS (SELECT 1 FROM mq_dedup d WHERE d.topic = m.topic AND d.dedup_key = m.dedup_key) AS keyed
            FROM mq_message m FORCE INDEX (PRIMARY) WHERE id = {id} AND topic = {topic} ORDER BY copy DESC LIMIT 1"
        );
        let sql = format!("{select}; {}", uncommitted(&select));
        let (mut candidates, mut outcome) = (Vec::new(), Amended::NotFound);
        for row in self.work.insist(|conn| Box::pin(fetch(conn, sql.clone()))).await? {
            match (get::<u8>(&row, "amendable")?, get::<u8>(&row, "cancelled")?) {
                (1, _) => candidates.push((get(&row, "id")?, get(&row, "keyed")?)),
                (_, 0) => outcome = Amended::TooLate,
                _ => {}
            }
        }
        candidates.dedup_by_key(|(id, _)| *id);
        Ok((candidates, outcome))
    }
}
