//! Giving a group the retained messages that were given out before it joined.
//!
//! A row of `mq_backfill` commits with the group, and is worked off in steps by any instance. The steps
//! walk the primary key, because a message changes lanes and never its id. Meanwhile nothing of the
//! topic is purged, so a message that has no row in the group has never had one.
//!
//! Ordered messages, old and new alike, wait in the group's own `NewOrdered` lane. Once all are there,
//! they line up in the order of their ids, and the transaction that empties the lane ends the backfill.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::failures::{GROUP_REMOVED, LAST_ERROR};
use super::message::Listed;
use super::route::Placement;
use super::rows::{self, BY_ID};
use super::sql::{NOW, execute, fetch, fetch_and_last, get, literal, micros, string, text};
use super::state::{ACTIVE, NO_HAND_OFF, UNTRIED, has_status, key_hash};
use super::topic_lock::begin_with_lock;
use super::{Audit, GroupId, Lane, Position, Result, Row, RowId, State, Store, Window, payloads};
use crate::chunks::fitting;
use crate::records::Status;
use crate::time::Micros;

/// How many rows of any topic one step looks at.
const STEP_ROWS: usize = 2000;
const STEP_BYTES: usize = 8 << 20;
/// How long to look for the topic's first id, before walking the whole table instead.
const BOUNDS_MILLISECONDS: usize = 2000;
/// Longer than the transaction that makes a group can last.
const JOINING: Duration = Duration::from_secs(60);

/// Nothing may be deleted from the topic of a row `g` of `mq_group`.
pub(super) const HOLDS_PURGE: &str = "EXISTS (SELECT 1 FROM mq_backfill b WHERE b.topic = g.topic)";

/// Which messages a backfill is for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backfill {
    pub(super) since: Micros,
    pub(super) sent_by: Option<Micros>,
    /// Only those that this group has.
    pub(super) source: Option<GroupId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Advanced,
    /// Someone else has the backfill, or its next message, for the moment.
    HeldUp,
    Finished,
}

impl Backfill {
    /// The statement that begins it, for the holder of the topic's lock.
    pub(super) fn insert(self, topic: &str, group: &str) -> String {
        format!(
            "REPLACE INTO mq_backfill (group_id, topic, since, source_id) SELECT id, topic, {since}, {source}
            FROM mq_group WHERE topic = {topic} AND name = {group} AND removed = 0;",
            since = self.since.0,
            source = self.source.map_or("NULL".into(), |group| group.0.to_string()),
            topic = literal(topic),
            group = literal(group),
        )
    }

    /// For each message among `ids` that the group lacks: `copy`, the row to copy if there is one, and
    /// whether it is `unrouted` or `untried`. A message that was cancelled, or closed in every group, is no history.
    fn missing(self, Lane { topic, group, .. }: &Lane, (first, last): (u64, u64)) -> String {
        format!(
            "SELECT id, MAX(size) AS bytes, MAX(apart) AS apart_bytes, MAX({unrouted}) AS unrouted, MIN({UNTRIED}) AS untried,
                MAX(IF({source} AND (NOT {closed} OR {LAST_ERROR} = {removed}), copy, NULL)) AS source
            FROM {BY_ID} WHERE id BETWEEN {first} AND {last} AND topic = {topic}
                AND {created} BETWEEN {since} AND {sent_by} AND (expires_at IS NULL OR expires_at > {NOW})
            GROUP BY id HAVING NOT MAX(group_id = {group}) AND (unrouted OR source IS NOT NULL) ORDER BY id",
            unrouted = unrouted(),
            source = self.source.map_or("group_id > 0".into(), |it| format!("group_id = {}", it.0)),
            closed = has_status(&[Status::Closed]),
            removed = string(GROUP_REMOVED),
            topic = literal(&**topic),
            created = micros("created_at"),
            since = self.since.0,
            sent_by = self.sent_by.map_or(i64::MAX, |time| time.0),
            group = group.0,
        )
    }
}

/// Due and in no group, so a claim or a router that has not heard of the new group may be at it.
fn unrouted() -> String {
    format!("(group_id = 0 AND {} AND execute_at <= {NOW})", has_status(&[Status::Pending]))
}

pub(super) fn finish_sql(group: GroupId) -> String {
    format!("DELETE FROM mq_backfill WHERE group_id = {}", group.0)
}

impl Store {
    /// The topic and group of each backfill.
    pub(crate) async fn backfills(&self) -> Result<Vec<(Arc<str>, GroupId)>> {
        let sql = "SELECT topic, group_id FROM mq_backfill";
        let rows = self.query(sql.into()).await?;
        rows.iter()
            .map(|row| Ok((text(row, "topic")?.into(), GroupId(get(row, "group_id")?))))
            .collect()
    }

