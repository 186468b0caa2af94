//! A running subscription: its buffer between claims and calls, and its ending.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::buffer::{Buffer, Buffered, PATIENCE};
use super::calls::Calls;
use super::claimed::{Batch, Claim};
use super::pacing::{Pacing, Permit};
use super::plan::Plan;
use super::rules::policy::Ending;
use super::rules::prefetch::{self, Load, Pace, Room};
use super::settle::Settler;
use super::slots::Seat;
use super::subscription::{Subscription, Successors};
use super::suspects::{Admission, Containment, Suspects};
use super::unsettled::Unsettled;
use crate::Failure;
use crate::budget::Budget;
use crate::failure::Kind;
use crate::instance::{Instance, Token};
use crate::store::{Claimant, LimitRequest, Row, Spares, Stray, WORK_CONNECTIONS};
use crate::time::Micros;

/// After the grace period, how long an ending waits for the database.
const SETTLE_GRACE: Duration = Duration::from_secs(5);
/// How long a task may wait for its runtime.
const SCHEDULING: Duration = Duration::from_millis(10);

/// What all consumers of one instance share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) settler: Settler,
    pub(crate) calls: Calls,
    pub(super) suspects: Suspects,
    /// The bytes that are claimed and not yet started.
    pub(super) ahead: Arc<Budget>,
    /// Held during a claim from a lane. Otherwise the claims of many topics would all wait for a
    /// connection ahead of a settle or a new subscription.
    pub(super) claims: Semaphore,
}

impl Shared {
    pub(super) fn new(instance: &Arc<Instance>) -> Arc<Self> {
        let (settler, ahead) =
            (Settler::new(instance.clone()), Budget::new(instance.config.channel_bytes));
        let (suspects, claims) = (Suspects::new(), Semaphore::new(WORK_CONNECTIONS));
        Arc::new(Self { settler, calls: Calls::default(), suspects, ahead, claims })
    }

    /// Fails the messages of calls that block their thread past their timeout. Returns how many such
    /// calls have still not returned.
    pub(crate) fn abandon_blocked(&self, outages: u64) -> usize {
        let blocked = self.calls.take_blocked();
        let count = blocked.len();
        for (timeout, claims) in blocked {
            let reason = format!("timed out after {timeout:?}, and still blocks its thread");
            let failure = || Failure::new(Kind::Timeout, reason.clone());
            claims.into_iter().for_each(|it| {
                self.settler.submit(Unsettled::failed(it, failure(), outages), true)
            });
        }
        count
    }
}

#[derive(Debug)]
pub(crate) struct Consumer {
    pub(crate) subscription: Arc<Subscription>,
    pub(super) shared: Arc<Shared>,
    pub(super) buffer: Mutex<Buffer>,
    pub(super) spares: Arc<Spares>,
    pub(super) pacing: Arc<Pacing>,
    /// A pattern's subscriptions share their concurrency.
    pub(super) seat: Option<Seat>,
}

/// The messages of one call, and its right to run.
pub(super) type ReadyCall = (Arc<Plan>, Vec<Buffered>, Option<Admission>);

impl Consumer {
    pub(super) fn new(subscription: Subscription, shared: Arc<Shared>) -> Arc<Self> {
        let (buffer, spares, pacing) = (Mutex::default(), Spares::new(), Arc::default());
        let slots = subscription.plan().slots.clone();
        let seat = slots.map(|slots| slots.seat(subscription.lanes.claimer.clone()));
        Arc::new(Self {
            subscription: Arc::new(subscription),
            seat,
            shared,
            buffer,
            spares,
            pacing,
        })
    }

    fn out_of_bytes(&self, buffer: &Buffer) -> bool {
        let budget = self.subscription.instance.config.channel_bytes;
        prefetch::out_of_bytes(buffer.bytes, self.shared.ahead.left(), budget)
    }

    pub(super) fn room(&self, plan: &Plan) -> Room {
        let buffer = self.buffer.lock();
        let load = Load {
            concurrency: self
                .seat
                .as_ref()
                .map_or(plan.concurrency, |it| buffer.running + it.reserved()),
            batch_size: plan.batch_size,
            running: buffer.running,
            buffered: buffer.messages.len(),
            out_of_bytes: self.out_of_bytes(&buffer),
            unsettled: self.subscription.unsettled.load(Relaxed),
        };
        prefetch::room(buffer.pace, load)
    }

    pub(super) fn claimant(&self, plan: &Plan, token: &Token) -> Claimant {
        let (mean, buffered) = {
            let buffer = self.buffer.lock();
            (buffer.pace.quick(), buffer.messages.len() as u32)
        };
        // Twice the time that claims and calls have been taking.
        let latency = self.pacing.latency() * 2;
        let each_start = (mean.unwrap_or_default() * 2)
            .div_f64(plan.concurrency as f64 * plan.batch_size as f64);
        let limits = LimitRequest {
            idle: self.room(plan).idle,
            first_start: plan.batch_wait + latency + each_start * buffered + SCHEDULING,
            each_start,
            starts_within: plan.batch_wait + PATIENCE + PATIENCE.max(latency),
            started: self.pacing.reports(),
        };
        Claimant {
            settles_soon: mean.is_some() && self.settles_at_once(plan),
            limits,
            ..self.subscription.claimant(self.subscription.lanes.settings(), token)
        }
    }

