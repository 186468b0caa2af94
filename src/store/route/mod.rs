//! Giving each group its copy of a new message, and passing ordering keys on.

pub(super) mod debts;
pub(super) mod follow_up;
mod keyed;
mod line_up;
pub(super) mod order;
mod placement;

use std::collections::{BTreeMap, BTreeSet};

use sqlx::{MySql, MySqlConnection, QueryBuilder};

use super::claim::take::{Taken, take_due};
use super::sql::{datetime, execute, shape};
use super::state::tenant_hash;
use super::{Group, GroupId, Lane, Progress, Result, Row, State, Store, Transition, Window};
use super::{groups, message, rows, settings, tenants};
use crate::Priority;
use crate::chunks::split;
use crate::time::Micros;
pub(super) use placement::{Placement, placements};

/// What one routing transaction did.
#[derive(Debug, Default)]
pub(crate) struct Routed {
    pub(crate) progress: Progress,
    /// The topic's groups, if they were read.
    pub(crate) groups: Option<Vec<Group>>,
    /// For each group and priority that got ready messages, the earliest due time among them.
    pub(crate) ready: BTreeMap<(GroupId, Priority), Micros>,
    /// Those that got queued messages. Here and in `ready`, [`GroupId::NONE`] means the topic's own lanes.
    pub(crate) queued: BTreeSet<(GroupId, Priority)>,
    /// It has closed ordered messages, which may have a key to pass on.
    pub(crate) superseded: bool,
    /// It has moved ordered messages to a group's own lane.
    pub(crate) diverted: bool,
}

impl Routed {
    fn note_ready(&mut self, group: GroupId, priority: Priority, due: Micros) {
        let earliest = self.ready.entry((group, priority)).or_insert(due);
        *earliest = due.min(*earliest);
    }
}

impl Store {
    /// Assigns the due messages of a topic's lane to all its groups, or queues those of a group's lane.
    pub(crate) async fn assign(&self, lane: &Lane, window: Window) -> Result<Routed> {
        self.work.run(|conn| Box::pin(self.assign_on(conn, lane, window))).await
    }

    async fn assign_on(
        &self,
        conn: &mut MySqlConnection,
        lane: &Lane,
        mut window: Window,
    ) -> Result<Routed> {
        let unassigned = lane.group == GroupId::NONE;
        if unassigned {
            window = window.shared_by(groups::of_topic(conn, &lane.topic).await?.len());
        }
        let Taken { listed, progress, .. } =
            take_due(conn, "BEGIN;", lane, window, self.instance).await?;
        // Read after the rows, so no group that came before their commit is missed.
        let groups = groups::of_topic(conn, &lane.topic).await?;
        let rows = message::load_for_copies(conn, listed, unassigned && groups.len() > 1).await?;
        self.commit_placements(conn, &lane.topic, placements(&rows, &groups), groups, progress)
            .await
    }

    async fn commit_placements(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        mut placements: Vec<Placement<'_>>,
        mut groups: Vec<Group>,
        mut progress: Progress,
    ) -> Result<Routed> {
        let with_tenants = placements.iter().filter(|it| it.row.content.tenant.is_some());
        let mut fair: BTreeSet<GroupId> = with_tenants.map(|it| it.group).collect();
        let newly = groups.iter().filter(|it| !it.settings.fair && fair.contains(&it.id));
        let newly: Vec<GroupId> = newly.map(|group| group.id).collect();
        if !newly.is_empty() {
            settings::make_fair(conn, newly).await?;
            groups = groups::of_topic(conn, topic).await?;
        }
        fair.extend(groups.iter().filter(|group| group.settings.fair).map(|group| group.id));

        let mut routed = Routed::default();
        let unblocked = placements.iter_mut().filter(|it| matches!(it.state, State::Ready(_)));
        for Placement { row, group, state, .. } in unblocked {
            if fair.contains(group) && row.execute_at <= progress.now {
                *state = State::Queued(row.priority);
                routed.queued.insert((*group, row.priority));
            } else {
                routed.note_ready(*group, row.priority, row.execute_at);
            }
        }
        self.place(conn, topic, &placements).await?;
        // Last, because the tenants cannot have a turn until the commit.
        tenants::enlist(conn, &placements).await?;
        execute(conn, "/* mq:route */ COMMIT").await?;
        if groups.is_empty() {
            // The last group was removed, so the messages stay for the next.
            (progress.rows, progress.more) = (0, None);
        }
        Ok(Routed { progress, groups: Some(groups), ..routed })
    }

