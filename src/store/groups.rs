//! The consumer groups of each topic.

use std::collections::{HashMap, HashSet};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::sql::{fetch, get, list, literal, text};
use super::{GroupId, GroupRef, Result, Settings, Store};

/// What the database says of a [`GroupRef`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Current,
    /// An operator removed it.
    Removed,
    /// Its id is gone or belongs to another group, so the tables have been replaced.
    Stale,
}

#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) id: GroupId,
    pub(crate) name: String,
    /// By itself, or with its topic.
    pub(crate) paused: bool,
    pub(crate) settings: Settings,
    /// It was made for a pattern.
    pub(super) by_pattern: bool,
    pub(crate) backfill: Option<Stage>,
}

/// The [`Stage`] of a row `g` of `mq_group`.
const STAGE: &str =
    "(SELECT COALESCE(b.next_id > b.last_id, 0) FROM mq_backfill b WHERE b.group_id = g.id)";

/// How far the [backfill](super::backfill) of a group has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Copying,
    LiningUp,
}

impl Stage {
    fn read(row: &MySqlRow, column: &str) -> Result<Option<Self>> {
        let copied = get::<Option<u8>>(row, column)?;
        Ok(copied.map(|copied| if copied == 1 { Self::LiningUp } else { Self::Copying }))
    }
}

impl Group {
    /// The topic's groups, oldest first.
    pub(super) fn select(topic: &str) -> String {
        format!(
            "SELECT id, name, by_pattern, {PAUSED} AS held, {STAGE} AS stage, {}
            FROM mq_group g WHERE topic = {} AND removed = 0 ORDER BY id",
            Settings::COLUMNS,
            literal(topic)
        )
    }

    pub(super) fn read(row: &MySqlRow) -> Result<Self> {
        Ok(Self {
            id: GroupId(get(row, "id")?),
            name: text(row, "name")?,
            paused: get(row, "held")?,
            settings: Settings::read(row)?,
            by_pattern: get(row, "by_pattern")?,
            backfill: Stage::read(row, "stage")?,
        })
    }
}

/// A condition that the row `g` of `mq_group` is paused, by itself or with its topic.
pub(super) const PAUSED: &str =
    "(g.paused = 1 OR EXISTS (SELECT 1 FROM mq_paused_topic p WHERE p.topic = g.topic))";

impl Store {
    /// The topic's groups, oldest first.
    pub(crate) async fn groups(&self, topic: &str) -> Result<Vec<Group>> {
        self.work.run(|conn| Box::pin(of_topic(conn, topic))).await
    }

    /// The standing of each group, in their order.
    pub(crate) async fn standings(&self, groups: &[&GroupRef]) -> Result<Vec<Standing>> {
        let ids = list(groups.iter().map(|group| group.id.0).chain([0]));
        let sql = format!(
            "SELECT id AS group_id, topic, name, removed FROM mq_group WHERE id IN ({ids})"
        );
        let mut found = HashMap::new();
        for row in self.work.fetch(sql).await? {
            let removed = get::<u32>(&row, "removed")? > 0;
            let standing = if removed { Standing::Removed } else { Standing::Current };
            found.insert(GroupRef::read(&row)?, standing);
        }
        Ok(groups
            .iter()
            .map(|group| found.get(group).copied().unwrap_or(Standing::Stale))
            .collect())
    }

    /// The names of the topic's groups that were removed, and have not been registered since.
    pub(crate) async fn removed_names(&self, topic: &str) -> Result<HashSet<String>> {
        let sql = format!(
            "SELECT name FROM mq_group WHERE topic = {} GROUP BY name HAVING MIN(removed) > 0",
            literal(topic)
        );
        let rows = self.work.fetch(sql).await?;
        rows.iter().map(|row| text(row, "name")).collect()
    }

    /// Whether each of these distinct topics has a group that no pattern made.
    pub(crate) async fn all_have_groups(&self, topics: &[String]) -> Result<bool> {
        let sql = format!(
            "SELECT DISTINCT topic FROM mq_group WHERE removed = 0 AND by_pattern = 0 AND topic IN ({})",
            list(topics.iter().map(literal))
        );
        Ok(topics.is_empty() || self.work.fetch(sql).await?.len() == topics.len())
    }
}

/// The topic's groups as committed now, oldest first.
pub(super) async fn of_topic(conn: &mut MySqlConnection, topic: &str) -> Result<Vec<Group>> {
    fetch(conn, Group::select(topic)).await?.iter().map(Group::read).collect()
}
