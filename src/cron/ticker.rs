//! The loop that fires the schedules that this instance has registered.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use humantime_serde::re::humantime::format_rfc3339_millis;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::rule::Rule;
use crate::consume::Instance;
use crate::message::SCHEDULED_AT;
use crate::store::{self, Content, Draft, Due, Firing, Schedule};
use crate::throttle::Throttle;
use crate::time::Micros;
use crate::{Error, Headers};

/// How soon a change by another instance is noticed.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// How soon to look again at a schedule that another instance was firing.
const TAKEN_SLEEP: Duration = Duration::from_millis(50);
const TICKS_PER_TRANSACTION: usize = 256;

#[derive(Debug)]
pub(crate) struct Ticker {
    instance: Arc<Instance>,
    /// `None` until the first schedule starts the loop.
    names: Mutex<Option<BTreeSet<String>>>,
    added: Notify,
    shutdown: CancellationToken,
    tasks: TaskTracker,
    unreadable_log: Throttle,
}

impl Ticker {
    pub(crate) fn new(
        instance: Arc<Instance>,
        shutdown: CancellationToken,
        tasks: TaskTracker,
    ) -> Arc<Self> {
        let (names, added, unreadable_log) = Default::default();
        Arc::new(Self { instance, names, added, shutdown, tasks, unreadable_log })
    }

    pub(super) async fn add(self: Arc<Self>, schedule: Schedule, rule: &Rule) -> Result<(), Error> {
        if self.shutdown.is_cancelled() {
            return Err(Error::ShutDown);
        }
        self.instance.store.register(&schedule, &|time| rule.next_after(time)).await?;
        let mut names = self.names.lock();
        if names.is_none() {
            self.tasks.spawn(self.shutdown.clone().run_until_cancelled_owned(self.clone().run()));
        }
        names.get_or_insert_default().insert(schedule.name);
        self.added.notify_one();
        Ok(())
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<bool, Error> {
        crate::limits::check_name("schedule name", name)?;
        let removed = self.instance.store.unschedule(name).await?;
        self.names.lock().as_mut().map(|names| names.remove(name));
        Ok(removed)
    }

    async fn run(self: Arc<Self>) {
        let runner = self.instance.monitor.runner("cron", "");
        loop {
            if let Some(sleep) = runner.attempt(self.run_once()).await {
                let _ = tokio::time::timeout(sleep, self.added.notified()).await;
            }
        }
    }

    /// Fires what is due, and returns how long to sleep. One schedule's error stops no other.
    async fn run_once(&self) -> store::Result<Duration> {
        let Instance { store, outbox, .. } = &*self.instance;
        let names: Vec<String> = self.names.lock().iter().flatten().cloned().collect();
        let mut sleep = Ok(LONGEST_SLEEP);
        for (name, mut wait) in store.next_ticks(&names).await? {
            if wait.is_zero() {
                let decide = |schedule: &Schedule, first, now| self.decide(schedule, first, now);
                match store.fire(&name, decide).await {
                    Ok(Some(topic)) => {
                        if let Some(channel) = outbox.channels.get(&*topic) {
                            channel.new.hurry();
                        }
                    }
                    Ok(None) => wait = TAKEN_SLEEP,
                    Err(error) => sleep = Err(error),
                }
            }
            sleep = sleep.map(|sleep| sleep.min(wait));
        }
        sleep
    }

    /// By the stored rule, which in a rolling deploy may be another version's.
    fn decide(&self, schedule: &Schedule, first: Micros, now: Micros) -> Option<Firing> {
        let rule = Rule::parse(&schedule.rule, &schedule.zone).inspect_err(|error| {
            if let Some(repeats) = self.unreadable_log.admit() {
                tracing::warn!(schedule = schedule.name, %error, repeats, "left for another instance");
            }
        });
        let rule = rule.ok()?;
        let mut ticks = rule.due(first, now, schedule.catch_up as usize);
        let next = ticks.get(TICKS_PER_TRANSACTION).copied().or_else(|| rule.next_after(now));
        ticks.truncate(TICKS_PER_TRANSACTION);
        let draft = |tick: &Micros| {
            let headers = Headers::from([(
                SCHEDULED_AT.into(),
                format_rfc3339_millis(tick.to_system()).to_string(),
            )]);
            let content = Content {
                payload: schedule.payload.clone(),
                headers: serde_json::to_string(&headers).ok(),
                ..Content::default()
            };
            Draft { content, due: Due::At(*tick), ..Draft::default() }
        };
        Some(Firing {
            drafts: ticks.iter().map(draft).collect(),
            last: ticks.last().copied(),
            next,
        })
    }
}
