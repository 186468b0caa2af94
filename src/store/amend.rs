//! Cancelling or rescheduling a delayed message inside the caller's transaction.

use sqlx::{AssertSqlSafe, MySqlConnection};

use super::fault::within;
use super::insert::{classify, probe};
use super::lease::DEADLINE;
use super::rows::BY_ID;
use super::sql::{NOW, execute, fetch, get, literal};
use super::{Due, Store, failures};
use crate::Error;

/// Not due, and so not yet given to any group.
const AMENDABLE: &str =
    "(status = 0 AND stage = 0 AND group_id = 0 AND execute_at > UTC_TIMESTAMP(6))";

/// Names a message for [`cancel`](crate::Queue::cancel) or [`reschedule`](crate::Queue::reschedule).
///
/// A `u64` converts into an id, and a string into a deduplication key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Which {
    /// The id that `send` returned.
    Id(u64),
    /// The deduplication key that it was sent with.
    Key(String),
}

/// What became of a cancel or a reschedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
        let (id, key) = match self.peek(topic, which).await? {
            Ok(found) => found,
            Err(outcome) => return Ok(outcome),
        };
        let amend = async {
            let prefix = self.server.past_snapshot();
            let mut holder = None;
            if let Some(key) = &key {
                // Before the message, so that nothing can fail between the two writes below.
                let sql = format!(
                    "{prefix}SELECT message_id FROM mq_dedup WHERE topic = ? AND dedup_key = ? FOR UPDATE"
                );
                let lock = sqlx::query(AssertSqlSafe(sql)).bind(topic.as_bytes()).bind(key);
                holder = lock
                    .fetch_all(&mut *conn)
                    .await?
                    .first()
                    .map(|row| get::<u64>(row, 0))
                    .transpose()?;
            }
            let id = match (which, holder) {
                (Which::Key(_), None) => return Ok(Amended::NotFound),
                (Which::Key(_), Some(id)) => id,
                (Which::Id(_), _) => id,
            };
            let set = match due {
                Some(due) => format!("execute_at = {}, updated_at = {NOW}", due.sql()),
                None => failures::close("cancelled before it was due"),
            };
            let row = format!("id = {id} AND copy = 0");
            let mut sql = format!("{prefix}UPDATE {BY_ID} SET {set} WHERE {row} AND {AMENDABLE}");
            if due.is_none() && holder == Some(id) {
                // One packet, which the server finishes even if this future is dropped.
                sql += &format!(
                    "; {prefix}DELETE d FROM {BY_ID} STRAIGHT_JOIN mq_dedup d FORCE INDEX (PRIMARY)
                    ON d.topic = mq_message.topic AND d.dedup_key = mq_message.dedup_key
                    WHERE {row} AND status = 4 AND group_id = 0"
                );
            }
            Ok(if execute(conn, sql).await? > 0 { Amended::InTime } else { Amended::TooLate })
        };
        within(DEADLINE, amend).await.map_err(classify)
    }

    /// The message's id and key, if it may be amendable. Locking a row that is not there would lock
    /// a gap against other senders, so this looks first, on a connection of ours: at what is
    /// committed, and at what is not, which includes the caller's own sends.
    async fn peek(
        &self,
        topic: &str,
        which: &Which,
    ) -> sqlx::Result<Result<(u64, Option<Vec<u8>>), Amended>> {
        let topic = literal(topic);
        let id = match which {
            Which::Id(id) => id.to_string(),
            Which::Key(key) => {
                format!(
                    "(SELECT message_id FROM mq_dedup WHERE topic = {topic} AND dedup_key = {})",
                    literal(key)
                )
            }
        };
        let select = format!(
            "SELECT id, {AMENDABLE}, status = 4 AND group_id = 0,
                (SELECT d.dedup_key FROM mq_dedup d WHERE d.topic = m.topic AND d.dedup_key = m.dedup_key)
            FROM mq_message m FORCE INDEX (PRIMARY) WHERE id = {id} AND topic = {topic} LIMIT 1"
        );
        let sql = format!("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; {select}; {select}");
        let mut outcome = Amended::NotFound;
        for row in self.work.insist(|conn| Box::pin(fetch(conn, sql.clone()))).await? {
            match (get::<u8>(&row, 1)?, get::<u8>(&row, 2)?) {
                (1, _) => return Ok(Ok((get(&row, 0)?, get(&row, 3)?))),
                (_, 0) => outcome = Amended::TooLate,
                _ => {}
            }
        }
        Ok(Err(outcome))
    }
}
