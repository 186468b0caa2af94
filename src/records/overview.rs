//! The queue as a whole.

use std::fmt;
use std::iter::Sum;
use std::ops::Add;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::{LimitsInForce, RateLimit, seconds};

/// A count that stops at a cap, so that it is quick on any table. It prints as `100000+` then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Count {
    /// The count, or the least that it is.
    pub value: u64,
    /// Counting stopped, so there may be more.
    pub capped: bool,
}

impl Add for Count {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value.saturating_add(other.value), capped: self.capped || other.capped }
    }
}

impl Sum for Count {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), Add::add)
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}{}", self.value, if self.capped { "+" } else { "" }))
    }
}

/// How one group of one topic stands. Messages not yet given to their groups count in each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GroupStats {
    /// The topic's name.
    pub topic: String,
    /// `None` for messages that wait for a topic's first group, or its first beside those of patterns.
    pub group: Option<String>,
    /// The pattern that keeps the group on this topic.
    pub pattern: Option<String>,
    /// It is being given retained messages, and its ordered messages wait for that.
    pub backfilling: bool,
    /// Due, and waiting for a handler.
    pub ready: Count,
    /// Not due yet: delayed, or waiting for a retry.
    pub delayed: Count,
    /// Claimed by an instance.
    pub running: Count,
    /// Waiting for an earlier message of their ordering key.
    pub blocked: Count,
    /// Dead letters.
    pub dead: Count,
    /// Those of the dead whose dead-letter callback has failed for the last time.
    pub callbacks_given_up: Count,
    /// Those of the ready that are in no group yet, so that each group of the topic counts them.
    pub shared_ready: u64,
    /// Likewise, those of the delayed.
    pub shared_delayed: u64,
    /// The age of the oldest pending or running message, from when it first fell due.
    ///
    /// Only the first 100 to 2,000 in each state are looked at, so it can be too low.
    #[serde(rename = "oldest_seconds", serialize_with = "seconds::serialize_optional")]
    pub oldest: Option<Duration>,
    /// Live instances that run the group.
    pub instances: u64,
    /// The group itself is paused.
    pub paused: bool,
    /// The whole topic is paused.
    pub topic_paused: bool,
    /// The rate limit in force.
    pub rate_limit: Option<RateLimit>,
    /// The global concurrency in force.
    pub global_concurrency: Option<u32>,
    /// Those two limits, with who set each.
    pub group_limits: LimitsInForce,
    /// The limits of each tenant that has none of its own.
    pub tenant_limits: LimitsInForce,
    /// The tenants that are paused and have messages waiting.
    pub paused_tenants: Count,
    /// Messages done in the last hour. Approximate.
    pub done_last_hour: u64,
    /// Runs that failed in the last hour. Approximate.
    pub failed_last_hour: u64,
}

impl GroupStats {
    /// Everything that keeps its messages from being handled, in words such as `paused`.
    pub fn hindrances(&self) -> impl Iterator<Item = &'static str> + use<> {
        let all = [
            (self.topic_paused, "topic paused"),
            (self.paused, "paused"),
            (self.backfilling, "backfilling"),
            (self.group.is_none(), "not consumed"),
            (self.group.is_some() && self.instances == 0, "no instance"),
        ];
        all.into_iter().filter_map(|(applies, words)| applies.then_some(words))
    }

    /// Each of its limits in words, such as `100 per 1s` and `each tenant 5 at once`.
    pub fn limits(&self) -> impl Iterator<Item = String> + use<> {
        let tenants = self.tenant_limits.words().map(|limit| format!("each tenant {limit}"));
        self.group_limits.words().chain(tenants)
    }
}

/// A group that joins every topic whose name matches a pattern.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PatternInfo {
    /// Such as `order.*`.
    pub pattern: String,
    /// The name of its group on each topic.
    pub group: String,
    /// It counts as an ordinary group, so its topics keep no backlog for another.
    pub takes_backlog: bool,
    /// The topics that it has joined so far.
    pub topics: Vec<String>,
}

/// A schedule that sends messages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ScheduleInfo {
    /// Its name.
    pub name: String,
    /// The topic that it sends to.
    pub topic: String,
    /// A cron expression, or an interval such as `every 5m`.
    pub rule: String,
    /// The time zone of the rule.
    pub zone: String,
    /// How many missed ticks it sends after downtime.
    pub catch_up: u32,
    /// The last tick that it sent.
    #[serde(with = "humantime_serde")]
    pub last_at: Option<SystemTime>,
    /// Its next tick, if it has one.
    #[serde(with = "humantime_serde")]
    pub next_at: Option<SystemTime>,
    /// That tick is over a minute past.
    pub overdue: bool,
    /// The ticks that it has skipped since its last message, because that was unfinished.
    pub skipped: u64,
    /// The live instances that have registered it. With none, it sends nothing.
    pub instances: u64,
}

/// What happened in one minute. Approximate, since instances report with their heartbeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Minute {
    /// When the minute began.
    #[serde(with = "humantime_serde")]
    pub at: SystemTime,
    /// Messages done.
    pub done: u64,
    /// Runs that failed.
    pub failed: u64,
    /// The longest time from a message's due time to its handler.
    #[serde(rename = "lag_seconds", serialize_with = "seconds::serialize")]
    pub lag: Duration,
}

/// A process that consumes, or did within the last hour and has not shut down cleanly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InstanceInfo {
    /// Random, in hexadecimal, and new with each start.
    pub id: String,
    /// Its host name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// Its first heartbeat.
    #[serde(with = "humantime_serde")]
    pub started_at: SystemTime,
    /// When its last heartbeat runs out.
    #[serde(with = "humantime_serde")]
    pub expires_at: SystemTime,
    /// Its heartbeat has not run out.
    pub live: bool,
    /// The topic and group of each of its subscriptions.
    pub subscriptions: Vec<(String, String)>,
}

/// One result of [`doctor`](crate::admin::doctor).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// `server`, `durability`, `privileges`, `schema`, `topics`, `groups`, `callbacks`, `schedules` or `broker`.
    pub check: &'static str,
    /// How bad it is.
    pub level: Level,
    /// What was found, and the cure.
    pub text: String,
}

/// How bad a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Level {
    /// Nothing is wrong.
    Ok,
    /// The queue runs, but this needs a look.
    Warning,
    /// The queue cannot run.
    Error,
}
