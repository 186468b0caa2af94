//! Going through the messages that match a filter, a bounded step at a time.
//!
//! The order is one that no message can change while it matches. Each that matches throughout is
//! then met exactly once, however the queue moves it between lanes.

use std::time::SystemTime;

use sqlx::mysql::MySqlRow;

use super::Catalog;
use super::action::{Action, Obstacle};
use super::columns::name;
use super::selection::Selection;
use crate::records::{Cursor, Filter, Status};
use crate::store::sql::{MOST_ROWS, get, micros, text, time};
use crate::store::{GroupId, Lane, Result, RowId};

/// The most rows that one step reads, unless it is asked for more matches than that allows.
pub(super) const STEP_ROWS: usize = MOST_ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    LowestId,
    HighestId,
    /// Only for done or closed messages, whose time of ending is final.
    LatestEnding,
}

impl Order {
    /// The order of a list.
    pub(crate) fn newest_first(filter: &Filter) -> Self {
        match (filter.id, filter.status) {
            (None, Some(Status::Done | Status::Closed)) => Self::LatestEnding,
            _ => Self::HighestId,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Walk {
    pub(super) selection: Selection,
    pub(super) order: Order,
    /// Where the matches can be. `None` if the filter names nothing that the index has.
    pub(super) lanes: Option<Vec<Lane>>,
    pub(super) id: Option<u64>,
    action: Option<Action>,
    with_errors: bool,
    /// The last row that was read.
    pub(crate) cursor: Option<Cursor>,
    pub(crate) finished: bool,
    /// How many rows a step reads. It grows while matches are rare.
    pub(super) stride: usize,
    pub(super) costs: Costs,
}

/// What a walk by id knows of the cost of its two ways to read.
#[derive(Debug, Default)]
pub(super) struct Costs {
    /// Rows of the primary key that did not match, since the last sort.
    pub(super) passed_over: usize,
    /// The entries of the lanes, or if it equals `counted_to` the least that there are.
    pub(super) entries: usize,
    pub(super) counted_to: usize,
}

/// A row that matches.
#[derive(Debug)]
pub(crate) struct Found {
    pub(crate) row: RowId,
    /// What keeps the walk's action from changing it.
    pub(crate) obstacle: Option<Obstacle>,
    /// Only from a walk [`with_errors`](Walk::with_errors).
    pub(crate) failure: Option<LastFailure>,
}

#[derive(Debug)]
pub(crate) struct LastFailure {
    pub(crate) topic: String,
    pub(crate) group: GroupId,
    pub(crate) at: SystemTime,
    /// Empty if none was recorded.
    pub(crate) error: String,
}

/// A row that a step has read, and the match that it is.
pub(super) type Seen = (Cursor, Option<Found>);

impl Walk {
    pub(crate) fn new(catalog: &Catalog, filter: &Filter, order: Order) -> Self {
        let indexed =
            filter.topic.is_some() || filter.group.is_some() || filter.implied_status().is_some();
        Self {
            selection: Selection::new(catalog, filter),
            order,
            lanes: (indexed && filter.id.is_none()).then(|| catalog.lanes(filter)),
            id: filter.id,
            action: None,
            with_errors: false,
            cursor: None,
            finished: false,
            stride: 0,
            costs: Costs::default(),
        }
    }

    /// In the order that `action` needs, and telling which rows it cannot change.
    pub(crate) fn for_action(catalog: &Catalog, filter: &Filter, action: Action) -> Self {
        // Ordered messages must become pending oldest first, and be closed newest first, or one
        // would run ahead of its turn.
        let order = if action == Action::Close { Order::HighestId } else { Order::LowestId };
        Self { action: Some(action), ..Self::new(catalog, filter, order) }
    }

    pub(crate) fn with_errors(self) -> Self {
        Self { with_errors: true, ..self }
    }

    /// Ends a walk towards higher ids once it is past `id`, so that it does not chase a sender.
    pub(crate) fn stop_past(&mut self, id: u64) {
        self.finished |= self.order == Order::LowestId && self.cursor.is_some_and(|at| at.id > id);
    }

    /// What [`read`](Self::read) expects.
    pub(super) fn columns(&self) -> String {
        let Self { selection, with_errors, .. } = self;
        let at = if self.order == Order::LatestEnding { "sort_key" } else { "0" };
        let obstacle = self.action.map_or("0".into(), |action| action.obstacle(selection));
        let (condition, error) = (&selection.condition, selection.error_column(*with_errors));
        let columns = format!(
            "id, copy, {at} AS ended, IF({condition}, {obstacle}, NULL) AS obstacle, {error} AS error_text"
        );
        match with_errors {
            true => format!("{columns}, topic, group_id, {} AS updated_us", micros("updated_at")),
            false => columns,
        }
    }

    pub(super) fn read(&self, found: &MySqlRow) -> Result<Seen> {
        let (row, error) = (RowId::read(found)?, text(found, "error_text")?);
        let place = Cursor { at: get(found, "ended")?, id: row.id, copy: row.copy };
        let obstacle =
            get::<Option<u8>>(found, "obstacle")?.filter(|_| self.selection.accepts(&error));
        let Some(obstacle) = obstacle else { return Ok((place, None)) };
        let failure = match self.with_errors {
            true => Some(LastFailure {
                topic: name(found, "topic")?,
                group: GroupId(get(found, "group_id")?),
                at: time(found, "updated_us")?,
                error,
            }),
            false => None,
        };
        Ok((place, Some(Found { row, obstacle: Obstacle::from_code(obstacle), failure })))
    }

    /// Keeps the first stride of the rows, in the walk's order.
    pub(super) fn sort(&self, seen: &mut Vec<Seen>) {
        seen.sort_unstable_by_key(|(place, _)| *place);
        seen.dedup_by_key(|(place, _)| *place);
        if self.order != Order::LowestId {
            seen.reverse();
        }
        seen.truncate(self.stride);
    }
}
