//! Brief claims: one row of `mq_claim` in place of an update of each message.
//!
//! A message that is handled quickly is then written only once, by its settle. Until then its row
//! stays pending and has no token. A brief claim ends only when each of its rows has been written:
//! one that lasts is written out as an ordinary claim, and is recovered as one.

use std::collections::HashSet;
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use crate::store::sql::{NOW, execute, fetch, get, list, literal};
use crate::store::state::NO_TOKEN;
use crate::store::{
    Fence, GroupId, Lane, Position, Result, Row, RowId, State, Store, Transition, rows,
};
use crate::time::Micros;

/// Below both of these, updating the messages costs no more.
pub(crate) const LEAST_ROWS: usize = 20;
const LEAST_BYTES: usize = 32 << 10;
/// The server tests each row against every claim that a pass jumps over.
const MOST_AVOIDED: usize = 64;

pub(super) fn pays(rows: &[Row]) -> bool {
    let in_rows = rows.iter().filter(|row| row.apart.is_none());
    (rows.len() >= LEAST_ROWS
        || in_rows.map(|row| row.content.payload.len()).sum::<usize>() >= LEAST_BYTES)
        && !rows.iter().any(must_show_its_start)
}

/// Senders read from such a row whether it still holds its deduplication key, so its claim must write it.
fn must_show_its_start(row: &Row) -> bool {
    use crate::store::Marks;
    let marks = row.content.marks;
    marks.has(Marks::YIELDS_KEY) || (marks.has(Marks::UNTIL_FINISHED) && row.expires_at.is_some())
}

/// Whose a claim is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub(crate) instance: u64,
    pub(crate) token: u64,
    pub(crate) group: GroupId,
}

impl Owner {
    /// The assignments of an ordinary claim.
    pub(super) fn assignments(self) -> String {
        self.assignments_by(Transition::Claim)
    }

    pub(super) fn assignments_by(self, claim: Transition) -> String {
        let Self { instance, token, group: GroupId(group) } = self;
        format!("{}, owner = {instance}, token = {token}, group_id = {group}", claim.sql())
    }

    /// The statement that briefly claims these locked rows, in the lane's order, if `guard` holds.
    pub(super) fn insert(self, lane: &Lane, slot: u32, rows: &[Row], guard: &str) -> String {
        let Self { instance, token, group: GroupId(group) } = self;
        let position = |row: Option<&Row>| {
            row.map_or("0, 0".into(), |row| format!("{}, {}", row.sort_key.0, row.id.id))
        };
        let ids = rows.iter().map(|row| row.id.id);
        format!(
            "INSERT INTO mq_claim (topic, state, group_id, owner, slot, token, unwritten,
                first_at, first_id, last_at, last_id, least_id, most_id, ids)
            SELECT {topic}, {state}, {group}, {instance}, {slot}, {token}, {count},
                {first}, {last}, {least}, {most}, '{packed}'
            FROM DUAL WHERE {guard}",
            topic = literal(&*lane.topic),
            state = lane.state,
            count = rows.len(),
            first = position(rows.first()),
            last = position(rows.last()),
            least = ids.clone().min().unwrap_or(0),
            most = ids.max().unwrap_or(0),
            packed = RowId::pack(rows.iter().map(|row| row.id).collect()),
        )
    }
}

/// What a pass need not lock, because the lane's brief claims have it.
#[derive(Debug, Default)]
pub(super) struct Avoided {
    /// Conditions that jump over some of the claims, and where the first of those begins.
    pub(super) outside: String,
    pub(super) first: Option<Micros>,
    /// The rows of the other claims, if none of them has been given back yet.
    pub(super) rows: HashSet<RowId>,
}

/// A jump also misses rows that have come into a claim's range since. So an older claim is jumped only
/// if its rows would fill the pass's window of `rows`.
pub(super) async fn avoided(
    conn: &mut MySqlConnection,
    lane: &Lane,
    from: Position,
    rows: usize,
) -> Result<Avoided> {
    let jump = format!("(claimed_at > {NOW} - INTERVAL 200000 MICROSECOND OR unwritten >= {rows})");
    let sql = format!(
        "SELECT first_at, first_id, last_at, last_id, unwritten, IF({jump}, NULL, ids) AS ids FROM mq_claim
        WHERE {claims} AND (last_at, last_id) >= ({at}, {id}) ORDER BY {jump} DESC LIMIT {MOST_AVOIDED}",
        claims = lane.brief_claims(),
        at = from.at.0,
        id = from.id,
    );
    let (mut avoided, mut firsts) = (Avoided::default(), Vec::new());
    for claim in &fetch(conn, sql).await? {
        if let Some(ids) = get(claim, "ids")? {
            let ids = Vec::from_iter(RowId::unpack(ids)?);
            if ids.len() == get::<u32>(claim, "unwritten")? as usize {
                avoided.rows.extend(ids);
            }
            continue;
        }
        let (a, a_id): (i64, u64) = (get(claim, "first_at")?, get(claim, "first_id")?);
        let (z, z_id): (i64, u64) = (get(claim, "last_at")?, get(claim, "last_id")?);
        avoided.outside += &format!(
            " AND (sort_key < {a} OR (sort_key = {a} AND id < {a_id}) OR sort_key > {z} OR (sort_key = {z} AND id > {z_id}))"
        );
        firsts.push(Micros(a));
    }
    Ok(Avoided { first: firsts.into_iter().min(), ..avoided })
}

