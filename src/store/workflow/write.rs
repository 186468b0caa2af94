//! Writing what many runs and signals have to record, in one transaction of two round trips.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::CANCEL;
use super::inbox::{self, Delivery, IN_FLIGHT, RunKey};
use super::record::{INSERT, Record};
use crate::chunks::split;
use crate::store::rows::{self, BY_ID, matching};
use crate::store::sql::{NOW_MICROS, execute, fetch, fetch_each, get, join, literal};
use crate::store::state::{CLAIMED, TRIED, UNDER_WAY};
use crate::store::{Due, Fence, Marks, Result, RowId, Store, Transition, failures};
use crate::time::Micros;

/// When a run looks again if a signal was being delivered as it suspended. That delivery wakes it
/// sooner, unless it began before the run's start was committed.
const AFTER_DELIVERY: Duration = Duration::from_secs(1);

/// What the holder of one claim writes. Repeating it is harmless.
#[derive(Debug)]
pub(crate) struct Write {
    pub(crate) fence: Fence,
    pub(crate) run: RunKey,
    pub(crate) records: Vec<Record>,
    /// The name and id of each signal that those records have used up.
    pub(crate) taken: Vec<(String, u64)>,
    pub(crate) deliveries: Vec<Delivery>,
    /// The names of the signals that the run waits for.
    pub(crate) awaited: HashSet<String>,
    pub(crate) then: Then,
}

/// What becomes of the claimed message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Then {
    Hold,
    /// It is pending until this time, or until a signal comes.
    Suspend(Micros),
    Done,
    Close(String),
}

#[derive(Debug)]
pub(crate) enum Written {
    Yes {
        now: Micros,
        /// The names of the run's signals. Unless it awaits any, only a cancel is looked for.
        inbox: Vec<String>,
        /// When a run that was suspended is due.
        due: Option<Micros>,
    },
    /// Someone else has a row locked for a moment.
    Busy,
    /// The run was started with a `dedup_until`, so nothing could find it by its key.
    Keyless,
    /// The claim has ended.
    Lost,
}

impl Write {
    fn due(&self, now: Micros, inbox: &[String]) -> Option<Micros> {
        let Then::Suspend(due) = self.then else { return None };
        let wakes = |name: &String| match name.as_str() {
            IN_FLIGHT => Some(now.plus(AFTER_DELIVERY)),
            _ => self.awaited.contains(name).then_some(now),
        };
        inbox.iter().filter_map(wakes).chain([due.max(now)]).min()
    }
}

/// A claimed message that this transaction has locked.
struct Locked {
    now: Micros,
    cancelled: bool,
    /// It could still expire, or be blamed for crashes.
    at_risk: bool,
    frees_key: bool,
}

impl Locked {
    fn read(row: &MySqlRow) -> Result<Self> {
        Ok(Self {
            now: Micros(get(row, "now")?),
            cancelled: get(row, "cancelled")?,
            at_risk: get(row, "at_risk")?,
            frees_key: get(row, "frees_key")?,
        })
    }
}

fn fence(row: &MySqlRow) -> Result<Fence> {
    Ok(Fence { row: RowId::read(row)?, token: get(row, "token")? })
}

impl Store {
    pub(crate) async fn write_runs(&self, writes: &[Arc<Write>]) -> Result<Vec<Written>> {
        self.work.run(|conn| Box::pin(self.write_runs_on(conn, writes))).await
    }