    /// Begins one for a group that exists, and returns its entry in the audit log. `None` if the
    /// group has one already.
    pub(crate) async fn begin_backfill(
        &self,
        topic: &str,
        GroupId(group): GroupId,
        since: Micros,
        audit: &Audit,
    ) -> Result<Option<u64>> {
        // What was sent later reached the group by itself, and may have been purged from it since.
        let sent_by = format!("{} + {}", micros("changed_at"), Micros::span(JOINING));
        let insert = &format!(
            "INSERT IGNORE INTO mq_backfill (group_id, topic, since, sent_by)
            SELECT id, topic, {}, {sent_by} FROM mq_group WHERE id = {group}",
            since.0
        );
        self.admin
            .run(|conn| {
                Box::pin(async move {
                    execute(conn, begin_with_lock(topic) + "DO 0").await?;
                    if execute(conn, insert).await? == 0 {
                        return execute(conn, "COMMIT").await.map(|_| None);
                    }
                    let entry = audit.insert(conn, 0).await?;
                    let sql = format!(
                        "UPDATE mq_backfill SET audit_id = {entry} WHERE group_id = {group}; COMMIT"
                    );
                    execute(conn, sql).await.map(|_| Some(entry))
                })
            })
            .await
    }

    /// Does one bounded piece of a backfill.
    pub(crate) async fn backfill(&self, topic: &Arc<str>, group: GroupId) -> Result<Step> {
        let lane = &Lane::new(topic, group, State::NewOrdered);
        let step = self.work.run(|conn| {
            Box::pin(async move {
                let step = self.copy_some(conn, lane).await?;
                execute(conn, "/* mq:backfill */ COMMIT").await.map(|_| step)
            })
        });
        match step.await? {
            // The next message may be in a brief claim whose instance is gone.
            Some(Step::HeldUp) => self.write_out_lasting_claims().await.map(|()| Step::HeldUp),
            Some(step) => Ok(step),
            None => {
                let (from, rows, bytes) = (Position::HEAD, STEP_ROWS, STEP_BYTES);
                let routed =
                    self.line_up(lane, Window { from, rows, bytes, crowded: false }).await?;
                Ok(routed
                    .filter(|it| it.progress.rows > 0)
                    .map_or(Step::HeldUp, |_| Step::Advanced))
            }
        }
    }

    /// Leaves its transaction open. `None` says that everything has been copied.
    async fn copy_some(&self, conn: &mut MySqlConnection, lane: &Lane) -> Result<Option<Step>> {
        let job = format!("group_id = {}", lane.group.0);
        let sql = format!(
            "BEGIN; SELECT since, sent_by, source_id, audit_id, next_id, last_id FROM mq_backfill
            WHERE {job} FOR UPDATE SKIP LOCKED;
            SELECT COUNT(*) FROM mq_backfill b JOIN mq_group g ON g.id = b.group_id
            WHERE b.{job} AND g.topic = b.topic AND g.topic = {} AND g.removed = 0",
            literal(&*lane.topic)
        );
        let (locked, wanted) = fetch_and_last::<u8>(conn, sql).await?;
        let row = match (locked.first(), wanted) {
            (Some(row), 1) => row,
            (None, 1) => return Ok(Some(Step::HeldUp)),
            (None, _) => return Ok(Some(Step::Finished)),
            _ => return execute(conn, finish_sql(lane.group)).await.map(|_| Some(Step::Finished)),
        };
        let backfill = Backfill {
            since: Micros(get(row, "since")?),
            sent_by: get::<Option<i64>>(row, "sent_by")?.map(Micros),
            source: get::<Option<u32>>(row, "source_id")?.map(GroupId),
        };
        let (first, last) = match (get(row, "next_id")?, get(row, "last_id")?) {
            (Some(first), Some(last)) if first > last => return Ok(None),
            (Some(first), Some(last)) => (first, last),
            _ => self.bounds(conn, &lane.topic, backfill.since).await?,
        };
        let sql = format!(
            "SELECT COALESCE((SELECT id FROM {BY_ID} WHERE id BETWEEN {first} AND {last}
                ORDER BY id LIMIT 1 OFFSET {STEP_ROWS}), {last})"
        );
        let end: u64 = fetch_and_last(conn, sql).await?.1;
        let missing = fetch(conn, backfill.missing(lane, (first, end))).await?;
        let (mut rows, stop) = take(conn, &missing).await?;

        for row in &mut rows {
            row.content.marks = row.content.marks.as_sent();
        }
        let placements = rows.iter().map(|row| {
            let ordered = row.content.ordering_key.is_some();
            let state = if ordered { State::NewOrdered } else { State::Ready(row.priority) };
            Placement { row, group: lane.group, state, is_copy: true }
        });
        self.place(conn, &lane.topic, &placements.collect::<Vec<_>>()).await?;
        let next = stop.unwrap_or(end.saturating_add(1));
        let mut sql =
            format!("UPDATE mq_backfill SET next_id = {next}, last_id = {last} WHERE {job}");
        if let Some(audit) = get::<Option<u64>>(row, "audit_id")? {
            sql += &format!("; {}", Audit::count_sql(audit, rows.len()));
        }
        execute(conn, sql).await?;
        Ok(Some(if next > first { Step::Advanced } else { Step::HeldUp }))
    }

    /// The ids between which the topic's messages since then lie. Any that commits later is routed
    /// with the group.
    async fn bounds(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        since: Micros,
    ) -> Result<(u64, u64)> {
        let of_topic = format!(
            "{} COALESCE(MIN(id), 0), COALESCE(MAX(id), 0) FROM mq_message FORCE INDEX (by_lane)
            WHERE topic = {} AND ({ACTIVE} OR sort_key >= {})",
            self.server.select_within(BOUNDS_MILLISECONDS),
            literal(topic),
            since.0,
        );
        let rows = match fetch(conn, of_topic).await {
            Err(error) if error.is_past_limit() => {
                fetch(conn, "SELECT 0, COALESCE(MAX(id), 0) FROM mq_message").await?
            }
            rows => rows?,
        };
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        Ok((get(row, 0)?, get(row, 1)?))
    }
}

