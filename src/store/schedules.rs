//! Schedules. Each advances in the transaction that sends its messages, so a tick is sent once.

use std::time::Duration;

use sqlx::mysql::MySqlRow;
use sqlx::{AssertSqlSafe, MySqlConnection};

use super::sql::{NOW_MICROS, datetime, execute, fetch_and_last, get, list, literal, micros, text};
use super::{Draft, Guard, Result, Store};
use crate::Error;
use crate::time::Micros;

const REPLACE: &str = "topic = VALUES(topic), payload = VALUES(payload), rule = VALUES(rule),
    zone = VALUES(zone), catch_up = VALUES(catch_up), next_at = VALUES(next_at)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub(crate) name: String,
    pub(crate) topic: String,
    pub(crate) payload: Vec<u8>,
    pub(crate) rule: String,
    pub(crate) zone: String,
    /// How many missed ticks are sent.
    pub(crate) catch_up: u32,
}

/// What a due schedule does now.
#[derive(Debug)]
pub(crate) struct Firing {
    pub(crate) drafts: Vec<Draft>,
    pub(crate) last: Option<Micros>,
    /// `None` if the rule has no more ticks.
    pub(crate) next: Option<Micros>,
}

fn time(at: Option<Micros>) -> String {
    at.map_or("NULL".into(), |at| format!("'{}'", datetime(at)))
}

/// A row of `mq_schedule`.
struct Stored {
    schedule: Schedule,
    next: Option<Micros>,
    last: Micros,
}

impl Stored {
    fn read(name: &str, row: &MySqlRow) -> Result<Self> {
        let schedule = Schedule {
            name: name.into(),
            topic: text(row, 0)?,
            payload: get(row, 1)?,
            rule: text(row, 2)?,
            zone: text(row, 3)?,
            catch_up: get(row, 4)?,
        };
        let next = get::<Option<i64>>(row, 5)?.map(Micros);
        Ok(Self { schedule, next, last: Micros(get(row, 6)?) })
    }

    /// A new rule's first tick comes after this. One that is due and not yet sent stays owed.
    fn settled_until(&self, now: Micros) -> Micros {
        self.next.map_or(now, |next| Micros(next.0 - 1).min(now)).max(self.last)
    }
}

/// Begins a transaction and locks a schedule. Also returns the time.
async fn begin_and_lock(
    conn: &mut MySqlConnection,
    name: &str,
    skip_locked: &str,
) -> Result<(Option<Stored>, Micros)> {
    let sql = format!(
        "BEGIN; SELECT topic, payload, rule, zone, catch_up, IF(next_at IS NULL, NULL, {next}), {last}
        FROM mq_schedule WHERE name = {name} FOR UPDATE {skip_locked}; SELECT {NOW_MICROS}",
        next = micros("next_at"),
        last = micros("last_at"),
        name = literal(name),
    );
    let (rows, now) = fetch_and_last(conn, sql).await?;
    Ok((rows.first().map(|row| Stored::read(name, row)).transpose()?, Micros(now)))
}

async fn register(
    conn: &mut MySqlConnection,
    schedule: &Schedule,
    next_after: &(dyn Fn(Micros) -> Option<Micros> + Sync),
) -> Result<()> {
    let Schedule { name, topic, payload, rule, zone, catch_up } = schedule;
    let bind = |sql: String| {
        let query = sqlx::query(AssertSqlSafe(sql)).bind(name.as_bytes()).bind(topic.as_bytes());
        query.bind(payload).bind(rule.as_bytes()).bind(zone.as_bytes()).bind(catch_up)
    };
    // Most starts change nothing, and must not wait for an instance that is firing.
    let same = "SELECT 1 FROM mq_schedule
        WHERE name = ? AND topic = ? AND payload = ? AND rule = ? AND zone = ? AND catch_up = ?";
    if !bind(same.into()).fetch_all(&mut *conn).await?.is_empty() {
        return Ok(());
    }
    let (stored, now) = begin_and_lock(conn, name, "").await?;
    let (after, update) = match stored {
        // Of two that create it at once, the first stands: it may have fired since.
        None => (now, "name = name"),
        Some(stored) => (stored.settled_until(now), REPLACE),
    };
    let insert = format!(
        "INSERT INTO mq_schedule (name, topic, payload, rule, zone, catch_up, next_at)
        VALUES (?, ?, ?, ?, ?, ?, {next}) ON DUPLICATE KEY UPDATE {update}",
        next = time(next_after(after)),
    );
    bind(insert).execute(&mut *conn).await?;
    execute(conn, "COMMIT").await.map(drop)
}

