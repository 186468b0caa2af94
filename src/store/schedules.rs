//! Schedules. Each advances in the transaction that sends its messages, so a tick is sent once.

use std::time::Duration;

use sqlx::mysql::MySqlRow;
use sqlx::{AssertSqlSafe, MySqlConnection};

use super::sql::{NOW_MICROS, datetime, execute, fetch_and_last, get, list, literal, micros, text};
use super::{Draft, Guard, Store};
use crate::time::Micros;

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

/// Begins a transaction and locks a schedule. Returns it with its next tick, and the time.
async fn begin_and_lock(
    conn: &mut MySqlConnection,
    name: &str,
    skip_locked: &str,
) -> sqlx::Result<(Option<(Schedule, Option<Micros>, Micros)>, Micros)> {
    let sql = format!(
        "BEGIN; SELECT topic, payload, rule, zone, catch_up, IF(next_at IS NULL, NULL, {next}), {last}
        FROM mq_schedule WHERE name = {name} FOR UPDATE {skip_locked}; SELECT {NOW_MICROS}",
        next = micros("next_at"),
        last = micros("last_at"),
        name = literal(name),
    );
    let read = |row: &MySqlRow| {
        let (topic, rule, zone) = (text(row, 0)?, text(row, 2)?, text(row, 3)?);
        let schedule = Schedule {
            name: name.into(),
            topic,
            payload: get(row, 1)?,
            rule,
            zone,
            catch_up: get(row, 4)?,
        };
        Ok::<_, sqlx::Error>((
            schedule,
            get::<Option<i64>>(row, 5)?.map(Micros),
            Micros(get(row, 6)?),
        ))
    };
    let (rows, now) = fetch_and_last(conn, sql).await?;
    Ok((rows.first().map(read).transpose()?, Micros(now)))
}

impl Store {
    /// Stores a schedule, or changes the one of its name. `next_after` is its rule.
    pub(crate) async fn register(
        &self,
        schedule: &Schedule,
        next_after: &(dyn Fn(Micros) -> Option<Micros> + Sync),
    ) -> sqlx::Result<()> {
        self.work
            .insist(|conn| {
                Box::pin(async move {
                    // Most starts change nothing, and must not wait for an instance that is firing.
                    let Schedule { name, topic, payload, rule, zone, catch_up } = schedule;
                    let same = "SELECT 1 FROM mq_schedule
                        WHERE name = ? AND topic = ? AND payload = ? AND rule = ? AND zone = ? AND catch_up = ?";
                    let bind = |sql: String| {
                        let query = sqlx::query(AssertSqlSafe(sql)).bind(name.as_bytes()).bind(topic.as_bytes());
                        query.bind(payload).bind(rule.as_bytes()).bind(zone.as_bytes()).bind(catch_up)
                    };
                    if !bind(same.into()).fetch_all(&mut **conn).await?.is_empty() {
                        return Ok(());
                    }
                    let (stored, now) = begin_and_lock(conn, name, "").await?;
                    // A tick that is due and not yet sent stays owed, if the new rule has it too.
                    let after = stored.as_ref().map_or(now, |(_, next, last)| {
                        next.map_or(now, |next| Micros(next.0 - 1).min(now)).max(*last)
                    });
                    let insert = format!(
                        "INSERT INTO mq_schedule (name, topic, payload, rule, zone, catch_up, next_at)
                        VALUES (?, ?, ?, ?, ?, ?, {next}) ON DUPLICATE KEY UPDATE {update}",
                        next = time(next_after(after)),
                        // Of two that create it at once, the first stands: it may have fired since.
                        update = match stored {
                            None => "name = name".into(),
                            Some(_) => list(["topic", "payload", "rule", "zone", "catch_up", "next_at"].map(|column| format!("{column} = VALUES({column})"))),
                        },
                    );
                    bind(insert).execute(&mut **conn).await?;
                    execute(conn, "COMMIT").await.map(drop)
                })
            })
            .await
    }

    /// Each of the named schedules that has another tick, and how long it is until then.
    pub(crate) async fn next_ticks(
        &self,
        names: &[String],
    ) -> sqlx::Result<Vec<(String, Duration)>> {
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
    ) -> sqlx::Result<Option<String>> {
        self.work
            .run(|conn| {
                Box::pin(async move {
                    let (stored, now) = begin_and_lock(conn, name, "SKIP LOCKED").await?;
                    let due = stored.and_then(|(schedule, next, _)| Some((schedule, next.filter(|next| *next <= now)?)));
                    let Some((firing, schedule)) = due.and_then(|(schedule, next)| Some((decide(&schedule, next, now)?, schedule))) else {
                        return execute(conn, "COMMIT").await.map(|_| None);
                    };
                    self.insert(conn, Guard::Caller { alive: true }, &schedule.topic, &firing.drafts, None).await.map_err(|error| match error {
                        crate::Error::Database(error) | crate::Error::TransactionLost(Some(error)) => error,
                        other => sqlx::Error::Protocol(other.to_string()),
                    })?;
                    let sql = format!(
                        "UPDATE mq_schedule SET next_at = {next}, last_at = COALESCE({last}, last_at) WHERE name = {name}; COMMIT",
                        next = time(firing.next),
                        last = time(firing.last),
                        name = literal(name),
                    );
                    execute(conn, sql).await.map(|_| Some(schedule.topic))
                })
            })
            .await
    }

    pub(crate) async fn unschedule(&self, name: &str) -> sqlx::Result<bool> {
        let sql = format!("DELETE FROM mq_schedule WHERE name = {}", literal(name));
        Ok(self.work.insist(|conn| Box::pin(execute(conn, sql.clone()))).await? > 0)
    }
}
