//! What a tenant's limits, a pause or a hold allow it to start.

use std::collections::HashMap;
use std::time::Duration;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use crate::store::claim::rate::SlidingWindow;
use crate::store::settings::json;
use crate::store::sql::{fetch, get, list, text};
use crate::store::state::tenant_hash;
use crate::store::{Claimant, Lane, Limits, Position, Result, State};
use crate::time::Micros;

/// A tenant at its concurrency is looked at again at the next multiple of this, in case no instance tells
/// of a claim's end. One claim then serves all such tenants.
const SLOTS_POLL_MICROS: i64 = 1_000_000;

#[derive(Debug)]
pub(super) struct Allowance {
    /// The `sort_key` of its queued and running messages.
    pub(super) hash: i64,
    limits: Limits,
    /// It may start nothing before this.
    held_until: Micros,
    window: Option<SlidingWindow>,
    running: u64,
}

impl Allowance {
    /// Of `mq_tenant`.
    pub(super) fn columns() -> String {
        format!("paused, held_until, overrides, starts, {} AS hash", tenant_hash("tenant"))
    }

    /// Reads locked rows, and counts the claims of those that have a concurrency.
    pub(super) async fn read_all(
        conn: &mut MySqlConnection,
        rows: &[MySqlRow],
        by: &Claimant,
        now: Micros,
    ) -> Result<Vec<Self>> {
        let read = |row| {
            let limits = json::<Limits>(row, "overrides")?.or(by.settings.limits.tenant);
            let (paused, starts) = (get(row, "paused")?, text(row, "starts")?);
            Ok(Self {
                hash: get(row, "hash")?,
                held_until: if paused { Micros::LATEST } else { Micros(get(row, "held_until")?) },
                window: limits.rate.map(|rate| SlidingWindow::open(rate, &starts, &[], now)),
                running: 0,
                limits,
            })
        };
        let mut all = rows.iter().map(read).collect::<Result<Vec<_>>>()?;
        let hashes = list(all.iter().filter(|it| it.has_slots()).map(|it| it.hash));
        if !hashes.is_empty() {
            let lane = Lane::new(&by.group.topic, by.group.id, State::Running);
            let sql = format!(
                "SELECT sort_key, COUNT(*) AS running {} AND sort_key IN ({hashes}) GROUP BY sort_key",
                lane.entries(Position::HEAD)
            );
            let count = |row| Ok((get(row, "sort_key")?, get(row, "running")?));
            let counts: HashMap<i64, u64> =
                fetch(conn, sql).await?.iter().map(count).collect::<Result<_>>()?;
            all.iter_mut().for_each(|it| it.running = counts.get(&it.hash).copied().unwrap_or(0));
        }
        Ok(all)
    }

    fn has_slots(&self) -> bool {
        self.limits.concurrency.is_some()
    }

    fn period(&self) -> Option<Duration> {
        self.limits.rate.map(|(_, period)| period)
    }

    fn free_slots(&self) -> u64 {
        self.limits.concurrency.map_or(u64::MAX, |it| u64::from(it).saturating_sub(self.running))
    }

    pub(super) fn allowed(&self, now: Micros) -> usize {
        let by_rate = self.window.as_ref().map_or(u64::MAX, SlidingWindow::free);
        if self.held_until > now { 0 } else { by_rate.min(self.free_slots()) as usize }
    }

    /// Counts messages that will start `within` this time, or not at all.
    pub(super) fn spend(&mut self, messages: usize, within: Duration) {
        self.running += messages as u64;
        if let Some(window) = self.window.as_mut().filter(|_| messages > 0) {
            window.take_unreported(messages as u64, within);
        }
    }

    /// When it may next start a message, and whether the end of a claim would bring that forward.
    pub(super) fn next(&self, now: Micros) -> (Micros, bool) {
        let full = self.window.as_ref().filter(|window| window.free() == 0);
        match full.map_or(now, |window| now.plus(window.next_in())).max(self.held_until) {
            at if at == now && self.free_slots() == 0 => {
                (Micros((now.0 / SLOTS_POLL_MICROS + 1) * SLOTS_POLL_MICROS), true)
            }
            at => (at, false),
        }
    }

    /// When nothing that it has started counts any more.
    pub(super) fn forget_at(&self, now: Micros) -> Micros {
        self.window.as_ref().map_or(now, SlidingWindow::empty_at)
    }

    /// The value of the column `starts`, which holds only numbers.
    pub(super) fn starts(&self) -> String {
        self.window.as_ref().map_or("NULL".into(), |window| format!("'{}'", window.to_json()))
    }
}

/// What a claim owes to its tenants' limits.
#[derive(Debug, Default)]
pub(crate) struct Terms {
    /// Statements to commit with the claim.
    pub(crate) record: String,
    /// A concurrency counts its messages, so they must be marked as running.
    pub(crate) counted: bool,
    /// A rate counts its messages as starting within this time.
    pub(crate) start_within: Option<Duration>,
}

impl Terms {
    pub(super) fn new<'a>(
        mut allowances: impl Iterator<Item = &'a Allowance> + Clone,
        messages: usize,
        by: &Claimant,
    ) -> Self {
        // Messages get a 32nd of a period to start in, so the rate stays below its limit by as much.
        let period = allowances.clone().filter_map(Allowance::period).min();
        Self {
            record: String::new(),
            counted: allowances.any(Allowance::has_slots),
            start_within: period.map(|period| period / 32 + by.limits.time_to_start(messages)),
        }
    }
}
