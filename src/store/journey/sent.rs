//! The sender's record of each message that was forwarded with receipts.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::Party;
use crate::store::sql::{
    EPOCH, NOW, NOW_MICROS, execute, fetch, fetch_and_last, get, list, literal, micros,
    optional_text, string,
};
use crate::store::{GroupId, Store};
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
pub(crate) struct Trip {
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
pub(crate) struct Departure {
    pub(crate) party: Party,
    pub(crate) announce_on: Option<String>,
}

/// A receipt that has come in.
#[derive(Debug)]
pub(crate) struct Arrival {
    pub(crate) id: u64,
    pub(crate) token: u64,
    pub(crate) resend: u32,
    /// `None` if the message is done.
    pub(crate) death: Option<String>,
    pub(crate) at: Option<Micros>,
}

impl Trip {
    fn read(row: &MySqlRow) -> sqlx::Result<Self> {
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
    fn accepts(&self, arrival: &Arrival) -> bool {
        match arrival.death {
            None => self.state != State::Consumed,
            Some(_) => {
                matches!(self.state, State::Waiting | State::Sent) && arrival.resend >= self.resend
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
pub(super) async fn trips(conn: &mut MySqlConnection, from: String) -> sqlx::Result<Vec<Trip>> {
    fetch(conn, select(&from)).await?.iter().map(Trip::read).collect()
}

/// The messages that tell of these journeys' outcomes, for those that ask for one.
pub(super) fn announcements<'a>(
    trips: impl IntoIterator<Item = &'a Trip>,
    write: &impl Fn(&Trip) -> Vec<u8>,
) -> Vec<(String, Vec<u8>)> {
    trips.into_iter().filter_map(|trip| Some((trip.announce_on.clone()?, write(trip)))).collect()
}

impl Store {
    /// Runs before the publish, because a receipt can arrive before the confirm is recorded.
    pub(crate) async fn depart(&self, plan: &Departure, ids: &[u64]) -> sqlx::Result<Vec<Trip>> {
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        let (ids, topic) = (&ids, &plan.announce_on.as_ref().map_or("NULL".into(), literal));
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let (group, token) = (plan.party.id(conn).await?.0, uuid::Uuid::new_v4());
                let token = token.as_u64_pair().1;
                let rows = list(ids.iter().map(|id| format!("({id}, {group}, {token}, {topic})")));
                let sql = format!(
                    "INSERT IGNORE INTO mq_journey (message_id, group_id, token, announce_on)
                    VALUES {rows}; {} WHERE message_id IN ({}) AND group_id = {group}",
                    select(BY_MESSAGE),
                    list(ids),
                );
                fetch(conn, sql).await?.iter().map(Trip::read).collect()
            })
        });
        work.await
    }

    /// The broker has confirmed these journeys of one group. A receipt is due within `timeout`.
    pub(crate) async fn confirm(
        &self,
        trips: &[&Trip],
        timeout: Option<Duration>,
    ) -> sqlx::Result<()> {
        let Some(first) = trips.first() else { return Ok(()) };
        let due =
            timeout.map(|span| format!("{NOW} + INTERVAL {} MICROSECOND", Micros::span(span)));
        let sql = format!(
            "UPDATE {BY_MESSAGE} SET state = 1, overdue_at = {due},
                confirmed_at = COALESCE(confirmed_at, {NOW})
            WHERE message_id IN ({ids}) AND group_id = {group} AND state < 2",
            due = due.as_deref().unwrap_or("NULL"),
            ids = list(trips.iter().map(|trip| trip.id)),
            group = first.group.0,
        );
        self.work.insist(|conn| Box::pin(execute(conn, sql.clone()))).await.map(drop)
    }

    /// Applies receipts. `announce` writes the payload that tells of a journey's new state.
    pub(crate) async fn arrive(
        &self,
        arrivals: &[Arrival],
        announce: impl Fn(&Trip) -> Vec<u8> + Sync,
    ) -> sqlx::Result<()> {
        if arrivals.is_empty() {
            return Ok(());
        }
        let announce = &announce;
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let sql = format!(
                    "BEGIN; {} WHERE message_id IN ({}) FOR UPDATE; SELECT {NOW_MICROS}",
                    select(BY_MESSAGE),
                    list(arrivals.iter().map(|arrival| arrival.id)),
                );
                let (rows, now) = fetch_and_last(conn, sql).await?;
                let mut found = HashMap::new();
                for row in &rows {
                    let trip = Trip::read(row)?;
                    found.insert((trip.id, trip.token), trip);
                }
                let changed = apply(found, arrivals, Micros(now));
                for part in changed.chunks(100) {
                    execute(conn, part.iter().map(write).collect::<String>() + "DO 0").await?;
                }
                self.post(conn, &announcements(changed.iter().map(|(trip, _)| trip), announce))
                    .await?;
                execute(conn, "COMMIT").await.map(drop)
            })
        });
        work.await
    }

    pub(crate) async fn trip(&self, party: &Party, id: u64) -> sqlx::Result<Option<Trip>> {
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                let group = party.id(conn).await?.0;
                trips(conn, format!("{BY_MESSAGE} WHERE message_id = {id} AND group_id = {group}"))
                    .await
            })
        });
        Ok(work.await?.pop())
    }

    /// The ids of the journeys that ended dead after their confirm, lowest first.
    pub(crate) async fn dead_trips(
        &self,
        party: &Party,
        after: u64,
        limit: usize,
    ) -> sqlx::Result<Vec<u64>> {
        let work = self.admin.insist(|conn| {
            Box::pin(async move {
                let sql = format!(
                    "SELECT message_id FROM mq_journey FORCE INDEX (by_state)
                    WHERE group_id = {} AND state = 3 AND overdue_at IS NULL AND message_id > {after}
                    ORDER BY message_id LIMIT {limit}",
                    party.id(conn).await?.0,
                );
                fetch(conn, sql).await?.iter().map(|row| get(row, 0)).collect()
            })
        });
        work.await
    }
}

/// Each state that the receipts lead to, in their order, with the time of its receipt.
fn apply(
    mut found: HashMap<(u64, u64), Trip>,
    arrivals: &[Arrival],
    now: Micros,
) -> Vec<(Trip, Micros)> {
    let mut changed = Vec::new();
    for arrival in arrivals {
        let trip = found.get_mut(&(arrival.id, arrival.token));
        if let Some(trip) = trip.filter(|trip| trip.accepts(arrival)) {
            trip.state = if arrival.death.is_some() { State::Dead } else { State::Consumed };
            trip.reason.clone_from(&arrival.death);
            changed.push((trip.clone(), arrival.at.unwrap_or(now)));
        }
    }
    changed
}

fn write((trip, at): &(Trip, Micros)) -> String {
    let at = format!("{EPOCH} + INTERVAL {} MICROSECOND", at.0);
    // The receipt proves a publish whose confirm is not recorded yet.
    format!(
        "UPDATE {BY_MESSAGE} SET state = {state}, overdue_at = NULL, reason = {reason},
            consumed_at = IF({state} = 2, {at}, NULL), confirmed_at = COALESCE(confirmed_at, LEAST({NOW}, {at}))
        WHERE {key};",
        state = trip.state as u8,
        reason = trip.reason.as_deref().map_or("NULL".into(), string),
        key = trip.key(),
    )
}