/// Reads the leading messages of `missing` for copying, and returns the id of the first that has to wait.
async fn take(conn: &mut MySqlConnection, missing: &[MySqlRow]) -> Result<(Vec<Row>, Option<u64>)> {
    let (mut sources, mut sizes, mut large, mut new) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut untried = Vec::new();
    for row in missing {
        let id = get(row, "id")?;
        match get(row, "source")? {
            Some(copy) => {
                sources.push(RowId { copy, id });
                untried.extend(get::<bool>(row, "untried")?.then_some(RowId { copy, id }));
                sizes.push(get::<u32>(row, "bytes")? as usize);
                large.extend(get::<Option<u32>>(row, "apart_bytes")?.map(|_| id));
            }
            None => new.push(RowId { copy: 0, id }),
        }
    }
    // Whoever locks these next reads the groups afterwards. A hand-off may have read them already, so
    // the token that it expects is changed.
    let mut locked = rows::lock(conn, new.clone(), &unrouted()).await?;
    let offered = rows::read(conn, "token", locked.iter().copied(), "AND token > 1").await?;
    rows::update(conn, NO_HAND_OFF, rows::ids(&offered)?).await?;
    // An open transaction may have cancelled these, in the groups that it knew of.
    locked.extend(rows::lock(conn, untried.clone(), UNTRIED).await?);
    // A purge that began before the backfill deletes a payload only with its lock.
    let mut waiting: HashSet<u64> = payloads::lock(conn, &large).await?;
    waiting
        .extend(new.iter().chain(&untried).filter(|row| !locked.contains(row)).map(|row| row.id));
    waiting.extend(sources.get(fitting(sizes, STEP_BYTES)).map(|row| row.id));
    let stop = waiting.into_iter().min();
    sources.retain(|row| stop.is_none_or(|stop| row.id < stop));

    // An ordered message gets its groups before it is due. Any other wait is that group's own.
    let early = format!(
        "execute_at > {NOW} AND owner = 0 AND retry_count = 0 AND ({UNTRIED} OR {})",
        has_status(&[Status::Closed])
    );
    let (listed, hash) = (Listed::columns(STEP_BYTES), key_hash("ordering_key"));
    let columns = format!("{listed}, {hash} AS key_hash, {early} AS early");
    let read = |found: &MySqlRow| {
        let sort_key = Micros(get::<Option<i64>>(found, "key_hash")?.unwrap_or(0));
        let row = Listed::read(found)?.row;
        let execute_at = if get(found, "early")? { row.execute_at } else { row.created_at };
        Ok(Row { sort_key, execute_at, ..row })
    };
    let rows = rows::read(conn, &columns, sources, "").await?;
    Ok((rows.iter().map(read).collect::<Result<_>>()?, stop))
}
