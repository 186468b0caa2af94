//! Giving each group its copy of a new message.

use std::collections::BTreeMap;

use sqlx::{MySql, MySqlConnection, QueryBuilder};

use super::sql::{datetime, execute};
use super::take::take;
use super::{GroupId, Kind, Lane, Progress, Result, Row, Store, Window, groups, rows};
use crate::Priority;
use crate::limits::split;
use crate::time::Micros;

/// What one routing transaction did.
#[derive(Debug)]
pub(crate) struct Routed {
    pub(crate) progress: Progress,
    /// Another instance has the topic's ordering keys, so nothing was done.
    pub(crate) busy: bool,
    /// The topic's groups, if they were read.
    pub(crate) groups: Option<Vec<GroupId>>,
    /// For each group and priority that got ready messages, the earliest due time among them.
    pub(crate) ready: BTreeMap<(GroupId, Priority), Micros>,
}

impl Routed {
    pub(super) fn new(progress: Progress) -> Self {
        Self { progress, busy: false, groups: None, ready: BTreeMap::new() }
    }

    pub(super) fn note_ready(&mut self, group: GroupId, priority: Priority, due: Micros) {
        let earliest = self.ready.entry((group, priority)).or_insert(due);
        *earliest = due.min(*earliest);
    }
}

/// Where one group's row of a message goes.
pub(super) struct Placement<'a> {
    pub(super) row: &'a Row,
    pub(super) group: GroupId,
    pub(super) stage: Kind,
    pub(super) is_copy: bool,
}

impl Placement<'_> {
    fn holds_key(&self) -> bool {
        self.stage == Kind::Ready && self.row.content.ordering_key.is_some()
    }
}

/// The oldest group gets the row itself and the others a copy. An assigned row is never copied.
pub(super) fn placements<'a>(rows: &'a [Row], groups: &[GroupId]) -> Vec<Placement<'a>> {
    let mut placements = Vec::new();
    for row in rows {
        let targets = match row.group {
            GroupId::NONE => groups,
            _ => std::slice::from_ref(&row.group),
        };
        placements.extend(targets.iter().enumerate().map(|(index, &group)| Placement {
            row,
            group,
            stage: Kind::Ready,
            is_copy: index > 0,
        }));
    }
    placements
}

impl Store {
    /// Assigns the due messages of a topic's [`Kind::New`] lane to all its groups.
    pub(crate) async fn fan_out(&self, lane: &Lane, window: Window) -> Result<Routed> {
        self.work
            .run(|conn| {
                Box::pin(async move {
                    let window = window.shared_by(groups::of_topic(conn, &lane.topic).await?.len());
                    let (listed, progress, _) =
                        take(conn, lane, window, false, self.instance).await?;
                    let rows = rows::load(conn, listed, rows::Purpose::Copy).await?;
                    // Read after the rows, so no group that came before their commit is missed.
                    let groups = groups::of_topic(conn, &lane.topic).await?;
                    let placements = placements(&rows, &groups);
                    let routed =
                        self.place(conn, &lane.topic, &placements, groups, progress).await?;
                    execute(conn, "COMMIT").await?;
                    Ok(routed)
                })
            })
            .await
    }

    pub(super) async fn place(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        placements: &[Placement<'_>],
        groups: Vec<GroupId>,
        progress: Progress,
    ) -> Result<Routed> {
        let mut routed = Routed::new(progress);
        if groups.is_empty() {
            // The last group was removed, so the messages stay for the next.
            (routed.progress.rows, routed.progress.more) = (0, None);
        }
        let mut originals: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let mut copies = Vec::new();
        for placement in placements {
            if placement.stage == Kind::Ready {
                routed.note_ready(
                    placement.group,
                    placement.row.terms.priority,
                    placement.row.execute_at,
                );
            }
            if placement.is_copy {
                copies.push(placement);
            } else {
                let place = (placement.group.0, placement.stage as u8, placement.holds_key());
                originals.entry(place).or_default().push(placement.row.id);
            }
        }
        for ((group, stage, holds_key), ids) in originals {
            let set = format!("group_id = {group}, stage = {stage}, holds_key = {holds_key}");
            rows::update(conn, &set, ids).await?;
        }
        let size = |copy: &&Placement<'_>| copy.row.content.bytes();
        for part in split(&copies, size, self.server.batch_bytes(), super::insert::shape) {
            insert_copies(conn, topic, &copies[part]).await?;
        }
        routed.groups = Some(groups);
        Ok(routed)
    }
}

/// By value, because on MariaDB an `INSERT ... SELECT` would make every sender wait.
async fn insert_copies(
    conn: &mut MySqlConnection,
    topic: &str,
    copies: &[&Placement<'_>],
) -> Result<()> {
    // Only the columns that some copy uses, since each costs the server time.
    let labelled = copies.iter().any(|copy| copy.row.content.is_labelled());
    let special = copies.iter().any(|Placement { row, .. }| {
        row.terms.priority != Priority::Normal
            || row.terms.expires_at.is_some()
            || row.apart.is_some()
    });
    let mut query = QueryBuilder::<MySql>::new(format!(
        "INSERT INTO mq_message (id, copy, group_id, stage, topic, payload, created_at, execute_at{}{}) ",
        if labelled { ", holds_key, dedup_key, ordering_key, headers" } else { "" },
        if special { ", priority, expires_at, apart" } else { "" },
    ));
    query.push_values(copies, |mut values, copy| {
        let Row { id, content, created_at, execute_at, terms, apart, .. } = copy.row;
        values.push_bind(id.id).push_bind(copy.group.0).push_bind(copy.group.0);
        values.push_bind(copy.stage as u8).push_bind(topic.as_bytes()).push_bind(&content.payload);
        values.push_bind(datetime(*created_at)).push_bind(datetime(*execute_at));
        if labelled {
            values.push_bind(copy.holds_key()).push_bind(&content.dedup_key);
            values.push_bind(&content.ordering_key).push_bind(&content.headers);
        }
        if special {
            values.push_bind(terms.priority as i8).push_bind(terms.expires_at.map(datetime));
            values.push_bind(apart);
        }
    });
    Ok(query.build().execute(conn).await.map(drop)?)
}
