//! The builder that `Queue::schedule` returns.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::rule::{Rule, refusal};
use super::{Scheduler, advice};
use crate::limits::MILLISECOND;
use crate::limits::{KEY_BYTES, check_bytes, check_count, check_duration, check_name};
use crate::store::cron::{Lookup, Schedule, TickOptions};
use crate::time::Micros;
use crate::{Encode, Error, Priority, Topic};

const MOST_CATCH_UP: usize = 10_000;
/// A catch-up holds a copy of the payload and the headers for each tick.
const PAYLOAD_BYTES: usize = 16 << 10;

/// What to send for the ticks that were missed while no instance ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CatchUp {
    /// Nothing.
    None,
    /// One message, for the latest.
    #[default]
    One,
    /// One for each of the latest so many, of at most 10,000.
    UpTo(u32),
}

/// A schedule's options. Say when it ticks with `cron` or `every`, and await that.
///
/// ```no_run
/// # use reliable_mq::{CatchUp, Error, Queue, Topic};
/// # async fn start(queue: &Queue) -> Result<(), Error> {
/// const REPORT: Topic<()> = Topic::new("report");
///
/// let nightly = queue.schedule("nightly", &REPORT, &()).catch_up(CatchUp::UpTo(7));
/// nightly.cron("30 2 * * *", "Europe/Berlin").await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// [`Error::InvalidInput`] for a bad name, rule or zone, a rule that never ticks, a payload or headers
/// over 16 KiB, or a second database without [`on_each_shard`](Self::on_each_shard).
/// [`Error::ShutDown`] once the queue is.
#[must_use = "nothing is scheduled until `.cron(...)` or `.every(...)` is awaited"]
pub struct ScheduleBuilder {
    scheduler: Arc<Scheduler>,
    name: String,
    topic: String,
    payload: Result<Vec<u8>, crate::CodecError>,
    catch_up: CatchUp,
    options: TickOptions,
    on_each_shard: bool,
}

impl ScheduleBuilder {
    pub(crate) fn new<T: Encode>(
        scheduler: Arc<Scheduler>,
        name: String,
        topic: &Topic<T>,
        payload: &T,
    ) -> Self {
        Self {
            scheduler,
            name,
            topic: topic.name().into(),
            payload: payload.to_payload(),
            catch_up: CatchUp::One,
            options: TickOptions::default(),
            on_each_shard: false,
        }
    }

    /// What to send after downtime. The default is one message.
    pub fn catch_up(self, catch_up: CatchUp) -> Self {
        Self { catch_up, ..self }
    }

    /// Sends nothing at a tick while the schedule's last message is pending or running in any group.
    pub fn skip_if_unfinished(mut self) -> Self {
        self.options.skip_if_unfinished = true;
        self
    }

    /// Closes a message unhandled if it has not started this long after its tick.
    pub fn expires_in(mut self, lifetime: Duration) -> Self {
        self.options.lifetime = Some(lifetime);
        self
    }

    /// The priority of each message.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority;
        self
    }

    /// The tenant of each message, in 1 to 255 bytes.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.options.tenant = Some(tenant.into());
        self
    }

    /// Sets a header of each message.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.headers.insert(name.into(), value.into());
        self
    }

    /// Lets each shard or database that registers the schedule tick by itself.
    ///
    /// Without this, only one of [several databases](crate::guide::databases) accepts it, and on
    /// [Vitess](crate::guide::vitess) only the first shard.
    pub fn on_each_shard(self) -> Self {
        Self { on_each_shard: true, ..self }
    }

    /// Ticks on a cron expression of five fields, or six with seconds first, in a named time zone.
    ///
    /// Monday is weekday 1. An expression with `?` must name its weekdays, since Quartz counts otherwise.
    pub async fn cron(self, expression: &str, zone: &str) -> Result<(), Error> {
        self.register(expression.trim().into(), zone.into()).await
    }

    /// Ticks at a fixed interval of 100 ms or more, on its multiples since 1970 in UTC.
    pub async fn every(self, interval: Duration) -> Result<(), Error> {
        self.register(Rule::text_of_interval(interval), "UTC".into()).await
    }

    async fn register(self, text: String, zone: String) -> Result<(), Error> {
        check_name("schedule name", &self.name)?;
        check_name("topic name", &self.topic)?;
        let payload = self.payload.map_err(crate::payload::unencodable)?;
        check_bytes("payload of a schedule", payload.len(), 0..=PAYLOAD_BYTES)?;
        let catch_up = match self.catch_up {
            CatchUp::None => 0,
            CatchUp::One => 1,
            CatchUp::UpTo(most) => most,
        };
        check_count("the catch-up", catch_up as usize, 0..=MOST_CATCH_UP)?;
        let options = self.options;
        check_options(&options, catch_up)?;
        let rule = Rule::parse(&text, &zone)?;
        if rule.next_after(Micros::from_system(SystemTime::now()).unwrap_or_default()).is_none() {
            return Err(Error::invalid(format!("the schedule {text:?} never ticks")));
        }
        let schedule = Schedule {
            name: self.name,
            topic: self.topic,
            payload,
            rule: text,
            zone,
            catch_up,
            options,
        };
        if let Some(objection) = advice::objection(&schedule.rule, &schedule.zone) {
            refuse_unless_stored(&self.scheduler, &schedule, &objection).await?;
        }
        if !self.on_each_shard {
            self.scheduler.keep_to_one_database(&schedule.name)?;
        }
        self.scheduler.add(schedule, rule).await
    }
}

fn check_options(options: &TickOptions, catch_up: u32) -> Result<(), Error> {
    let headers = serde_json::to_string(&options.headers).unwrap_or_default();
    check_bytes("JSON of a schedule's headers", headers.len(), 0..=PAYLOAD_BYTES)?;
    check_bytes("tenant", options.tenant.as_ref().map_or(1, String::len), 1..=KEY_BYTES)?;
    check_duration("the lifetime", options.lifetime.unwrap_or(MILLISECOND), MILLISECOND)?;
    if options.skip_if_unfinished && catch_up > 1 {
        return Err(Error::invalid(
            "`skip_if_unfinished` allows one message at a time, so it cannot catch up on several",
        ));
    }
    Ok(())
}

/// A rule that an earlier release stored keeps its meaning, since an upgrade must not stop a schedule.
async fn refuse_unless_stored(
    scheduler: &Scheduler,
    Schedule { name, rule, zone, .. }: &Schedule,
    objection: &str,
) -> Result<(), Error> {
    let found = scheduler.registry.instance.store.find_schedules([&**name]).await?;
    let stored = found.get(name).and_then(Lookup::stored);
    if !stored.is_some_and(|stored| stored.rule == *rule && stored.zone == *zone) {
        return Err(refusal(rule, objection));
    }
    tracing::warn!(schedule = ?name, ?objection, "this rule is accepted only because it is stored already");
    Ok(())
}

impl fmt::Debug for ScheduleBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScheduleBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
