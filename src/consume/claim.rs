//! Step 3 of a message's path: a subscription claims it, with a whole batch, whenever it has room.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::claimed::Batch;
use super::consumer::Consumer;
use super::plan::Plan;
use super::rules::pick::{Limited, Source, pick};
use super::rules::prefetch;
use super::run::start_calls;
use super::slots::Seat;
use super::subscription::Subscription;
use super::suspects::Containment;
use crate::Priority;
use crate::runner::Task;
use crate::store::{self, Claimed, Settings, State};
use crate::wake::{BATCH_BYTES, BATCH_ROWS, Sizer, Watch, sleep_until_any};

const PAUSE_POLL: Duration = Duration::from_millis(500);
/// How soon to look again while another subscription's suspect is in the way.
const SUSPECT_POLL: Duration = Duration::from_millis(10);
/// This many sends in one claim show that they come faster than claims can be made.
const STREAM: usize = 3;
/// The longest pause between claims while such a stream lasts.
const LONGEST_BREATHER: Duration = Duration::from_millis(20);

pub(super) async fn run(consumer: Arc<Consumer>) {
    let Subscription { instance, group, stopped, .. } = &*consumer.subscription;
    let runner = instance.monitor.runner("claim", group.to_string());
    let mut claimer = Claimer { consumer: &consumer, sizer: Sizer::default(), limited: None };
    while !stopped.is_cancelled() {
        runner.round(&mut claimer).await;
    }
    consumer.release_buffer(true);
}

struct Claimer<'a> {
    consumer: &'a Arc<Consumer>,
    sizer: Sizer,
    limited: Option<Limited>,
}

enum Next {
    Claim(Source),
    /// Until the loop is woken, or at most until this time.
    Wait(Option<Instant>),
}

impl Task for Claimer<'_> {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let seat = self.consumer.seat.as_ref();
        self.claim_next().await.inspect_err(|_| seat.into_iter().for_each(Seat::give_back))
    }

    async fn wait(&mut self) {
        let Subscription { topic, lanes, stopped, .. } = &*self.consumer.subscription;
        loop {
            let (woken, arrived) = (lanes.claimer.notified(), topic.arrivals.notified());
            self.tend_buffer();
            let Next::Wait(alarm) = self.next(&self.consumer.subscription.plan()) else { return };
            self.consumer.seat.iter().for_each(Seat::give_back);
            tokio::select! {
                () = stopped.cancelled() => return,
                () = woken => {}
                () = arrived, if topic.direct() == Some(lanes.id) => {}
                () = sleep_until_any([alarm]) => {}
            }
        }
    }
}