/// A row of `mq_claim`.
#[derive(Debug)]
pub(crate) struct Brief {
    pub(crate) owner: Owner,
    /// Its rows are [successors](super::successors), which do not show yet that they hold their keys.
    pub(crate) of_successors: bool,
    /// A condition for that row.
    key: String,
}

impl Brief {
    /// In the order of the primary key, which is the order to lock them in.
    fn select(columns: &str, condition: &str) -> String {
        const KEY: &str = "topic, state, group_id, owner, slot";
        format!("SELECT {KEY}, {columns} FROM mq_claim WHERE {condition} ORDER BY {KEY}")
    }

    pub(crate) async fn with_tokens(
        conn: &mut MySqlConnection,
        tokens: HashSet<u64>,
    ) -> Result<Vec<Self>> {
        let sql = Self::select("token", &format!("token IN ({})", list(tokens)));
        fetch(conn, sql).await?.iter().map(Self::read).collect()
    }

    fn read(row: &MySqlRow) -> Result<Self> {
        let (token, instance, group) =
            (get(row, "token")?, get(row, "owner")?, get(row, "group_id")?);
        let (state, slot): (u8, u32) = (get(row, "state")?, get(row, "slot")?);
        let topic = literal(get::<&[u8]>(row, "topic")?);
        Ok(Self {
            owner: Owner { instance, token, group: GroupId(group) },
            of_successors: state == State::Blocked.code(),
            key: format!(
                "topic = {topic} AND state = {state} AND group_id = {group} AND owner = {instance}
                AND slot = {slot} AND token = {token}"
            ),
        })
    }

    /// Statements that count `rows` more as written, and end the claim with its last.
    pub(crate) fn count_off(&self, rows: usize) -> String {
        let key = &self.key;
        format!(
            "UPDATE mq_claim SET unwritten = unwritten - LEAST(unwritten, {rows}) WHERE {key};
            DELETE FROM mq_claim WHERE {key} AND unwritten = 0;"
        )
    }

    /// Makes an ordinary claim of it. Returns the rows that it could not lock.
    async fn write_out(
        &self,
        conn: &mut MySqlConnection,
        ids: Vec<RowId>,
    ) -> Result<HashSet<RowId>> {
        execute(conn, "BEGIN").await?;
        let unwritten = format!("AND {NO_TOKEN}");
        let left = rows::ids(&rows::read(conn, "state", ids, &unwritten).await?)?;
        let lock = format!("{unwritten} FOR UPDATE SKIP LOCKED");
        let locked = rows::ids(&rows::read(conn, "state", left.clone(), &lock).await?)?;
        // After a failover the claim may be gone, and its ids be those of other messages.
        if fetch(conn, format!("SELECT 1 FROM mq_claim WHERE {}", self.key)).await?.is_empty() {
            return execute(conn, "COMMIT").await.map(|_| HashSet::new());
        }
        let left = &HashSet::from_iter(left) - &HashSet::from_iter(locked.iter().copied());
        let end = self.count_off(if left.is_empty() { u32::MAX as usize } else { locked.len() });
        let claim = if self.of_successors { Transition::ClaimSuccessor } else { Transition::Claim };
        rows::update(conn, &self.owner.assignments_by(claim), locked).await?;
        execute(conn, end + "COMMIT").await.map(|_| left)
    }
}

impl Store {
    /// Makes ordinary claims of the brief claims, of any instance, that are over half a second old, or that
    /// lie in the future because the clock has stepped back.
    pub(crate) async fn write_out_lasting_claims(&self) -> Result<()> {
        let lasting = format!(
            "/* mq:lasting */ claimed_at NOT BETWEEN {NOW} - INTERVAL 500000 MICROSECOND AND {NOW} + INTERVAL 1 SECOND"
        );
        self.write_out_claims(&lasting).await.map(drop)
    }

    /// Puts the fences into their rows, where a handler's transaction can check them.
    pub(crate) async fn write_out(&self, fences: &[Fence]) -> Result<()> {
        let tokens: HashSet<u64> = fences.iter().map(|fence| fence.token).collect();
        while !tokens.is_empty() {
            let left = self.write_out_claims(&format!("token IN ({})", list(&tokens))).await?;
            if !fences.iter().any(|fence| left.contains(&fence.row)) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Returns the rows that stay unwritten, because someone else has them locked.
    async fn write_out_claims(&self, condition: &str) -> Result<HashSet<RowId>> {
        let (mut left, mut failure) = (HashSet::new(), None);
        let sql = Brief::select("token, ids", condition);
        for row in self.work.run(|conn| Box::pin(fetch(conn, sql))).await? {
            let (brief, ids) = (Brief::read(&row)?, RowId::unpack(get(&row, "ids")?)?.collect());
            match self.work.run(|conn| Box::pin(brief.write_out(conn, ids))).await {
                Ok(locked) => left.extend(locked),
                Err(error) if error.is_outage() => return Err(error),
                // A locked range of one lane must not keep the other claims.
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(left), Err)
    }
}