    async fn write_runs_on(
        &self,
        conn: &mut MySqlConnection,
        writes: &[Arc<Write>],
    ) -> Result<Vec<Written>> {
        let mut sql = format!(
            "/* mq:record */ BEGIN; SELECT id, copy, token, {NOW_MICROS} AS `now`, {cancelled} AS cancelled,
                crash_count > 0 OR expires_at IS NOT NULL AS at_risk, {frees_key} AS frees_key
            FROM {BY_ID} WHERE {ids} AND {CLAIMED} FOR UPDATE SKIP LOCKED",
            cancelled = inbox::is_cancelled(),
            frees_key = Marks::FREES_KEY.sql(),
            ids = matching(writes.iter().map(|it| it.fence.row)).unwrap_or("FALSE".into()),
        );
        let waiting = writes.iter().filter(|it| !it.awaited.is_empty());
        let suspending = waiting.clone().filter(|it| matches!(it.then, Then::Suspend(_)));
        let [locked, inbox] =
            match inbox::select(waiting.map(|it| &it.run), suspending.map(|it| &it.run)) {
                // The signals are read after the lock, which a delivery needs too.
                Some(signals) => {
                    sql += &format!("; {signals}");
                    fetch_each(conn, sql).await?
                }
                None => [fetch(conn, sql).await?, Vec::new()],
            };
        let inbox = inbox::read(&inbox)?;
        let locked = locked.iter().map(|row| Ok((fence(row)?, Locked::read(row)?)));
        let locked = locked.collect::<Result<HashMap<Fence, Locked>>>()?;

        let skipped = writes.iter().filter(|it| !locked.contains_key(&it.fence));
        let skipped: Vec<RowId> = skipped.map(|it| it.fence.row).collect();
        let held = rows::read(conn, "token", skipped, &format!("AND {CLAIMED}")).await?;
        let held = held.iter().map(fence).collect::<Result<HashSet<Fence>>>()?;

        let targets = writes.iter().flat_map(|it| &it.deliveries).map(|it| &it.run).collect();
        let targets = inbox::unfinished(conn, targets).await?;
        let reached = rows::lock(conn, targets.values().copied().collect(), "TRUE").await?;
        let is_reached = |it: &Delivery| targets.get(&it.run).is_none_or(|it| reached.contains(it));

        let (mut results, mut ours) = (Vec::new(), Vec::new());
        for write in writes {
            results.push(match locked.get(&write.fence) {
                Some(row) if row.frees_key && write.then != Then::Done => Written::Keyless,
                Some(row) if write.deliveries.iter().all(is_reached) => {
                    let mut inbox = inbox.get(&write.run).cloned().unwrap_or_default();
                    inbox.extend(row.cancelled.then(|| CANCEL.into()));
                    let due = write.due(row.now, &inbox);
                    ours.push((&**write, due));
                    Written::Yes { now: row.now, inbox, due }
                }
                None if !held.contains(&write.fence) => Written::Lost,
                _ => Written::Busy,
            });
        }

        let mut statements = self.changes(ours.iter().map(|(write, _)| *write));
        let advanced = ours.iter().filter(|(write, _)| {
            locked[&write.fence].at_risk
                && write.records.iter().any(|it| it.kind.is_some() && it.is_finished())
        });
        statements.extend(update(UNDER_WAY, advanced.map(|(write, _)| write.fence.row)));
        statements.extend(transitions(&ours));
        // After the suspensions, which may be of the same runs.
        for cancel in [false, true] {
            let deliveries = ours.iter().flat_map(|(write, _)| &write.deliveries);
            let deliveries = deliveries.filter(|it| (it.name == CANCEL) == cancel);
            statements.extend(inbox::wake(
                deliveries.flat_map(|it| targets.get(&it.run)).copied(),
                cancel,
            ));
        }
        statements.push("/* mq:recorded */ COMMIT".into());
        for packet in split(&statements, |sql| sql.len() + 1, self.server.batch_bytes(), |n| n) {
            execute(conn, statements[packet].join(";")).await?;
        }
        Ok(results)
    }

    /// The statements for `mq_step` and `mq_signal`.
    fn changes<'a>(&self, writes: impl Iterator<Item = &'a Write>) -> Vec<String> {
        let [mut records, mut replaced, mut delivered, mut taken] = [const { Vec::new() }; 4];
        for write in writes {
            let id = write.fence.row.id;
            for record in &write.records {
                records.push(record.values(id, &literal(&record.result)));
                replaced
                    .extend(record.replaces.map(|seq| format!("(run_id = {id} AND seq = {seq})")));
            }
            delivered.extend(write.deliveries.iter().map(Delivery::values));
            let signal =
                |(name, id): &(String, u64)| format!("({} AND id = {id})", write.run.signals(name));
            taken.extend(write.taken.iter().map(signal));
        }
        // Progress is overwritten, and any row may be there from a commit whose reply was lost.
        let overwrite =
            "ON DUPLICATE KEY UPDATE result = VALUES(result), updated_at = VALUES(updated_at)";
        let mut statements = Vec::new();
        for (head, items, between, tail) in [
            (INSERT, records, ",", overwrite),
            ("DELETE s FROM (mq_step s FORCE INDEX (PRIMARY)) WHERE", replaced, " OR ", ""),
            (Delivery::INSERT, delivered, ",", ""),
            ("DELETE s FROM (mq_signal s FORCE INDEX (PRIMARY)) WHERE", taken, " OR ", ""),
        ] {
            for part in
                split(&items, |sql| sql.len() + 4, self.server.batch_bytes(), |n| n.min(1000))
            {
                statements.push(format!("{head} {} {tail}", items[part].join(between)));
            }
        }
        statements
    }
}

fn update(set: &str, rows: impl IntoIterator<Item = RowId>) -> Option<String> {
    Some(format!("UPDATE {BY_ID} SET {set} WHERE {}", matching(rows)?))
}

/// The statements that end claims. Each write comes with its due time, if it suspends.
fn transitions(writes: &[(&Write, Option<Micros>)]) -> Vec<String> {
    let (mut suspended, mut dues, mut done) = (Vec::new(), Vec::new(), Vec::new());
    let mut closed: HashMap<&str, Vec<RowId>> = HashMap::new();
    for (Write { fence: Fence { row, .. }, then, .. }, due) in writes {
        match (then, due) {
            (_, Some(due)) => {
                suspended.push(*row);
                dues.push(format!("WHEN {} THEN {}", row.id, Due::At(*due).sql()));
            }
            (Then::Done, _) => done.push(*row),
            (Then::Close(reason), _) => closed.entry(reason).or_default().push(*row),
            _ => {}
        }
    }
    let due = format!("CASE id {} END", join(dues, " "));
    let suspend =
        format!("{}, retry_count = 0, {UNDER_WAY}, {TRIED}", Transition::Requeue.sql_due(&due));
    let closed = closed.into_iter().map(|(reason, rows)| update(&failures::close(reason), rows));
    let others = [update(&suspend, suspended), update(&Transition::DONE.sql(), done)];
    others.into_iter().chain(closed).flatten().collect()
}
