//! How a group is named in memory and in SQL.

use std::fmt;
use std::sync::Arc;

use sqlx::mysql::MySqlRow;

use super::Result;
use super::sql::{get, literal, text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId(pub(super) u32);

impl GroupId {
    /// Of a row that is not assigned yet, and of the lanes that belong to a whole topic.
    pub(crate) const NONE: Self = Self(0);

    /// The `copy` column of the rows that are made for this group.
    pub(super) fn copy(self) -> i32 {
        self.0.cast_signed().wrapping_neg()
    }
}

/// A group as an instance remembers it. A restored dump can give the id to another group, so
/// whatever acts for a group checks the names too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GroupRef {
    pub(crate) id: GroupId,
    pub(crate) topic: Arc<str>,
    pub(crate) name: Arc<str>,
}

impl GroupRef {
    /// A condition for its row `g` of `mq_group`.
    pub(super) fn row(&self) -> String {
        let (id, topic, name) = (self.id.0, literal(&*self.topic), literal(&*self.name));
        format!("(g.id = {id} AND g.topic = {topic} AND g.name = {name})")
    }

    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
        let (topic, name) = (text(row, "topic")?.into(), text(row, "name")?.into());
        Ok(Self { id: GroupId(get(row, "group_id")?), topic, name })
    }
}

impl fmt::Display for GroupRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {:?} of topic {:?}", self.name, self.topic)
    }
}

/// The name of the group that keeps a topic's backlog while only patterns consume it. Nobody can
/// subscribe to it, and the first ordinary group takes it over.
pub(crate) const KEEPER: &str = "";

/// A condition that the row `m` of `mq_message` is in that group. Such a row may never start, so it must
/// not keep later sends from being stored.
pub(super) const IN_KEEPER: &str =
    "EXISTS (SELECT 1 FROM mq_group g WHERE g.id = m.group_id AND g.name = '')";
