//! Cancelling a message or rescheduling a delayed one, inside the caller's transaction.

use std::collections::BTreeMap;

use sqlx::MySqlConnection;

use super::amendment::{Amended, Which};
use super::cancel::{NEARLY_DUE, cancelled};
use crate::Error;
use crate::store::error::within;
use crate::store::rows::BY_ID;
use crate::store::sql::{
    CALLER_DEADLINE as DEADLINE, execute, fetch, get, join, literal, uncommitted,
};
use crate::store::state::{AMENDABLE, CANCELLED, UNTRIED, key_hash};
use crate::store::{Due, Marks, Result, State, Store, Transition, failures};

/// How many of a topic's new ordered messages a cancel looks through for its key.
const ORDERED_SEARCHED: usize = 1000;

/// A message that may be amended.
#[derive(Clone, Copy)]
struct Candidate {
    /// Its row is uncommitted and has not taken the key. Many senders can have such a row, so only the
    /// caller's own are amended.
    if_own: bool,
    /// It is to be cancelled, and a claim may come first.
    nearly_due: bool,
}

/// Tables and conditions for the rows with this key that the router has yet to admit. Both are literals.
///
/// Ordered rows are sorted by their ordering key. Those whose two keys differ have to be searched for.
fn unadmitted(topic: &str, key: &str, with_ordered: bool) -> Vec<String> {
    let lane = |state: State| {
        format!(
            "mq_message FORCE INDEX (by_lane) WHERE topic = {topic} AND state = {state} AND group_id = 0"
        )
    };
    let wanted = format!("dedup_key = {key} AND NOT {}", Marks::ADMITTED.sql());
    let by_hash = |state| format!("{} AND sort_key = {} AND {wanted}", lane(state), key_hash(key));
    let mut places = vec![by_hash(State::NewKeyed)];
    if with_ordered {
        places.push(by_hash(State::NewOrdered));
        places.push(format!(
            "(SELECT id AS near FROM {} ORDER BY sort_key, id LIMIT {ORDERED_SEARCHED}) f
            STRAIGHT_JOIN {BY_ID} ON id = f.near AND copy = 0 WHERE {wanted}",
            lane(State::NewOrdered)
        ));
    }
    places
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
        self.probe_transaction(conn, 1).await?;
        let (candidates, mut outcome) = self.find_amendable(topic, which, due.is_none()).await?;
        for (id, candidate) in candidates {
            let result = within(DEADLINE, self.amend_row(conn, id, candidate, due)).await;
            match self.finish_write(conn, result).await? {
                Amended::NotFound => {}
                _ if outcome == Amended::InTime => {}
                amended => outcome = amended,
            }
        }
        Ok(outcome)
    }

    async fn amend_row(
        &self,
        conn: &mut MySqlConnection,
        id: u64,
        Candidate { if_own, nearly_due }: Candidate,
        due: Option<Due>,
    ) -> Result<Amended> {
        let (prefix, row) = (self.server.past_snapshot(), format!("id = {id} AND copy = 0"));
        let try_lock = format!("{prefix}SELECT 1 FROM {BY_ID} WHERE {row} FOR UPDATE SKIP LOCKED");
        if if_own && fetch(conn, try_lock).await?.is_empty() {
            return Ok(Amended::NotFound);
        }
        if nearly_due {
            return Box::pin(self.cancel_due(conn, id)).await;
        }
        let set = match due {
            Some(due) => Transition::Reschedule.sql_due(&due.sql()),
            None => failures::because(Transition::Cancel, "cancelled before it was due"),
        };
        // The clock is read after the lock: a brief claim leaves no other trace in the row.
        let sql = format!(
            "{prefix}SELECT 1 FROM {BY_ID} WHERE {row} FOR UPDATE;
            {prefix}UPDATE {BY_ID} SET {set} WHERE {row} AND {AMENDABLE}"
        );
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
    async fn find_amendable(
        &self,
        topic: &str,
        which: &Which,
        cancel: bool,
    ) -> Result<(BTreeMap<u64, Candidate>, Amended)> {
        let topic = literal(topic);
        let columns = format!(
            "id, {AMENDABLE} AS amendable, {UNTRIED} AS untried, {NEARLY_DUE} OR NOT {AMENDABLE} AS nearly_due, {} AS cancelled",
            cancelled()
        );
        let by_id = |id: &str| {
            format!(
                "(SELECT {columns}, 0 AS waits FROM {BY_ID} WHERE id = {id} AND topic = {topic} ORDER BY copy DESC LIMIT 1)"
            )
        };
        let select = match which {
            Which::Id(id) => by_id(&id.to_string()),
            // Those that the router has yet to admit would otherwise get the key that a cancel frees.
            Which::DedupKey(key) => {
                let key = literal(key);
                let holder = by_id(&format!(
                    "(SELECT message_id FROM mq_dedup WHERE topic = {topic} AND dedup_key = {key})"
                ));
                let waiting = unadmitted(&topic, &key, cancel).into_iter();
                let waiting = waiting.map(|rows| format!("(SELECT {columns}, 1 FROM {rows})"));
                join([holder].into_iter().chain(waiting), " UNION ALL ")
            }
        };
        let sql = format!(
            "SELECT *, 0 AS if_own FROM ({select}) found; {}",
            uncommitted(&format!("SELECT *, waits AS if_own FROM ({select}) found"))
        );
        let (mut candidates, mut outcome) = (BTreeMap::new(), Amended::NotFound);
        for row in self.work.insist(|conn| Box::pin(fetch(conn, sql.clone()))).await? {
            let is = |column| get::<bool>(&row, column);
            // Behind a holder that has started, a row that waits for the key is no message of its own.
            let untried =
                cancel && is("untried")? && !(is("waits")? && outcome == Amended::TooLate);
            if is("amendable")? || untried {
                let new = Candidate { if_own: is("if_own")?, nearly_due: false };
                let candidate = candidates.entry(get(&row, "id")?).or_insert(new);
                candidate.nearly_due |= untried && is("nearly_due")?;
            } else if !is("cancelled")? {
                outcome = Amended::TooLate;
            }
        }
        Ok((candidates, outcome))
    }
}
