//! Schedules. Each advances in the transaction that sends its messages, so a tick is sent once.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::mysql::MySqlRow;
use sqlx::{AssertSqlSafe, MySqlConnection};

use super::TickOptions;
use crate::Error;
use crate::records::Status;
use crate::store;
use crate::store::admin::schedules::removal;
use crate::store::group_ref::IN_KEEPER;
use crate::store::sql::{
    NOW_MICROS, datetime, execute, fetch, fetch_and_last, get, list, literal, micros, text,
};
use crate::store::state::has_status;
use crate::store::{Draft, Guard, Result, Store};
use crate::time::Micros;

const REPLACE: &str = "topic = VALUES(topic), payload = VALUES(payload), rule = VALUES(rule),
    zone = VALUES(zone), catch_up = VALUES(catch_up), options = VALUES(options), next_at = VALUES(next_at)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    pub(crate) name: String,
    pub(crate) topic: String,
    pub(crate) payload: Vec<u8>,
    pub(crate) rule: String,
    pub(crate) zone: String,
    /// How many missed ticks are sent.
    pub(crate) catch_up: u32,
    pub(crate) options: TickOptions,
}

impl Schedule {
    const COLUMNS: &str = "name, topic, payload, rule, zone, catch_up, options";

    fn read(row: &MySqlRow) -> Result<Self> {
        Ok(Self {
            name: text(row, "name")?,
            topic: text(row, "topic")?,
            payload: get(row, "payload")?,
            rule: text(row, "rule")?,
            zone: text(row, "zone")?,
            catch_up: get(row, "catch_up")?,
            options: serde_json::from_str(&text(row, "options")?).unwrap_or_default(),
        })
    }
}

/// What the tables say of a name.
#[derive(Debug)]
pub(crate) enum Lookup {
    Stored(Schedule),
    /// It was removed on purpose at this time.
    Removed(Micros),
}

impl Lookup {
    pub(crate) fn stored(&self) -> Option<&Schedule> {
        if let Self::Stored(schedule) = self { Some(schedule) } else { None }
    }
}

/// A rule: its first tick after a time.
type NextAfter<'a> = &'a (dyn Fn(Micros) -> Option<Micros> + Sync);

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

fn name_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    list(names.into_iter().map(literal).chain(["NULL".into()]))
}

/// A row of `mq_schedule`.
struct Stored {
    schedule: Schedule,
    next: Option<Micros>,
    last: Micros,
}

impl Stored {
    fn read(row: &MySqlRow) -> Result<Self> {
        let next = get::<Option<i64>>(row, "next")?.map(Micros);
        Ok(Self { schedule: Schedule::read(row)?, next, last: Micros(get(row, "last")?) })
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
        "BEGIN; SELECT {columns}, IF(next_at IS NULL, NULL, {next}) AS `next`, {last} AS last
        FROM mq_schedule WHERE name = {name} FOR UPDATE {skip_locked}; SELECT {NOW_MICROS}",
        next = micros("next_at"),
        last = micros("last_at"),
        columns = Schedule::COLUMNS,
        name = literal(name),
    );
    let (rows, now) = fetch_and_last(conn, sql).await?;
    Ok((rows.first().map(Stored::read).transpose()?, Micros(now)))
}

/// Stores a definition in place of what [`begin_and_lock`] found.
async fn write(
    conn: &mut MySqlConnection,
    schedule: &Schedule,
    (stored, now): (Option<Stored>, Micros),
    next_after: NextAfter<'_>,
) -> Result<()> {
    let (after, update) = match stored {
        // Of two that create it at once, the first stands: it may have fired since.
        None => (now, "name = name"),
        Some(stored) => (stored.settled_until(now), REPLACE),
    };
    let sql = format!(
        "INSERT INTO mq_schedule ({columns}, next_at)
        VALUES (?, ?, ?, ?, ?, ?, ?, {next}) ON DUPLICATE KEY UPDATE {update}",
        columns = Schedule::COLUMNS,
        next = time(next_after(after)),
    );
    let Schedule { name, topic, payload, rule, zone, catch_up, options } = schedule;
    let options = serde_json::to_vec(options).map_err(store::Error::unexpected)?;
    let query = sqlx::query(AssertSqlSafe(sql)).bind(name.as_bytes()).bind(topic.as_bytes());
    let query = query.bind(payload).bind(rule.as_bytes()).bind(zone.as_bytes()).bind(catch_up);
    query.bind(options).execute(conn).await?;
    Ok(())
}

/// Whether the last message of the schedule `name`, a literal, is pending or running in any group.
async fn is_unfinished(conn: &mut MySqlConnection, name: &str) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM mq_schedule s STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY)
        ON m.id = s.last_id AND m.topic = s.topic WHERE s.name = {name} AND {} AND NOT {IN_KEEPER} LIMIT 1",
        has_status(&[Status::Pending, Status::Running]),
    );
    Ok(!fetch(conn, sql).await?.is_empty())
}

