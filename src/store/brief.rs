//! Brief claims: one row of `mq_claim` in place of an update of each message.
//!
//! A message that is handled quickly is then written only once, by its settle. Until then it stays
//! pending and [`UNWRITTEN`], so whoever locks such a row must ask afterwards whether it is claimed.
//! A brief claim ends only when none of its rows is unwritten: what lasts is written out as an
//! ordinary claim, and is recovered as one.

use std::collections::HashSet;
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::rows;
use super::sql::{NOW, execute, fetch, get, list, literal};
use super::{Fence, GroupId, Kind, Lane, Result, Row, RowId, Store};

/// No claim has written the row.
pub(super) const UNWRITTEN: &str = "(status = 0 AND owner = 0)";
/// Nor can a hand-off take it, which does not ask about brief claims.
pub(super) const UNTOUCHED: &str = "(status = 0 AND owner = 0 AND token = 0)";

/// Below both of these, updating the messages costs no more.
pub(crate) const LEAST_ROWS: usize = 20;
const LEAST_BYTES: usize = 32 << 10;
const LASTING: &str = "(claimed_at < UTC_TIMESTAMP(6) - INTERVAL 500000 MICROSECOND
    OR claimed_at > UTC_TIMESTAMP(6) + INTERVAL 1 SECOND)";

pub(super) fn pays(rows: &[Row]) -> bool {
    let bytes = || {
        rows.iter()
            .filter(|row| row.apart.is_none())
            .map(|row| row.content.payload.len())
            .sum::<usize>()
    };
    rows.iter().all(|row| row.untouched) && (rows.len() >= LEAST_ROWS || bytes() >= LEAST_BYTES)
}

/// Whose a brief claim is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Owner {
    pub(super) token: u64,
    pub(super) instance: u64,
    pub(super) group: GroupId,
}

impl Owner {
    /// Makes an ordinary claim of it, out of the scan's way.
    pub(super) fn assignments(self) -> String {
        let Self { token, instance: owner, group: GroupId(group) } = self;
        let running = Kind::Running;
        format!(
            "owner = {owner}, token = {token}, stage = {running}, status = 1, group_id = {group}, updated_at = {NOW}"
        )
    }
}

/// A brief claim, as a settle or a sweep finds it.
#[derive(Debug)]
pub(super) struct Brief {
    pub(super) owner: Owner,
    /// A condition for its row.
    key: String,
}

