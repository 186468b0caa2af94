//! The loop that fires this instance's schedules. It never fires a definition that is not its own.

use std::collections::HashMap;
use std::time::Duration;

use humantime_serde::re::humantime::format_rfc3339_millis;

use super::registry::{Registration, Registry, Standing};
use crate::instance::Instance;
use crate::message::SCHEDULED_AT;
use crate::runner::Task;
use crate::send::Outbox;
use crate::store::cron::{Firing, Schedule};
use crate::store::{self, Draft};
use crate::time::Micros;
use crate::{Error, Outgoing, Raw};

/// How soon a step of the database's clock is noticed.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// How soon to look again at a schedule that another instance was firing or has changed.
const TAKEN_SLEEP: Duration = Duration::from_millis(50);
const TICKS_PER_TRANSACTION: usize = 256;

pub(super) struct Ticker<'a> {
    registry: &'a Registry,
    sleep: Duration,
}

impl<'a> Ticker<'a> {
    pub(super) fn new(registry: &'a Registry) -> Self {
        Self { registry, sleep: Duration::ZERO }
    }
}

impl Task for Ticker<'_> {
    type Error = store::Error;

    /// Fires what is due. One schedule's error stops no other.
    async fn run_once(&mut self) -> store::Result<()> {
        let Instance { store, outbox, .. } = &*self.registry.instance;
        let mut in_force = self.registry.registrations();
        in_force.retain(|(_, standing)| *standing == Standing::InForce);
        let waits: HashMap<String, Duration> =
            store.next_ticks(in_force.iter().map(|(ours, _)| &*ours.schedule.name)).await?;

        let mut result = Ok(());
        self.sleep = LONGEST_SLEEP;
        for (ours, _) in &in_force {
            let Some(mut wait) = waits.get(&ours.schedule.name).copied() else { continue };
            if wait.is_zero() {
                match store
                    .fire(&ours.schedule, |first, now| firing(outbox, ours, first, now))
                    .await
                {
                    Ok(true) => outbox.hurry(&ours.schedule.topic),
                    Ok(false) => wait = TAKEN_SLEEP,
                    Err(error) => result = Err(error),
                }
            }
            self.sleep = self.sleep.min(wait);
        }
        result
    }

    async fn wait(&mut self) {
        let _ = tokio::time::timeout(self.sleep, self.registry.changed.notified()).await;
    }
}

/// What to send at `now`, when `first` is the earliest tick that has not been dealt with.
fn firing(
    outbox: &Outbox,
    Registration { schedule, rule, .. }: &Registration,
    first: Micros,
    now: Micros,
) -> store::Result<Firing> {
    let mut ticks = rule.due(first, now, schedule.catch_up as usize);
    if schedule.options.skip_if_unfinished {
        // Each would be unfinished at the next.
        ticks = Vec::from_iter(ticks.pop());
    }
    let next = ticks.get(TICKS_PER_TRANSACTION).copied().or_else(|| rule.next_after(now));
    ticks.truncate(TICKS_PER_TRANSACTION);
    let drafts: Result<_, _> = ticks.iter().map(|tick| draft(outbox, schedule, *tick)).collect();
    Ok(Firing {
        drafts: drafts.map_err(store::Error::unexpected)?,
        last: ticks.last().copied(),
        next,
    })
}

fn draft(outbox: &Outbox, schedule: &Schedule, tick: Micros) -> Result<Draft, Error> {
    let (options, tick) = (&schedule.options, tick.to_system());
    let mut message =
        Outgoing::new(&Raw(schedule.payload.clone())).at(tick).priority(options.priority);
    for (name, value) in &options.headers {
        message = message.header(name, value);
    }
    if let Some(tenant) = &options.tenant {
        message = message.tenant(tenant);
    }
    if let Some(deadline) = options.lifetime.and_then(|lifetime| tick.checked_add(lifetime)) {
        message = message.expires_at(deadline);
    }
    let message = message.header(SCHEDULED_AT, format_rfc3339_millis(tick).to_string());
    outbox.draft(&schedule.topic, message.options)
}
