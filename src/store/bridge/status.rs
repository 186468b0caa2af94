//! Keeping a forwarded message's status in step with its journey.
//!
//! The message of a dead journey is a dead letter, so the admin tools need to know nothing of journeys.
//! A receipt can come while its message is still running or is locked. The journey's `overdue_at` then
//! says when to try again.

use std::collections::HashMap;

use sqlx::MySqlConnection;

use super::forwarded::{BY_MESSAGE, read_forwarded};
use super::{Forwarded, State, TopicGroup};
use crate::Failure;
use crate::records::Status;
use crate::store::rows::{self, BY_ID};
use crate::store::sql::{NOW, execute, fetch, fetch_ids, get, list, string};
use crate::store::state::has_status;
use crate::store::{OrderingKey, Result, RowId, Store, Transition, failures};

const BATCH: usize = 200;

/// Changes the messages of these locked journeys, and notes in each journey whether that is still to do.
pub(super) async fn sync(conn: &mut MySqlConnection, records: &mut [&mut Forwarded]) -> Result<()> {
    if records.is_empty() {
        return Ok(());
    }
    let ids = list(records.iter().map(|record| record.id));
    let mut messages = HashMap::new();
    for row in
        fetch(conn, format!("SELECT id, copy, group_id, status FROM {BY_ID} WHERE id IN ({ids})"))
            .await?
    {
        let (id, status) =
            (RowId::read(&row)?, Status::ALL.get(usize::from(get::<u8>(&row, "status")?)));
        messages.insert((id.id, get::<u32>(&row, "group_id")?), (id, status.copied()));
    }
    // By their assignments and the status that they were seen in, since many share both.
    let mut changes: HashMap<(String, Status), Vec<(RowId, &mut Forwarded)>> = HashMap::new();
    for record in records {
        // A message in a brief claim has no group yet.
        let message = messages.get(&(record.id, record.group.0)).or(messages.get(&(record.id, 0)));
        let Some(&(row, Some(status))) = message else {
            record.unsynced = false;
            continue;
        };
        let set = match (record.state, status) {
            (State::Dead, Status::Pending | Status::Running) => continue,
            (State::Dead, Status::Done) => dead(record),
            (State::Dead, Status::Dead) => one_more_failure(record),
            (State::Consumed, Status::Dead | Status::Closed) => Transition::DONE.sql(),
            _ => {
                record.unsynced = false;
                continue;
            }
        };
        changes.entry((set, status)).or_default().push((row, record));
    }
    for ((set, status), changing) in changes {
        let rows: Vec<RowId> = changing.iter().map(|(row, _)| *row).collect();
        let locked = rows::lock(conn, rows, &has_status(&[status])).await?;
        changing.into_iter().for_each(|(row, record)| record.unsynced &= !locked.contains(&row));
        rows::update(conn, &set, locked).await?;
    }
    Ok(())
}

/// The assignments that make a done message a dead letter. Later messages of its ordering key may have
/// gone already, so it does not hold the key.
pub(super) fn dead(record: &Forwarded) -> String {
    let (callbacks, key) = (record.callbacks, OrderingKey::PassOn);
    let end = Transition::End { status: Status::Dead, key, callback: callbacks > 0 }.sql_due(NOW);
    format!("{end}, callbacks_left = {callbacks}, crash_count = 0, {}", one_more_failure(record))
}

fn one_more_failure(record: &Forwarded) -> String {
    let text = record.outcomes.summary(record.resend).or(record.reason.clone());
    let text = Failure::from(text.unwrap_or_default()).reason;
    format!("failures = {}", failures::with("failures", &string(&text)))
}

/// The `overdue_at` of a journey that is dead or consumed.
pub(super) fn retry_at(record: &Forwarded) -> String {
    if record.unsynced { format!("{NOW} + INTERVAL 200000 MICROSECOND") } else { "NULL".into() }
}

impl Store {
    /// Comes back to one batch of journeys whose message has yet to follow. Returns whether to go on.
    pub(crate) async fn sync_statuses(&self, topic_group: &TopicGroup) -> Result<bool> {
        let work = self.work.run(|conn| {
            Box::pin(async move {
                let group = topic_group.id(conn).await?.0;
                let due = format!("group_id = {group} AND state IN (2, 3) AND overdue_at <= {NOW}");
                let find = format!("SELECT message_id FROM mq_journey FORCE INDEX (by_state) WHERE {due} LIMIT {BATCH}");
                let ids = fetch_ids(conn, find).await?;
                if ids.is_empty() {
                    return Ok(false);
                }
                execute(conn, "BEGIN").await?;
                let from = format!("{BY_MESSAGE} WHERE message_id IN ({}) AND {due} FOR UPDATE SKIP LOCKED", list(&ids));
                let mut records = read_forwarded(conn, from).await?;
                sync(conn, &mut records.iter_mut().collect::<Vec<_>>()).await?;
                let updates = records.iter().map(|record| record.update(&format!("overdue_at = {}", retry_at(record))));
                execute(conn, updates.collect::<String>() + "COMMIT").await?;
                Ok(ids.len() == BATCH && records.iter().any(|record| !record.unsynced))
            })
        });
        work.await
    }
}
