//! The compare-and-swap from pending to running.

use std::collections::HashMap;

use sqlx::MySqlConnection;

use super::rows::{self, BY_ID, matching};
use super::sql::{NOW, execute, fetch, get, join, literal, micros, text};
use super::{Content, Counts, GroupId, Kind, Lane, Progress, Row, RowId, Store, Window};
use crate::time::Micros;

/// Who claims, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claimant {
    pub(crate) group: GroupId,
    pub(crate) owner: u64,
    pub(crate) token: u64,
    /// The rows will run for long, so they leave their lane at once.
    pub(crate) slow: bool,
}

#[derive(Debug)]
pub(crate) enum Claim {
    Won(Vec<Row>, Progress),
    /// The topic's new messages are not for this group alone, so they must be routed.
    Shared,
}

/// A committed message whose content is already in memory.
#[derive(Debug)]
pub(crate) struct Offer {
    pub(crate) id: u64,
    /// What the send wrote as its token. A failover can give the id to another message.
    pub(crate) nonce: u64,
    pub(crate) content: Content,
}

impl Claimant {
    fn assignments(&self, kind: Kind) -> String {
        let Self { owner, token, .. } = self;
        let (group, running) = (self.group.0, Kind::Running);
        let claim = format!("status = 1, group_id = {group}, updated_at = {NOW}");
        match kind {
            Kind::Callback => format!("owner = {owner}, token = {token}, stage = {running}"),
            _ if self.slow => {
                format!("owner = {owner}, token = {token}, stage = {running}, {claim}")
            }
            _ => format!("owner = {owner}, token = {token}, {claim}"),
        }
    }

    /// Evaluated after the rows were seen committed, so no group that came before them is missed.
    fn is_only_group(&self, topic: &str) -> String {
        let (topic, group) = (literal(topic), self.group.0);
        format!(
            "(SELECT MIN(g.id) = {group} AND MAX(g.id) = {group} FROM mq_group g WHERE g.topic = {topic})"
        )
    }
}

impl Store {
    /// Claims the due rows of a lane, oldest first.
    pub(crate) async fn claim(
        &self,
        lane: &Lane,
        window: Window,
        by: Claimant,
    ) -> sqlx::Result<Claim> {
        self.work.run(|conn| Box::pin(claim(conn, lane, window, by))).await
    }

    /// Claims new messages by id, in one round trip. Returns those that nobody else had taken.
    pub(crate) async fn claim_offers(
        &self,
        topic: &str,
        offers: Vec<Offer>,
        by: Claimant,
    ) -> sqlx::Result<Vec<Row>> {
        let row = |offer: &Offer| RowId { copy: 0, id: offer.id };
        let sends = offers.chunk_by(|a, b| a.nonce == b.nonce).filter_map(|send| {
            let rows = matching(send.iter().map(row))?;
            Some(format!("({rows} AND token = {})", send[0].nonce))
        });
        let Some(all) = matching(offers.iter().map(row)) else {
            return Ok(Vec::new());
        };
        let sql = format!(
            "UPDATE {BY_ID} SET {set} WHERE ({sends}) AND status = 0 AND lane = {new}
                AND execute_at <= {NOW} AND {only};
            SELECT id, {created}, {due} FROM {BY_ID} WHERE {all} AND token = {token}",
            set = by.assignments(Kind::New),
            sends = join(sends, " OR "),
            new = Kind::New,
            only = by.is_only_group(topic),
            created = micros("created_at"),
            due = micros("execute_at"),
            token = by.token,
        );
        let mut won = HashMap::new();
        for found in self.work.run(|conn| Box::pin(fetch(conn, sql))).await? {
            won.insert(get::<u64>(&found, 0)?, (get(&found, 1)?, get(&found, 2)?));
        }
        // Newest first: of two offers with one id, the later is the one that survived a failover.
        let claimed = offers.into_iter().rev().filter_map(|offer| {
            let (created_at, execute_at) = won.remove(&offer.id)?;
            Some(Row {
                id: row(&offer),
                group: by.group,
                counts: Counts::default(),
                created_at: Micros(created_at),
                execute_at: Micros(execute_at),
                content: offer.content,
                reason: None,
            })
        });
        let mut claimed: Vec<Row> = claimed.collect();
        claimed.reverse();
        Ok(claimed)
    }
}

async fn claim(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
    by: Claimant,
) -> sqlx::Result<Claim> {
    let (mut taken, progress) = rows::begin_and_take(conn, lane, window).await?;
    let Some(rows) = matching(taken.iter().map(|row| row.id)) else {
        execute(conn, "COMMIT").await?;
        return Ok(Claim::Won(taken, progress));
    };
    let guard = match lane.kind {
        Kind::New => format!("status = 0 AND {}", by.is_only_group(&lane.topic)),
        Kind::Callback => {
            read_reasons(conn, &mut taken).await?;
            "status = 3".to_owned()
        }
        _ => "status = 0".to_owned(),
    };
    let set = by.assignments(lane.kind);
    let sql = format!("UPDATE {BY_ID} SET {set} WHERE {rows} AND {guard}; COMMIT");
    // The rows are locked, so the guard passes for all or for none.
    Ok(match execute(conn, sql).await? {
        0 => Claim::Shared,
        _ => Claim::Won(taken, progress),
    })
}

async fn read_reasons(conn: &mut MySqlConnection, dead: &mut [Row]) -> sqlx::Result<()> {
    let newest =
        "IF(JSON_VALID(failures), JSON_UNQUOTE(JSON_EXTRACT(failures, '$[0].error')), NULL)";
    let mut reasons = HashMap::new();
    let ids: Vec<RowId> = dead.iter().map(|row| row.id).collect();
    for row in rows::read(conn, newest, ids, "").await? {
        reasons.insert(RowId::read(&row)?, text(&row, 2)?);
    }
    for row in dead {
        row.reason = reasons.remove(&row.id);
    }
    Ok(())
}
