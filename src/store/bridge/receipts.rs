//! Applying the receipts that come in to their journeys.

use std::collections::{HashMap, HashSet};

use super::forwarded::{BY_MESSAGE, announcements, select};
use super::status::{retry_at, sync};
use super::{Forwarded, IncomingReceipt, JourneyId, State};
use crate::store::sql::{EPOCH, NOW, NOW_MICROS, execute, fetch_and_last, list, string};
use crate::store::{Result, Store};
use crate::time::Micros;

#[derive(Debug, Default)]
pub(crate) struct Applied {
    /// The journeys that exist, whether or not their receipts changed them.
    pub(crate) known: HashSet<JourneyId>,
    pub(crate) died: Vec<Forwarded>,
}

/// A locked journey, and what the receipts have made of it.
struct Edited {
    before: Forwarded,
    record: Forwarded,
    /// Of the receipt that last changed its state.
    at: Micros,
}

impl Edited {
    /// Returns whether the state changed.
    fn apply(&mut self, receipt: &IncomingReceipt, now: Micros) -> bool {
        let record = &mut self.record;
        record.outcomes.add(receipt, record.resend);
        let state = match record.outcomes.latest_death(record.resend) {
            Some(_) if record.state == State::Closed => State::Closed,
            Some(reason) => {
                record.reason = Some(reason.to_owned());
                State::Dead
            }
            None if receipt.death.is_none() && record.outcomes.are_all_done() => {
                record.reason = None;
                State::Consumed
            }
            None => record.state,
        };
        let changed = std::mem::replace(&mut record.state, state) != state;
        if changed {
            (record.unsynced, self.at) = (true, receipt.at.unwrap_or(now));
        }
        changed
    }

    /// Its message has something new to show.
    fn is_news(&self) -> bool {
        let shown = |record: &Forwarded| (record.state, record.outcomes.summary(record.resend));
        shown(&self.before) != shown(&self.record)
    }

    fn write(&self) -> String {
        let Self { before, record, at } = self;
        let outcomes = serde_json::to_string(&record.outcomes).unwrap_or_default();
        let reason = record.reason.as_deref().map_or("NULL".into(), string);
        let mut set = format!("outcomes = {}, reason = {reason}", string(&outcomes));
        if (before.state, before.unsynced) != (record.state, record.unsynced) {
            set += &format!(", overdue_at = {}", retry_at(record));
        }
        if before.state != record.state {
            let (state, at) =
                (record.state as u8, format!("{EPOCH} + INTERVAL {} MICROSECOND", at.0));
            // The receipt proves a publish whose confirm is not recorded yet.
            set += &format!(
                ", state = {state}, consumed_at = IF({state} = 2, {at}, NULL),
                confirmed_at = COALESCE(confirmed_at, LEAST({NOW}, {at}))"
            );
        }
        record.update(&set)
    }
}

impl Store {
    /// `announce` writes the payload that tells of a journey's new state.
    pub(crate) async fn apply_receipts(
        &self,
        incoming: &[IncomingReceipt],
        announce: impl Fn(&Forwarded) -> Vec<u8> + Sync,
    ) -> Result<Applied> {
        if incoming.is_empty() {
            return Ok(Applied::default());
        }
        let announce = &announce;
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let sql = format!(
                    "BEGIN; {} WHERE message_id IN ({}) FOR UPDATE; SELECT {NOW_MICROS}",
                    select(BY_MESSAGE),
                    list(incoming.iter().map(|receipt| receipt.journey.id)),
                );
                let (rows, now) = fetch_and_last(conn, sql).await?;
                let mut found = HashMap::new();
                for row in &rows {
                    let record = Forwarded::read(row)?;
                    let journey = JourneyId { id: record.id, token: record.token };
                    found.insert(
                        journey,
                        Edited { before: record.clone(), record, at: Micros(now) },
                    );
                }
                let mut changes = Vec::new();
                for receipt in incoming {
                    let Some(edited) = found.get_mut(&receipt.journey) else { continue };
                    if edited.apply(receipt, Micros(now)) {
                        changes.push(edited.record.clone());
                    }
                }
                let news = found.values_mut().filter(|edited| edited.is_news());
                sync(conn, &mut news.map(|edited| &mut edited.record).collect::<Vec<_>>()).await?;
                let changed = found.values().filter(|edited| edited.before != edited.record);
                self.execute_all(conn, changed.map(Edited::write).collect()).await?;
                self.post(conn, &announcements(&changes, announce)).await?;
                execute(conn, "COMMIT").await?;
                changes.retain(|record| record.state == State::Dead);
                Ok(Applied { known: found.into_keys().collect(), died: changes })
            })
        });
        work.await
    }
}