impl Store {
    /// A name that is neither stored nor removed has no entry.
    pub(crate) async fn find_schedules<'a>(
        &self,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Result<HashMap<String, Lookup>> {
        // One statement, so that a schedule that is being removed is in one table or the other.
        let sql = &format!(
            "SELECT {columns}, NULL AS removed FROM mq_schedule WHERE name IN ({names}) UNION ALL
            SELECT name, NULL, NULL, NULL, NULL, NULL, NULL, {removed} FROM mq_removed_schedule WHERE name IN ({names})",
            columns = Schedule::COLUMNS,
            removed = micros("removed_at"),
            names = name_list(names),
        );
        let mut found = HashMap::new();
        for row in self.work.insist(|conn| Box::pin(fetch(conn, sql))).await? {
            let entry = found.entry(text(&row, "name")?);
            match get::<Option<i64>>(&row, "removed")? {
                Some(at) => drop(entry.insert_entry(Lookup::Removed(Micros(at)))),
                None => drop(entry.or_insert(Lookup::Stored(Schedule::read(&row)?))),
            }
        }
        Ok(found)
    }

    /// Stores a schedule, or changes the one of its name, even if that was removed.
    pub(crate) async fn register(&self, schedule: &Schedule, rule: NextAfter<'_>) -> Result<()> {
        // Most starts change nothing, and must not wait for an instance that is firing.
        let found = self.find_schedules([&*schedule.name]).await?;
        if found.get(&schedule.name).and_then(Lookup::stored) == Some(schedule) {
            return Ok(());
        }
        let name = literal(&schedule.name);
        let finish = &format!("DELETE FROM mq_removed_schedule WHERE name = {name}; COMMIT");
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let locked = begin_and_lock(conn, &schedule.name, "").await?;
                write(conn, schedule, locked, rule).await?;
                execute(conn, finish).await.map(drop)
            })
        });
        work.await
    }

    /// Stores a schedule if its name still has the definition `seen`, or still has none. Returns
    /// whether it did.
    pub(crate) async fn reinstate(
        &self,
        schedule: &Schedule,
        seen: Option<&Schedule>,
        rule: NextAfter<'_>,
    ) -> Result<bool> {
        let work = self.work.run(|conn| {
            Box::pin(async move {
                let (stored, now) = begin_and_lock(conn, &schedule.name, "SKIP LOCKED").await?;
                let unchanged = stored.as_ref().map(|stored| &stored.schedule) == seen;
                if unchanged {
                    write(conn, schedule, (stored, now), rule).await?;
                }
                execute(conn, "COMMIT").await.map(|_| unchanged)
            })
        });
        work.await
    }

    /// Each of the named schedules that has another tick, and how long it is until then.
    pub(crate) async fn next_ticks<'a>(
        &self,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Result<HashMap<String, Duration>> {
        let sql = format!(
            "SELECT name, {next} AS next_us FROM mq_schedule WHERE name IN ({names}) AND next_at IS NOT NULL; SELECT {NOW_MICROS}",
            next = micros("next_at"),
            names = name_list(names),
        );
        let (rows, now) = self.work.run(|conn| Box::pin(fetch_and_last(conn, sql))).await?;
        rows.iter()
            .map(|row| Ok((text(row, "name")?, Micros(get(row, "next_us")?).since(Micros(now)))))
            .collect()
    }

    /// Fires a schedule, if it is stored with this definition, is due, and no other instance is firing
    /// it. `decide` gets its next tick and the time. Returns whether it fired.
    pub(crate) async fn fire(
        &self,
        schedule: &Schedule,
        decide: impl FnOnce(Micros, Micros) -> Result<Firing> + Send,
    ) -> Result<bool> {
        let work = self.work.run(|conn| {
            Box::pin(async move {
                let (stored, now) = begin_and_lock(conn, &schedule.name, "SKIP LOCKED").await?;
                let ours = stored.filter(|stored| stored.schedule == *schedule);
                match ours.and_then(|stored| stored.next).filter(|next| *next <= now) {
                    Some(next) => {
                        self.advance(conn, schedule, decide(next, now)?).await.map(|()| true)
                    }
                    None => execute(conn, "COMMIT").await.map(|_| false),
                }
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
        let name = literal(&schedule.name);
        if schedule.options.skip_if_unfinished
            && firing.last.is_some()
            && is_unfinished(conn, &name).await?
        {
            let sql = format!(
                "UPDATE mq_schedule SET next_at = {}, skipped = skipped + 1 WHERE name = {name}; COMMIT",
                time(firing.next)
            );
            return execute(conn, sql).await.map(drop);
        }
        let guard = Guard::OwnTx { alive: true };
        let sent = match self.insert(conn, guard, &schedule.topic, &firing.drafts, None).await {
            Ok(stored) => stored.last().map(|it| format!(", last_id = {}, skipped = 0", it.id)),
            Err(Error::Database(error) | Error::TransactionLost(Some(error))) => {
                return Err(error.into());
            }
            Err(other) => return Err(store::Error::unexpected(other)),
        };
        let sql = format!(
            "UPDATE mq_schedule SET next_at = {next}, last_at = COALESCE({last}, last_at){sent}
            WHERE name = {name}; COMMIT",
            next = time(firing.next),
            last = time(firing.last),
            sent = sent.unwrap_or_default(),
        );
        execute(conn, sql).await.map(drop)
    }

    pub(crate) async fn unschedule(&self, name: &str) -> Result<bool> {
        let [delete, record] = &removal(name);
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let deleted = execute(conn, format!("BEGIN; {delete}")).await?;
                execute(conn, format!("{record}; COMMIT")).await.map(|_| deleted > 0)
            })
        });
        work.await
    }
}
