//! Finding the claims that nobody works on, for the stuck-message reset.

use std::time::Duration;

use sqlx::MySqlConnection;

use crate::store::sql::{execute, fetch, get, list, micros};
use crate::store::{
    Counts, Fence, GroupId, GroupRef, Lane, Position, Result, RowId, State, Store, Transition, rows,
};
use crate::time::Micros;

/// A claimed row that may have nobody working on it.
#[derive(Debug)]
pub(crate) struct Stray {
    pub(crate) fence: Fence,
    pub(crate) group: GroupRef,
    pub(crate) owner: u64,
    pub(crate) counts: Counts,
    pub(crate) execute_at: Micros,
    pub(crate) bytes: usize,
    pub(crate) ordered: bool,
    /// The claim is for its dead-letter callback.
    pub(crate) in_callback: bool,
}

/// An instance's last heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heartbeat {
    pub(crate) instance: u64,
    /// Changes with each beat, and is never compared with a clock. `None` if there is no row.
    pub(crate) stamp: Option<Micros>,
    /// The silence after which the instance has given up its claims.
    pub(crate) timeout: Option<Duration>,
    /// It has claims in the groups that were asked about.
    pub(crate) has_claims: bool,
}

const STAMP: &str = "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP'1970-01-01 00:00:00', i.expires_at)";

/// `FROM` and `WHERE` for the claims in these groups, apart from those that `instance` holds.
fn claims(groups: &[GroupId], instance: u64, held: &[u64]) -> String {
    format!(
        "FROM mq_group g STRAIGHT_JOIN (SELECT {running} AS claimed UNION ALL SELECT {calling}) s
        STRAIGHT_JOIN mq_message m FORCE INDEX (by_lane)
            ON m.topic = g.topic AND m.state = s.claimed AND m.group_id = g.id
        LEFT JOIN mq_instance i ON i.id = m.owner
        WHERE g.id IN ({groups}) AND (m.owner <> {instance} OR m.token NOT IN ({held}))",
        running = State::Running,
        calling = State::CallbackRunning,
        groups = list(groups.iter().map(|group| group.0).chain([0])),
        held = list(held.iter().chain([&0])),
    )
}

impl Store {
    /// Every instance that has a row, or a claim in these groups. Claims by `held` tokens are left out.
    pub(crate) async fn heartbeats(
        &self,
        groups: &[GroupId],
        held: &[u64],
    ) -> Result<Vec<Heartbeat>> {
        let sql = format!(
            "SELECT i.id, {STAMP} AS stamp, i.timeout_ms, 0 AS has_claims FROM mq_instance i
            UNION SELECT m.owner, {STAMP}, i.timeout_ms, 1 {}",
            claims(groups, self.instance, held)
        );
        let read = |row| {
            Ok(Heartbeat {
                instance: get(row, "id")?,
                stamp: get::<Option<i64>>(row, "stamp")?.map(Micros),
                timeout: get::<Option<u64>>(row, "timeout_ms")?.map(Duration::from_millis),
                has_claims: get(row, "has_claims")?,
            })
        };
        self.work.fetch(sql).await?.iter().map(read).collect()
    }

    /// Claims in these groups that nobody works on: our own, unless their token is `held`, and
    /// those of `silent` instances that have not beaten since.
    pub(crate) async fn strays(
        &self,
        groups: &[GroupId],
        held: &[u64],
        silent: &[Heartbeat],
        limit: usize,
    ) -> Result<Vec<Stray>> {
        let still_silent = silent.iter().map(|Heartbeat { instance, stamp, .. }| {
            let stamp = stamp.map_or("NULL".into(), |stamp| stamp.0.to_string());
            format!(" OR (m.owner = {instance} AND {STAMP} <=> {stamp})")
        });
        let sql = format!(
            "SELECT m.id, m.copy, m.token, m.group_id, m.owner, {due} AS due, m.size, m.ordering_key IS NOT NULL AS ordered,
                m.state, {counts}, g.topic, g.name
            {claims} AND (m.owner = {instance} {silent}) LIMIT {limit}",
            due = micros("m.execute_at"),
            counts = Counts::COLUMNS,
            claims = claims(groups, self.instance, held),
            instance = self.instance,
            silent = still_silent.collect::<String>(),
        );
        let rows = self.work.fetch(sql).await?;
        let read = |row| {
            Ok(Stray {
                fence: Fence { row: RowId::read(row)?, token: get(row, "token")? },
                group: GroupRef::read(row)?,
                owner: get(row, "owner")?,
                execute_at: Micros(get(row, "due")?),
                bytes: get::<u32>(row, "size")? as usize,
                in_callback: get::<u8>(row, "state")? == State::CallbackRunning.code(),
                ordered: get(row, "ordered")?,
                counts: Counts::read(row)?,
            })
        };
        rows.iter().map(read).collect()
    }

    /// Makes the suspects of every group ready again, as if they had been in no crash.
    pub(crate) async fn clear_suspects(&self) -> Result<()> {
        let sql = format!(
            "SELECT g.id AS group_id, g.topic, g.name FROM mq_group g WHERE EXISTS (
                SELECT 1 FROM mq_message m FORCE INDEX (by_lane)
                WHERE m.topic = g.topic AND m.state = {} AND m.group_id = g.id)",
            State::Suspect
        );
        for row in self.work.fetch(sql).await? {
            let GroupRef { id, topic, .. } = GroupRef::read(&row)?;
            let lane = &Lane::new(&topic, id, State::Suspect);
            while self.work.run(|conn| Box::pin(clear_batch(conn, lane))).await? > 0 {}
        }
        Ok(())
    }
}

async fn clear_batch(conn: &mut MySqlConnection, lane: &Lane) -> Result<usize> {
    let sql = format!("BEGIN; SELECT id, copy {} LIMIT 500", lane.entries(Position::HEAD));
    let seen = rows::ids(&fetch(conn, sql).await?)?;
    let locked = rows::lock(conn, seen, &lane.condition()).await?;
    let count = locked.len();
    rows::update(conn, &format!("{}, crash_count = 0", Transition::Requeue.sql()), locked).await?;
    execute(conn, "COMMIT").await.map(|_| count)
}
