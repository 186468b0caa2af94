//! Lanes. A lane is the rows of one topic, state and group, which the `by_lane` index keeps in order.

use std::sync::Arc;

use sqlx::mysql::MySqlRow;

use super::sql::{get, literal};
use super::{GroupId, Result, State};
use crate::time::Micros;

/// Zero, to add to what a `LIMIT 1` subquery selects. MySQL reads a hundred rows ahead for it, at
/// twenty times the cost, unless the row has a TEXT column in use.
pub(super) const ONE_ROW: &str = "0 * (m.headers IS NULL)";

/// A hint for a `SELECT` of [`Lane::entries`]. With the condition pushed down, MySQL notices the end
/// of a range only at a live entry, and an old snapshot can fill the next lane with dead ones.
pub(super) const STOP_AT_END: &str = "/*+ NO_ICP(m) */";

/// For a subquery. Ordering by the whole prefix of the index keeps the server from sorting.
pub(super) const INDEX_ORDER: &str = "ORDER BY m.topic, m.state, m.group_id, m.sort_key";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub(crate) topic: Arc<str>,
    pub(crate) group: GroupId,
    pub(crate) state: State,
}

impl Lane {
    pub(crate) fn new(topic: &Arc<str>, group: GroupId, state: State) -> Self {
        Self { topic: topic.clone(), group, state }
    }

    /// A condition for its rows among those of its topic.
    pub(super) fn condition(&self) -> String {
        format!("state = {} AND group_id = {}", self.state, self.group.0)
    }

    /// `FROM` and `WHERE` for the entries at or after `from`.
    pub(super) fn entries(&self, from: Position) -> String {
        let (topic, lane) = (literal(&*self.topic), self.condition());
        let Position { at: Micros(at), id } = from;
        format!(
            "FROM mq_message m FORCE INDEX (by_lane) WHERE topic = {topic} AND {lane}
            AND (sort_key > {at} OR (sort_key = {at} AND id >= {id}))"
        )
    }

    /// A condition for its rows of `mq_claim`. Any group may have claimed a new message.
    pub(super) fn brief_claims(&self) -> String {
        let lane =
            if self.state.is_new() { format!("state = {}", self.state) } else { self.condition() };
        format!("topic = {} AND {lane}", literal(&*self.topic))
    }
}

/// A place in a lane. Only ever a hint, because transactions commit out of order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    /// The `sort_key`, which in most lanes is a time.
    pub(crate) at: Micros,
    pub(crate) id: u64,
}

impl Position {
    pub(crate) const HEAD: Self = Self::at(Micros::EARLIEST);

    pub(crate) const fn at(at: Micros) -> Self {
        Self { at, id: 0 }
    }

    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
        Ok(Self { at: Micros(get(row, "sort_key")?), id: get(row, "id")? })
    }

    pub(super) fn next(self) -> Self {
        Self { id: self.id.saturating_add(1), ..self }
    }
}
