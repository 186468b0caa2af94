//! Giving each new ordered message its key, or a place in line for it.

use std::collections::HashSet;

use sqlx::MySqlConnection;

use super::order::{Key, held, set_holders};
use super::{Placement, Routed, placements};
use crate::chunks::fitting;
use crate::store::backfill;
use crate::store::dedup::admit::{Admission, admit};
use crate::store::groups::Stage;
use crate::store::lane::{INDEX_ORDER, ONE_ROW, STOP_AT_END};
use crate::store::message::{self, Listed};
use crate::store::sql::{execute, fetch, get, literal};
use crate::store::topic_lock::try_begin_with_lock;
use crate::store::{
    Group, GroupId, Lane, Position, Progress, Result, Row, State, Store, Window, groups, rows,
};

impl Store {
    /// Takes the keys from the start of the window on, in a lane of ordered or of keyed messages.
    ///
    /// `None` if another instance has the topic's ordering keys, or if the lane waits for a backfill.
    pub(crate) async fn line_up(&self, lane: &Lane, window: Window) -> Result<Option<Routed>> {
        self.work.run(|conn| Box::pin(self.line_up_on(conn, lane, window))).await
    }

    async fn line_up_on(
        &self,
        conn: &mut MySqlConnection,
        lane: &Lane,
        window: Window,
    ) -> Result<Option<Routed>> {
        let Some(turn) = take_turn(conn, lane, window).await? else { return Ok(None) };
        if lane.state == State::NewKeyed {
            return self.commit_admitted(conn, &lane.topic, turn).await.map(Some);
        }
        let Turn { listed, groups, admission, progress } = turn;
        let rows = message::load_for_copies(conn, listed, groups.len() > 1).await?;

        let mut placements = admission.placements(&rows, &groups);
        let keys = placements.iter().map(|placement| Key {
            group: placement.group,
            bytes: placement.row.content.ordering_key.clone().unwrap_or_default(),
        });
        let keys: Vec<Key> = keys.collect();
        let (mut taken, mut holders) = (held(conn, &keys).await?, Vec::new());
        let behind = groups_with_earlier_messages(conn, lane, &groups).await?;
        for (placement, key) in placements.iter_mut().zip(&keys) {
            if behind.contains(&key.group) {
                placement.state = State::NewOrdered;
            } else if taken.insert(key.clone()) {
                holders.push((key, placement.row.id.id));
            } else {
                placement.state = State::Blocked;
            }
        }
        set_holders(conn, &holders).await?;
        let routed =
            self.commit_placements(conn, &lane.topic, placements, groups, progress).await?;
        let (superseded, diverted) = (!admission.closed.is_empty(), !behind.is_empty());
        Ok(Some(Routed { superseded, diverted, ..routed }))
    }
}

/// The first rows of a lane that is sorted by key, locked and admitted.
pub(super) struct Turn {
    pub(super) listed: Vec<Listed>,
    pub(super) groups: Vec<Group>,
    pub(super) admission: Admission,
    pub(super) progress: Progress,
}

