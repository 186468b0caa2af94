//! The sender's record of each message that was forwarded with receipts.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::TopicGroup;
use crate::store::sql::{
    EPOCH, NOW, NOW_MICROS, execute, fetch, fetch_and_last, get, list, literal, micros,
    optional_text, string,
};
use crate::store::{GroupId, Result, Store};
use crate::time::Micros;

pub(super) const BY_MESSAGE: &str = "mq_journey FORCE INDEX (PRIMARY)";

/// The numbers are those of the `state` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Waiting = 0,
    Sent = 1,
    Consumed = 2,
    Dead = 3,
    Closed = 4,
}

/// One row of `mq_journey`.
#[derive(Clone, Debug)]
pub(crate) struct Forwarded {
    pub(crate) id: u64,
    pub(super) group: GroupId,
    pub(crate) state: State,
    pub(crate) token: u64,
    pub(crate) resend: u32,
    pub(crate) republished: u32,
    pub(crate) confirmed_at: Option<SystemTime>,
    pub(crate) consumed_at: Option<SystemTime>,
    pub(crate) reason: Option<String>,
    pub(super) announce_on: Option<String>,
}

/// What the first publish of a message records.
#[derive(Clone, Debug)]
pub(crate) struct ForwardPlan {
    pub(crate) topic_group: TopicGroup,
    pub(crate) announce_on: Option<String>,
}

/// A receipt that has come in.
#[derive(Debug)]
pub(crate) struct IncomingReceipt {
    pub(crate) id: u64,
    pub(crate) token: u64,
    pub(crate) resend: u32,
    /// `None` if the message is done.
    pub(crate) death: Option<String>,
    pub(crate) at: Option<Micros>,
}

impl Forwarded {
    fn read(row: &MySqlRow) -> Result<Self> {
        use State::{Closed, Consumed, Dead, Sent, Waiting};
        let state = [Waiting, Sent, Consumed, Dead].get(usize::from(get::<u8>(row, 2)?)).copied();
        let time = |index| get(row, index).map(|at| (at != 0).then(|| Micros(at).to_system()));
        Ok(Self {
            id: get(row, 0)?,
            group: GroupId(get(row, 1)?),
            state: state.unwrap_or(Closed),
            token: get(row, 3)?,
            resend: get(row, 4)?,
            republished: get(row, 5)?,
            confirmed_at: time(6)?,
            consumed_at: time(7)?,
            reason: optional_text(row, 8)?,
            announce_on: optional_text(row, 9)?,
        })
    }

    pub(super) fn key(&self) -> String {
        format!("message_id = {} AND group_id = {}", self.id, self.group.0)
    }

    /// Consumed is final, and news of a death is stale once the message has been resent.
    fn accepts(&self, received: &IncomingReceipt) -> bool {
        match received.death {
            None => self.state != State::Consumed,
            Some(_) => {
                matches!(self.state, State::Waiting | State::Sent) && received.resend >= self.resend
            }
        }
    }
}

fn select(from: &str) -> String {
    format!(
        "SELECT message_id, group_id, state, token, resend, republished, {}, {}, reason, announce_on
        FROM {from}",
        micros("confirmed_at"),
        micros("consumed_at"),
    )
}

/// `from` is a table and everything after it.
pub(super) async fn read_forwarded(
    conn: &mut MySqlConnection,
    from: String,
) -> Result<Vec<Forwarded>> {
    fetch(conn, select(&from)).await?.iter().map(Forwarded::read).collect()
}

/// The messages that tell of these journeys' outcomes, for those that ask for one.
pub(super) fn announcements<'a>(
    records: impl IntoIterator<Item = &'a Forwarded>,
    write: &impl Fn(&Forwarded) -> Vec<u8>,
) -> Vec<(String, Vec<u8>)> {
    records
        .into_iter()
        .filter_map(|record| Some((record.announce_on.clone()?, write(record))))
        .collect()
}