impl Store {
    /// Stores a schedule, or changes the one of its name. `next_after` is its rule.
    pub(crate) async fn register(
        &self,
        schedule: &Schedule,
        next_after: &(dyn Fn(Micros) -> Option<Micros> + Sync),
    ) -> Result<()> {
        self.work.insist(|conn| Box::pin(register(conn, schedule, next_after))).await
    }

    /// Each of the named schedules that has another tick, and how long it is until then.
    pub(crate) async fn next_ticks(&self, names: &[String]) -> Result<Vec<(String, Duration)>> {
        let sql = format!(
            "SELECT name, {next} FROM mq_schedule WHERE name IN ({names}) AND next_at IS NOT NULL; SELECT {NOW_MICROS}",
            next = micros("next_at"),
            names = list(names.iter().map(literal).chain(["NULL".into()])),
        );
        let (rows, now) = self.work.run(|conn| Box::pin(fetch_and_last(conn, sql))).await?;
        rows.iter()
            .map(|row| Ok((text(row, 0)?, Micros(get(row, 1)?).since(Micros(now)))))
            .collect()
    }

    /// Fires a schedule, if it is due and no other instance is doing so. `decide` gets it with its
    /// next tick and the time. Returns the topic that it sent to.
    pub(crate) async fn fire(
        &self,
        name: &str,
        decide: impl FnOnce(&Schedule, Micros, Micros) -> Option<Firing> + Send,
    ) -> Result<Option<String>> {
        let work = self.work.run(|conn| {
            Box::pin(async move {
                let (stored, now) = begin_and_lock(conn, name, "SKIP LOCKED").await?;
                if let Some(Stored { schedule, next: Some(next), .. }) = stored
                    && next <= now
                    && let Some(firing) = decide(&schedule, next, now)
                {
                    self.advance(conn, &schedule, firing).await?;
                    return Ok(Some(schedule.topic));
                }
                execute(conn, "COMMIT").await.map(|_| None)
            })
        });
        work.await
    }

    /// Sends a locked schedule's messages, moves it on and commits.
    async fn advance(
        &self,
        conn: &mut MySqlConnection,
        schedule: &Schedule,
        firing: Firing,
    ) -> Result<()> {
        let guard = Guard::Caller { alive: true };
        match self.insert(conn, guard, &schedule.topic, &firing.drafts, None).await {
            Ok(_) => {}
            Err(Error::Database(error) | Error::TransactionLost(Some(error))) => {
                return Err(error.into());
            }
            Err(other) => return Err(super::Error::unexpected(other)),
        }
        let sql = format!(
            "UPDATE mq_schedule SET next_at = {next}, last_at = COALESCE({last}, last_at)
            WHERE name = {name}; COMMIT",
            next = time(firing.next),
            last = time(firing.last),
            name = literal(&schedule.name),
        );
        execute(conn, sql).await.map(drop)
    }

    pub(crate) async fn unschedule(&self, name: &str) -> Result<bool> {
        let sql = format!("DELETE FROM mq_schedule WHERE name = {}", literal(name));
        Ok(self.work.insist(|conn| Box::pin(execute(conn, sql.clone()))).await? > 0)
    }
}