    /// Whether a message goes straight to its call, and from there to a shared settle.
    fn settles_at_once(&self, plan: &Plan) -> bool {
        plan.batch_wait <= PATIENCE && !plan.runs && !self.spares.were_asked_for()
    }

    /// Buffers claimed rows. The database's clock read `now` at some moment after `asked`.
    pub(super) fn accept(
        &self,
        rows: Vec<Row>,
        (asked, now): (Instant, Micros),
        batch: &Arc<Batch>,
        permit: Option<Arc<Permit>>,
    ) {
        let (claimed_at, mut buffer) = (Instant::now(), self.buffer.lock());
        for row in rows {
            buffer.push(Buffered {
                claim: batch.claim(&row),
                _spent: self.shared.ahead.spend(row.content.bytes()),
                deadline: row.expires_at.and_then(|at| asked.checked_add(at.since(now))),
                lag: now.since(row.execute_at.max(row.created_at)),
                permit: permit.clone(),
                claimed_at,
                row,
            });
        }
        let held = buffer.take_held(claimed_at);
        drop(buffer);
        self.release(held);
    }

    /// Takes the messages for one call, if a call may start now.
    pub(super) fn next_call(&self) -> Option<ReadyCall> {
        let (plan, mut buffer) = (self.subscription.plan(), self.buffer.lock());
        let count = buffer.next_call(&plan, self.out_of_bytes(&buffer), Instant::now())?;
        if self.subscription.stopped.is_cancelled() {
            return None;
        }
        let containment = buffer.messages.front()?.claim.batch.containment.as_ref();
        let admission = match containment.is_some_and(Containment::is_isolation) {
            true => None,
            false => Some(self.shared.suspects.try_admit()?),
        };
        if !self.seat.as_ref().is_none_or(Seat::start) {
            return None;
        }
        buffer.running += 1;
        Some((plan, buffer.take(count), admission))
    }

    pub(super) fn settle(&self, mut unsettled: Unsettled) {
        unsettled.settles_at_once =
            unsettled.claim.ordered && self.settles_at_once(&self.subscription.plan());
        let (held, last) = {
            let mut buffer = self.buffer.lock();
            // A pattern's subscriptions need a seat for each claim, and none claims beside an isolated message.
            let may_claim = self.seat.is_none() && self.shared.suspects.try_admit().is_some();
            unsettled.claims_ahead = may_claim && buffer.pace.quick().is_some();
            let held = unsettled.hold().map(|delay| buffer.hold(&unsettled.claim.tenant, delay));
            (held.unwrap_or_default(), buffer.messages.is_empty())
        };
        self.shared.settler.submit(unsettled, last);
        self.release(held);
    }

    fn release(&self, messages: Vec<Buffered>) {
        messages.into_iter().for_each(|it| self.settle(Unsettled::new(it.claim, Ending::Released)));
    }

    /// Buffers what settles have claimed. Gives back the buffered messages, if `all` or if they have
    /// waited too long.
    pub(super) fn release_buffer(&self, all: bool) {
        let claimed = std::mem::take(&mut *self.subscription.successors.lock());
        for Successors { rows, asked, now, token } in claimed {
            let batch = Batch::new(&self.subscription, Some(token), false, None);
            self.accept(rows, (asked, now), &batch, None);
        }
        self.seat.iter().filter(|_| all).for_each(Seat::give_back);
        let stale = self.buffer.lock().take_stale(&self.subscription.plan(), all, Instant::now());
        self.release(stale);
    }

    /// The outcome for a claim that nobody works on. `crashed` says that its owner is gone, and
    /// `row` describes the message to `on_failure`.
    pub(crate) fn recover(&self, stray: &Stray, crashed: bool, row: Option<&Row>) -> Unsettled {
        let mut claim = Claim::stray(&self.subscription, stray);
        claim.delivery = row.and_then(|row| super::unpack::delivery(&self.subscription, row));
        if crashed { Unsettled::crashed(claim) } else { Unsettled::new(claim, Ending::Released) }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.subscription.plan().timeout
    }

    pub(super) fn replace(&self, plan: Arc<Plan>) {
        *self.subscription.plan.write() = plan;
        self.buffer.lock().pace = Pace::default();
        self.subscription.freed.store(true, Relaxed);
        self.subscription.wake();
        self.subscription.lanes.callback.hurry();
    }

    /// Stops claiming, returns what has not started, lets handlers finish until the deadline,
    /// cancels the rest, and waits until all of it is written.
    pub(super) async fn end(self: Arc<Self>) {
        let Subscription { instance, group, stopped, cancelled, tasks, .. } = &*self.subscription;
        stopped.cancel();
        self.seat.iter().for_each(Seat::leave);
        self.release_buffer(true);
        tasks.close();
        if timeout(instance.config.shutdown_grace, tasks.wait()).await.is_ok() {
            return;
        }
        let (topic, group) = (&*group.topic, &*group.name);
        tracing::warn!(
            topic,
            group,
            "the shutdown grace is over, so running handlers are cancelled"
        );
        cancelled.cancel();
        if timeout(SETTLE_GRACE, tasks.wait()).await.is_err() {
            tracing::warn!(
                topic,
                group,
                "the subscription ended with messages unsettled; they will run again"
            );
        }
    }
}