impl Store {
    /// Runs before the publish, because a receipt can arrive before the confirm is recorded.
    pub(crate) async fn record_forwarded(
        &self,
        plan: &ForwardPlan,
        ids: &[u64],
    ) -> Result<Vec<Forwarded>> {
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        let (ids, topic) = (&ids, &plan.announce_on.as_ref().map_or("NULL".into(), literal));
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let (group, token) = (plan.topic_group.id(conn).await?.0, uuid::Uuid::new_v4());
                let token = token.as_u64_pair().1;
                let rows = list(ids.iter().map(|id| format!("({id}, {group}, {token}, {topic})")));
                let sql = format!(
                    "INSERT IGNORE INTO mq_journey (message_id, group_id, token, announce_on)
                    VALUES {rows}; {} WHERE message_id IN ({}) AND group_id = {group}",
                    select(BY_MESSAGE),
                    list(ids),
                );
                fetch(conn, sql).await?.iter().map(Forwarded::read).collect()
            })
        });
        work.await
    }

    /// The broker has confirmed these journeys of one group. A receipt is due within `timeout`.
    pub(crate) async fn confirm(
        &self,
        records: &[&Forwarded],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let Some(first) = records.first() else { return Ok(()) };
        let due =
            timeout.map(|span| format!("{NOW} + INTERVAL {} MICROSECOND", Micros::span(span)));
        let sql = format!(
            "UPDATE {BY_MESSAGE} SET state = 1, overdue_at = {due},
                confirmed_at = COALESCE(confirmed_at, {NOW})
            WHERE message_id IN ({ids}) AND group_id = {group} AND state < 2",
            due = due.as_deref().unwrap_or("NULL"),
            ids = list(records.iter().map(|record| record.id)),
            group = first.group.0,
        );
        self.work.insist(|conn| Box::pin(execute(conn, sql.clone()))).await.map(drop)
    }

    /// Applies receipts. `announce` writes the payload that tells of a journey's new state.
    pub(crate) async fn apply_receipts(
        &self,
        incoming: &[IncomingReceipt],
        announce: impl Fn(&Forwarded) -> Vec<u8> + Sync,
    ) -> Result<()> {
        if incoming.is_empty() {
            return Ok(());
        }
        let announce = &announce;
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let sql = format!(
                    "BEGIN; {} WHERE message_id IN ({}) FOR UPDATE; SELECT {NOW_MICROS}",
                    select(BY_MESSAGE),
                    list(incoming.iter().map(|received| received.id)),
                );
                let (rows, now) = fetch_and_last(conn, sql).await?;
                let mut found = HashMap::new();
                for row in &rows {
                    let record = Forwarded::read(row)?;
                    found.insert((record.id, record.token), record);
                }
                let changed = apply(found, incoming, Micros(now));
                for part in changed.chunks(100) {
                    execute(conn, part.iter().map(write).collect::<String>() + "DO 0").await?;
                }
                self.post(conn, &announcements(changed.iter().map(|(record, _)| record), announce))
                    .await?;
                execute(conn, "COMMIT").await.map(drop)
            })
        });
        work.await
    }

    pub(crate) async fn forwarded(
        &self,
        topic_group: &TopicGroup,
        id: u64,
    ) -> Result<Option<Forwarded>> {
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                let group = topic_group.id(conn).await?.0;
                read_forwarded(
                    conn,
                    format!("{BY_MESSAGE} WHERE message_id = {id} AND group_id = {group}"),
                )
                .await
            })
        });
        Ok(work.await?.pop())
    }

    /// The ids of the journeys that ended dead after their confirm, lowest first.
    pub(crate) async fn dead_journeys(
        &self,
        topic_group: &TopicGroup,
        after: u64,
        limit: usize,
    ) -> Result<Vec<u64>> {
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                let sql = format!(
                    "SELECT message_id FROM mq_journey FORCE INDEX (by_state)
                    WHERE group_id = {} AND state = 3 AND overdue_at IS NULL AND message_id > {after}
                    ORDER BY message_id LIMIT {limit}",
                    topic_group.id(conn).await?.0,
                );
                fetch(conn, sql).await?.iter().map(|row| get(row, 0)).collect()
            })
        });
        work.await
    }
}

/// Each state that the receipts lead to, in their order, with the time of its receipt.
fn apply(
    mut found: HashMap<(u64, u64), Forwarded>,
    incoming: &[IncomingReceipt],
    now: Micros,
) -> Vec<(Forwarded, Micros)> {
    let mut changed = Vec::new();
    for received in incoming {
        let record = found.get_mut(&(received.id, received.token));
        if let Some(record) = record.filter(|record| record.accepts(received)) {
            record.state = if received.death.is_some() { State::Dead } else { State::Consumed };
            record.reason.clone_from(&received.death);
            changed.push((record.clone(), received.at.unwrap_or(now)));
        }
    }
    changed
}

fn write((record, at): &(Forwarded, Micros)) -> String {
    let at = format!("{EPOCH} + INTERVAL {} MICROSECOND", at.0);
    // The receipt proves a publish whose confirm is not recorded yet.
    format!(
        "UPDATE {BY_MESSAGE} SET state = {state}, overdue_at = NULL, reason = {reason},
            consumed_at = IF({state} = 2, {at}, NULL), confirmed_at = COALESCE(confirmed_at, LEAST({NOW}, {at}))
        WHERE {key};",
        state = record.state as u8,
        reason = record.reason.as_deref().map_or("NULL".into(), string),
        key = record.key(),
    )
}