/// Begins a transaction that has the topic's lock, unless another instance has that or the lane waits for a backfill.
async fn take_turn(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
) -> Result<Option<Turn>> {
    let Some(now) = try_begin_with_lock(conn, &lane.topic).await? else { return Ok(None) };
    // Only a guess at how much will be copied. The groups that count are read afterwards.
    let guess = groups::of_topic(conn, &lane.topic).await?.len();
    let (copying, window) = (guess > 1, window.shared_by(guess));
    // One snapshot, from the start of a key: if it shows a message, it shows the earlier ones too.
    let sql = format!(
        "SELECT {STOP_AT_END} id, copy, {columns}, {early} AS early {entries} ORDER BY sort_key, id LIMIT {limit}",
        early = ahead_of_its_key(lane),
        columns = Listed::columns(if copying { window.bytes / window.rows } else { 0 }),
        entries = lane.entries(Position::at(window.from.at)),
        limit = window.rows,
    );
    let mut found = fetch(conn, sql).await?;
    let mut listed = found.iter().map(Listed::read).collect::<Result<Vec<_>>>()?;
    let fit = fitting(listed.iter().map(|listed| listed.size), window.bytes);
    let full = fit < listed.len() || fit == window.rows;
    listed.truncate(fit);
    let last = listed.last().filter(|_| full);
    let more = last.map(Listed::position);
    let groups = groups::of_topic(conn, &lane.topic).await?;
    let own_backfill = backfill_of(&groups, lane.group);
    if own_backfill == Some(Stage::Copying) {
        return execute(conn, "COMMIT").await.map(|_| None);
    }
    found.truncate(fit);
    found.retain(|row| get(row, "early").is_ok_and(|early: bool| !early));
    let locked = rows::lock(conn, rows::ids(&found)?, &lane.condition()).await?;
    let cut = last.map(|last| last.row.sort_key);
    let ours = listed.iter_mut().filter(|it| locked.contains(&it.row.id)).collect();
    let group_ids = Vec::from_iter(groups.iter().map(|group| group.id));
    let admission = admit(conn, &lane.topic, ours, &group_ids, cut).await?;
    listed.retain(|it| !admission.closed.contains(&it.row.id));

    // A message that has to wait holds up the later ones of its key.
    let mut held_up = HashSet::new();
    listed.retain(|Listed { row, .. }| {
        let goes = locked.contains(&row.id) && !admission.waiting.contains(&row.id);
        let Some(key) = &row.content.ordering_key else { return goes };
        if !goes {
            held_up.insert(key.clone());
        }
        !held_up.contains(key)
    });
    if own_backfill.is_some() && window.from == Position::HEAD && !full && held_up.is_empty() {
        execute(conn, backfill::finish_sql(lane.group)).await?;
    }
    let bytes = listed.iter().map(|listed| listed.size).sum();
    let rows = listed.len() + admission.closed.len();
    let progress = Progress { now, rows, bytes, more, ..Progress::default() };
    Ok(Some(Turn { listed, groups, admission, progress }))
}

/// A condition for the rows of a group's lane that must wait, because an earlier message of their key is
/// still in no group. An operator's change to one group gives a message to all groups out of turn.
fn ahead_of_its_key(lane: &Lane) -> String {
    if lane.group == GroupId::NONE {
        return "FALSE".into();
    }
    String::from(
        "(m.id > (SELECT e.id FROM mq_message e FORCE INDEX (by_lane)
            WHERE e.topic = m.topic AND e.state = m.state AND e.group_id = 0 AND e.sort_key = m.sort_key
            ORDER BY e.topic, e.state, e.group_id, e.sort_key, e.id LIMIT 1)) IS TRUE",
    )
}

/// Those that have history to come, or resent messages that are not in line yet. The topic's new messages
/// join such a group's own lane, where all are taken in the order of their ids.
async fn groups_with_earlier_messages(
    conn: &mut MySqlConnection,
    lane: &Lane,
    groups: &[Group],
) -> Result<HashSet<GroupId>> {
    if lane.group != GroupId::NONE {
        return Ok(HashSet::new());
    }
    let sql = format!(
        "SELECT g.id FROM mq_group g WHERE g.topic = {topic} AND g.removed = 0 AND (
            SELECT {ONE_ROW} FROM mq_message m FORCE INDEX (by_lane)
            WHERE m.topic = {topic} AND m.state = {state} AND m.group_id = g.id {INDEX_ORDER} LIMIT 1) IS NOT NULL",
        topic = literal(&*lane.topic),
        state = State::NewOrdered,
    );
    let resent = fetch(conn, sql).await?;
    let filling = groups.iter().filter(|group| group.backfill.is_some()).map(|group| Ok(group.id));
    resent.iter().map(|row| get(row, 0).map(GroupId)).chain(filling).collect()
}

fn backfill_of(groups: &[Group], id: GroupId) -> Option<Stage> {
    groups.iter().find(|group| group.id == id)?.backfill
}

impl Admission {
    pub(super) fn placements<'a>(&self, rows: &'a [Row], groups: &[Group]) -> Vec<Placement<'a>> {
        let of_row = |row: &'a Row| {
            let gets =
                |it: &&Group| self.only_for.get(&row.id).is_none_or(|only| only.contains(&it.id));
            placements(
                std::slice::from_ref(row),
                &Vec::from_iter(groups.iter().filter(gets).cloned()),
            )
        };
        match self.only_for.is_empty() {
            true => placements(rows, groups),
            false => rows.iter().flat_map(of_row).collect(),
        }
    }
}
