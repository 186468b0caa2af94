//! The lanes of the `by_lane` index. `init.sql` derives a row's lane from its other columns.

use std::fmt::{self, Display};
use std::sync::Arc;

use sqlx::mysql::MySqlRow;

use super::failures::not_declined_by;
use super::sql::{get, literal};
use super::{GroupId, Result};
use crate::Priority;
use crate::time::Micros;

/// A quick claim leaves its rows in their lane. Any that run longer than this are in the way, and
/// whoever meets them moves them to [`Kind::Running`].
pub(super) const LINGERING: &str = "(status = 1 AND updated_at NOT BETWEEN UTC_TIMESTAMP(6) - INTERVAL 1 SECOND AND UTC_TIMESTAMP(6) + INTERVAL 1 SECOND)";

/// Of the rows in a lane, those that `instance` has anything to do with.
pub(super) fn claimable(instance: u64) -> String {
    format!("((status <> 1 OR {LINGERING}) AND {})", not_declined_by(instance))
}

/// Zero, to add to what a `LIMIT 1` subquery selects. MySQL reads a hundred rows ahead for it, at
/// twenty times the cost, unless the row has a TEXT column in use.
pub(super) const ONE_ROW: &str = "0 * (m.headers IS NULL)";

/// A hint for a `SELECT` of [`Lane::entries`]. With the condition pushed down, MySQL notices the end
/// of a range only at a live entry, and an old snapshot can fill the next lane with dead ones.
pub(super) const STOP_AT_END: &str = "/*+ NO_ICP(m) */";

/// The lanes of finished messages begin here, so one look shows whether a topic has any other.
pub(super) const FINISHED: u64 = 1 << 31;

/// What a lane holds. The numbers up to 7 are also the values of the `stage` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// Sent, and in no group yet. Sorted by due time.
    New = 0,
    /// Has an ordering key, and has not joined that key's line. Sorted by id.
    Unsorted = 1,
    /// Pending in a group. Sorted by due time.
    Ready = 2,
    /// Pending, and may be what kills its process.
    Suspect = 3,
    /// Behind the holder of its ordering key. Sorted by key and id.
    Waiting = 4,
    /// Claimed, and out of the scan's way.
    Running = 5,
    /// Dead, with its callback still to run.
    Callback = 6,
    /// Finished, with its ordering key still to pass on.
    Handover = 7,
    /// Sorted by the time it finished, as the dead and the closed are.
    Done = 8,
    Dead = 9,
    Closed = 10,
}

impl Kind {
    pub(crate) fn has_priorities(self) -> bool {
        matches!(self, Self::New | Self::Ready)
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", *self as u8)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Lane {
    pub(crate) topic: Arc<str>,
    pub(crate) group: GroupId,
    pub(crate) kind: Kind,
    /// Only new and ready messages have a lane for each.
    pub(crate) priority: Priority,
}

impl Lane {
    pub(crate) fn new(topic: &Arc<str>, group: GroupId, kind: Kind) -> Self {
        let topic = topic.clone();
        Self { topic, group, kind, priority: Priority::Normal }
    }

    /// Every lane of a kind, the highest priority first.
    pub(crate) fn all(topic: &Arc<str>, group: GroupId, kind: Kind) -> impl Iterator<Item = Self> {
        let exists =
            move |priority: &Priority| kind.has_priorities() || *priority == Priority::Normal;
        let priorities = Priority::HIGHEST_FIRST.into_iter().filter(exists);
        priorities.map(move |priority| Self { priority, ..Self::new(topic, group, kind) })
    }

    pub(super) fn number(&self) -> u64 {
        let slot = match (self.kind, self.priority) {
            (Kind::New, Priority::High) => 11,
            (Kind::New, Priority::Low) => 12,
            (Kind::Ready, Priority::High) => 13,
            (Kind::Ready, Priority::Low) => 14,
            (kind @ (Kind::Done | Kind::Dead | Kind::Closed), _) => FINISHED + kind as u64,
            (kind, _) => kind as u64,
        };
        u64::from(self.group.0) * 16 + slot
    }

    /// `FROM` and `WHERE` for the entries at or after `from`.
    pub(super) fn entries(&self, from: Position) -> String {
        let (topic, lane) = (literal(&*self.topic), self.number());
        let Position { at: Micros(at), id } = from;
        format!(
            "FROM mq_message m FORCE INDEX (by_lane) WHERE topic = {topic} AND lane = {lane}
            AND (lane_at > {at} OR (lane_at = {at} AND id >= {id}))"
        )
    }
}

/// A place in a lane. Only ever a hint, because transactions commit out of order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub(crate) at: Micros,
    pub(crate) id: u64,
}

impl Position {
    pub(crate) const HEAD: Self = Self::at(Micros::EARLIEST);

    pub(crate) const fn at(at: Micros) -> Self {
        Self { at, id: 0 }
    }

    /// From the columns at these two places.
    pub(super) fn read(row: &MySqlRow, at: usize, id: usize) -> Result<Self> {
        Ok(Self { at: Micros(get(row, at)?), id: get(row, id)? })
    }

    pub(super) fn next(self) -> Self {
        Self { id: self.id.saturating_add(1), ..self }
    }
}