    /// Writes locked rows into their groups.
    pub(super) async fn place(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        placements: &[Placement<'_>],
    ) -> Result<()> {
        let (copies, originals): (Vec<_>, Vec<_>) = placements.iter().partition(|it| it.is_copy);
        let mut updates: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for Placement { row, group, state, .. } in originals {
            updates.entry((group.0, *state)).or_default().push(row.id);
        }
        for ((group, state), ids) in updates {
            let transition = match state {
                State::Ready(_) => Transition::Ready.sql() + ",",
                State::Queued(_) => Transition::Enqueue.sql() + ",",
                State::Blocked => Transition::Block.sql() + ",",
                _ => String::new(),
            };
            rows::update(conn, &format!("{transition} group_id = {group}"), ids).await?;
        }
        let size = |copy: &&Placement<'_>| copy.row.content.bytes();
        for part in split(&copies, size, self.server.batch_bytes(), shape) {
            insert_copies(conn, topic, &copies[part]).await?;
        }
        Ok(())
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
        row.priority != Priority::Normal || row.expires_at.is_some() || row.apart.is_some()
    });
    let sharded = copies.iter().any(|copy| copy.row.content.shard_key.is_some());
    let (queued, hash) =
        (copies.iter().any(|it| matches!(it.state, State::Queued(_))), tenant_hash("?"));
    let mut query = QueryBuilder::<MySql>::new(format!(
        "INSERT INTO mq_message (id, copy, group_id, topic, payload, created_at, execute_at, state, sort_key{}{}{}) ",
        if labelled { ", holds_key, dedup_key, ordering_key, tenant, headers, marks" } else { "" },
        if special { ", priority, expires_at, apart" } else { "" },
        if sharded { ", shard_key" } else { "" },
    ));
    query.push_values(copies, |mut values, Placement { row, group, state, .. }| {
        let Row { id, content, created_at, execute_at, priority, expires_at, apart, .. } = row;
        values.push_bind(id.id).push_bind(group.copy()).push_bind(group.0);
        values.push_bind(topic.as_bytes()).push_bind(&content.payload);
        values.push_bind(datetime(*created_at)).push_bind(datetime(*execute_at));
        let is_ready = matches!(state, State::Ready(_) | State::Queued(_));
        let sort_key = match state {
            State::Ready(_) => Some(execute_at.0),
            State::Queued(_) => None,
            _ => Some(row.sort_key.0),
        };
        values.push_bind(state.code());
        if let Some((before, after)) = hash.split_once('?').filter(|_| queued) {
            values.push("COALESCE(").push_bind_unseparated(sort_key);
            values.push_unseparated(", ").push_unseparated(before);
            values.push_bind_unseparated(&content.tenant);
            values.push_unseparated(after).push_unseparated(")");
        } else {
            values.push_bind(sort_key);
        }
        if labelled {
            values
                .push_bind(is_ready && content.ordering_key.is_some())
                .push_bind(&content.dedup_key);
            values.push_bind(&content.ordering_key).push_bind(&content.tenant);
            values.push_bind(&content.headers).push_bind(i16::from(content.marks.0));
        }
        if special {
            values.push_bind(*priority as i8).push_bind(expires_at.map(datetime)).push_bind(apart);
        }
        if sharded {
            values.push_bind(&content.shard_key);
        }
    });
    Ok(query.build().execute(conn).await.map(drop)?)
}