impl Brief {
    /// In the order of the primary key, which is the order to lock them in.
    fn select(columns: &str, condition: &str) -> String {
        format!("SELECT token, owner, group_id, topic, lane, slot {columns} FROM mq_claim WHERE {condition}
            ORDER BY topic, lane, owner, slot")
    }

    fn read(row: &MySqlRow) -> Result<Self> {
        let (token, owner) = (get(row, 0)?, get(row, 1)?);
        let (topic, lane, slot) =
            (literal(get::<&[u8]>(row, 3)?), get::<u32>(row, 4)?, get::<u32>(row, 5)?);
        Ok(Self {
            owner: Owner { token, instance: owner, group: GroupId(get(row, 2)?) },
            key: format!(
                "topic = {topic} AND lane = {lane} AND owner = {owner} AND slot = {slot} AND token = {token}"
            ),
        })
    }

    /// Statements that count `rows` more as written, and end the claim with its last.
    pub(super) fn count_off(&self, rows: usize) -> String {
        let key = &self.key;
        format!(
            "UPDATE mq_claim SET unwritten = unwritten - LEAST(unwritten, {rows}) WHERE {key};
            DELETE FROM mq_claim WHERE {key} AND unwritten = 0;"
        )
    }
}

fn read_ids(row: &MySqlRow, index: usize) -> Result<impl Iterator<Item = RowId> + use<>> {
    let runs: Vec<(u32, u64, u16)> =
        serde_json::from_slice(get(row, index)?).map_err(super::Error::unexpected)?;
    let ids = |(copy, first, count): (u32, u64, u16)| {
        (first..=u64::MAX).take(count.into()).map(move |id| RowId { copy, id })
    };
    Ok(runs.into_iter().flat_map(ids))
}

/// All rows near these that a brief claim names. The caller must have locked its rows first.
pub(super) async fn claimed_among(
    conn: &mut MySqlConnection,
    lane: Option<&Lane>,
    rows: &[RowId],
) -> Result<HashSet<RowId>> {
    let ids = rows.iter().map(|row| row.id);
    let (Some(least), Some(most)) = (ids.clone().min(), ids.max()) else {
        return Ok(HashSet::new());
    };
    let lane = lane
        .map(|lane| format!("topic = {} AND lane = {} AND", literal(&*lane.topic), lane.number()));
    let sql = format!(
        "SELECT ids FROM mq_claim WHERE {} least_id <= {most} AND most_id >= {least}",
        lane.unwrap_or_default()
    );
    let mut claimed = HashSet::new();
    for row in fetch(conn, sql).await? {
        claimed.extend(read_ids(&row, 0)?);
    }
    Ok(claimed)
}

/// The brief claims that any of these fences belong to.
pub(super) async fn of(conn: &mut MySqlConnection, fences: &[Fence]) -> Result<Vec<Brief>> {
    let tokens: HashSet<u64> = fences.iter().map(|fence| fence.token).collect();
    let sql = Brief::select("", &format!("token IN ({})", list(tokens)));
    fetch(conn, sql).await?.iter().map(Brief::read).collect()
}

impl Store {
    /// Ends the brief claims of any instance that have lasted.
    pub(crate) async fn end_lasting_claims(&self) -> Result<()> {
        self.end_brief_claims(LASTING).await.map(drop)
    }

    /// Puts the fence into its row, where a handler's transaction can check it.
    pub(super) async fn write_out(&self, fence: Fence) -> Result<()> {
        while self.end_brief_claims(&format!("token = {}", fence.token)).await?.contains(&fence.row)
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Returns the rows that stay unwritten, because someone else has them locked.
    async fn end_brief_claims(&self, condition: &str) -> Result<HashSet<RowId>> {
        let (mut left, mut failure) = (HashSet::new(), None);
        let sql = Brief::select(", ids", condition);
        for row in self.work.run(|conn| Box::pin(fetch(conn, sql))).await? {
            let (brief, ids) = (Brief::read(&row)?, read_ids(&row, 6)?.collect());
            match self.work.run(|conn| Box::pin(write_out(conn, &brief, ids))).await {
                Ok(locked) => left.extend(locked),
                Err(error) if error.is_outage() => return Err(error),
                // A locked range of one lane must not keep the other claims.
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(left), Err)
    }
}

/// Returns the unwritten rows that it could not lock.
async fn write_out(
    conn: &mut MySqlConnection,
    brief: &Brief,
    ids: Vec<RowId>,
) -> Result<Vec<RowId>> {
    let key = &brief.key;
    execute(conn, "BEGIN").await?;
    let mut unwritten =
        rows::ids(&rows::read(conn, "status", ids, &format!("AND {UNWRITTEN}")).await?)?;
    let locked = rows::lock(conn, unwritten.clone(), UNWRITTEN).await?;
    unwritten.retain(|row| !locked.contains(row));
    // After a failover the claim may be gone, and its ids be those of other messages.
    if fetch(conn, format!("SELECT 1 FROM mq_claim WHERE {key}")).await?.is_empty() {
        return execute(conn, "COMMIT").await.map(|_| Vec::new());
    }
    let written = locked.len();
    rows::update(conn, &brief.owner.assignments(), locked).await?;
    let end = if unwritten.is_empty() {
        format!("DELETE FROM mq_claim WHERE {key};")
    } else {
        brief.count_off(written)
    };
    execute(conn, end + "COMMIT").await.map(|_| unwritten)
}