impl Claimer<'_> {
    async fn claim_next(&mut self) -> store::Result<()> {
        let Consumer { subscription, shared, .. } = &**self.consumer;
        if !subscription.wait_until_alive().await {
            return Ok(());
        }
        let (plan, Subscription { topic, lanes, .. }) = (subscription.plan(), &**subscription);
        self.tend_buffer();
        let Next::Claim(source) = self.next(&plan) else { return Ok(()) };
        let (watch, containment) = match source {
            Source::Handoff => return self.claim_offers(&plan).await,
            Source::Queued(level) => return self.claim(&plan, &lanes.queued[level], None).await,
            Source::Ready(level) => return self.claim(&plan, &lanes.ready[level], None).await,
            Source::New(level) => return self.claim(&plan, &topic.new[level], None).await,
            Source::Suspect => (&lanes.suspect, shared.suspects.contain()),
            Source::Isolated => {
                self.consumer.release_buffer(true);
                let isolation = subscription.stopped.run_until_cancelled(shared.suspects.isolate());
                (&lanes.isolated, isolation.await.flatten())
            }
        };
        if containment.is_some() { self.claim(&plan, watch, containment).await } else { Ok(()) }
    }

    /// Gives back the claimed messages that have waited too long, and starts those that can.
    fn tend_buffer(&self) {
        self.consumer.release_buffer(false);
        start_calls(self.consumer);
    }

    /// Decides whether there is room for a claim, and from where. It does no I/O.
    fn next(&mut self, plan: &Plan) -> Next {
        let Consumer { subscription, shared, buffer, .. } = &**self.consumer;
        let (Subscription { topic, lanes, freed, .. }, now) = (&**subscription, Instant::now());
        self.consumer.seat.iter().for_each(Seat::reserve);
        let (room, alarm) = (self.consumer.room(plan), buffer.lock().alarm(plan, now));
        let earliest = |times: &[Option<Instant>]| {
            Next::Wait(times.iter().chain([&alarm]).flatten().min().copied())
        };
        let Settings { fair, limits, .. } = lanes.settings();
        self.limited
            .take_if(|limited| !limited.holds(limits.group, room.idle, freed.load(Relaxed), now));
        if shared.suspects.try_admit().is_none() {
            return earliest(&[Some(now + SUSPECT_POLL)]);
        }
        // Until the first scan, a hand-off could overtake a backlog.
        let in_lanes = || lanes.ready.0.iter().chain(&topic.new.0);
        if room.total == 0 || self.limited.is_some() || !in_lanes().all(|watch| watch.is_known()) {
            return earliest(&[self.limited.map(|limited| limited.until)]);
        }

        let direct = topic.direct() == Some(lanes.id);
        let new = topic.new.0.iter().filter(|_| direct);
        let ready = lanes.ready.0.iter().filter(|_| !fair).chain(&lanes.queued.0);
        let ours = ready.chain(new).chain([&lanes.suspect, &lanes.isolated]);
        let timer = ours.filter_map(|watch| watch.timer()).min();
        let mut due = subscription.due();
        let has_suspects = due.suspect || due.isolated;
        due.isolated = due.isolated && shared.suspects.may_isolate();
        due.suspect = due.suspect && shared.suspects.may_contain();
        match pick(&due) {
            Some(source) => Next::Claim(source),
            None => earliest(&[timer, has_suspects.then(|| now + SUSPECT_POLL)]),
        }
    }

    /// How many messages one claim may take.
    fn room(&self, plan: &Plan) -> usize {
        self.consumer.room(plan).total.min(BATCH_ROWS)
    }

    async fn claim(
        &mut self,
        plan: &Plan,
        watch: &Watch,
        containment: Option<Containment>,
    ) -> store::Result<()> {
        let Consumer { subscription, shared, pacing, .. } = &**self.consumer;
        let Subscription { topic, instance, freed, stopped, .. } = &**subscription;
        let turn = (topic.claims.acquire().await, shared.claims.acquire().await);
        // Only now, since handlers may have finished during the wait.
        let room = if containment.is_some() { 1 } else { self.room(plan) };
        let wanted = room > 0 && !stopped.is_cancelled();
        let Some(pass) = watch.pass().filter(|_| wanted) else { return Ok(()) };
        let (token, asked) = (instance.token(), Instant::now());
        let (window, mut by) =
            (self.sizer.window(pass.from, room), self.consumer.claimant(plan, &token));
        if matches!(watch.lane.state, State::Queued(_)) {
            by.freed = subscription.take_freed_tenants();
        }
        freed.store(false, Relaxed);
        let claimed = instance.store.claim(&watch.lane, window, &by).await;
        drop(turn);
        let (rows, progress) = match claimed.inspect_err(|_| self.sizer.learn(None))? {
            Claimed::Won(rows, progress) => (rows, progress),
            Claimed::Limited { wait, reported } => {
                pacing.delivered(if reported { &by.limits.started } else { &[] });
                subscription.freed_tenants.lock().extend(by.freed);
                self.limited = Some(Limited {
                    until: Instant::now() + wait,
                    limits: by.settings.limits.group,
                    idle: by.limits.idle,
                });
                return Ok(());
            }
            Claimed::Refused => {
                drop((pass, containment, token));
                return wait_while_paused(self.consumer).await;
            }
        };
        self.sizer.learn(Some(&progress));
        pass.finish(&progress);
        pacing.delivered(&by.limits.started);
        if rows.is_empty() {
            // An expired backlog keeps claims busy without a call, and must not hold a pattern's slots.
            self.consumer.seat.iter().for_each(Seat::give_back);
            if progress.crowded && progress.more.is_some() {
                sleep(prefetch::after_lost_race(asked.elapsed(), fastrand::f64())).await;
            }
        } else {
            pacing.time_claim(asked.elapsed());
        }
        match (watch.lane.state, progress.more) {
            (State::New(Priority::Normal), Some(_)) => topic.channel.clear(),
            (State::New(Priority::Normal), None) => {
                topic.channel.forget(rows.iter().map(|row| row.id.id))
            }
            _ => {}
        }
        let of_group = by.settings.limits.group.rate.map(|_| by.limits.starts_within);
        let within =
            rows.first().and_then(|row| row.start_within.into_iter().chain(of_group).min());
        let permit = within.map(|within| pacing.permit(by.token, asked + within));
        let streams = watch.lane.state.is_new() && progress.more.is_none() && rows.len() >= STREAM;
        self.consumer.accept(
            rows,
            (asked, progress.now),
            &Batch::new(subscription, Some(token), false, containment),
            permit,
        );
        if streams {
            self.breathe(asked).await;
        }
        Ok(())
    }

    /// Claims by id what this instance's commits have left in the channel.
    async fn claim_offers(&self, plan: &Plan) -> store::Result<()> {
        let (subscription, room) = (&self.consumer.subscription, self.room(plan));
        let Subscription { topic, instance, .. } = &**subscription;
        let (offers, new) = (topic.channel.take(room, BATCH_BYTES), &topic.new[Priority::Normal]);
        let (offered, emptied, mut won) = (offers.len(), topic.channel.is_empty(), 0);
        let sends = offers.chunk_by(|a, b| a.nonce == b.nonce).count();
        let (token, asked) = (instance.token(), Instant::now());
        let by = self.consumer.claimant(plan, &token);
        // Only a claim from the lane checks a limit.
        if !by.settings.limits.group.any() && !by.settings.fair {
            let claimed = instance.store.claim_offers(offers, &by).await;
            let (rows, now) = claimed.inspect_err(|_| new.nudge(Duration::ZERO))?;
            won = rows.len();
            self.consumer.accept(
                rows,
                (asked, now),
                &Batch::new(subscription, Some(token), false, None),
                None,
            );
        }
        // Another instance may have been quicker, or the topic may have a new group. The lane will tell.
        if won < offered {
            new.nudge(Duration::ZERO)
        } else {
            new.hurry()
        }
        if sends >= STREAM && emptied && offered < room {
            self.breathe(asked).await;
        }
        Ok(())
    }

    /// Lets a stream of new messages gather, so that claims take no more than a third of the time.
    /// Each is a commit, and back to back they would slow the senders.
    async fn breathe(&self, asked: Instant) {
        start_calls(self.consumer);
        let pause = (asked.elapsed() * 2).min(LONGEST_BREATHER);
        self.consumer.subscription.topic.channel.expect_stream(pause * 3);
        sleep(pause).await;
    }
}

/// Finds out why a claim was refused, and stays here for as long as the group may not claim.
pub(super) async fn wait_while_paused(consumer: &Consumer) -> store::Result<()> {
    let Subscription { topic, instance, group: ours, stopped, .. } = &*consumer.subscription;
    loop {
        let groups = instance.store.groups(&ours.topic).await?;
        topic.set_groups(&groups);
        if groups.iter().any(|it| it.id == ours.id && it.name == *ours.name && !it.paused) {
            return Ok(());
        }
        consumer.release_buffer(true);
        topic.channel.clear();
        if timeout(PAUSE_POLL, stopped.cancelled()).await.is_ok() {
            return Ok(());
        }
    }
}
