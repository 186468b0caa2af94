//! A subscription's claim loop: whenever there is room and due work, claim one batch.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::hold::Claim;
use super::sizer::{BATCH_BYTES, BATCH_ROWS, Sizer};
use super::subscription::Subscription;
use crate::Priority;
use crate::runner::Task;
use crate::store::{self, Claimed, GroupId, Kind, Limits};
use crate::watch::Watch;

const PAUSE_POLL: Duration = Duration::from_millis(500);
/// This many sends in one claim show that they come faster than claims can be made.
const STREAM: usize = 3;
const LONGEST_BREATHER: Duration = Duration::from_millis(20);

/// A limit allowed nothing, and what that claim had asked with.
#[derive(Clone, Copy)]
struct Limited {
    until: Instant,
    limits: Limits,
    idle: usize,
}

pub(super) async fn claim(subscription: Arc<Subscription>) {
    let runner = subscription.instance.monitor.runner("claim", subscription.group.to_string());
    let direct = subscription.feed.direct.subscribe();
    let mut task =
        Claims { subscription: &subscription, direct, sizer: Sizer::default(), limited: None };
    task.wait().await;
    while !subscription.stopped.is_cancelled() {
        runner.round(&mut task).await;
    }
    subscription.release_waiting(true);
}

struct Claims<'a> {
    subscription: &'a Arc<Subscription>,
    direct: watch::Receiver<Option<GroupId>>,
    sizer: Sizer,
    limited: Option<Limited>,
}

impl Task for Claims<'_> {
    type Error = store::Error;

    /// Claims from the source with the most urgent work.
    async fn run_once(&mut self) -> store::Result<()> {
        let subscription = self.subscription;
        let Subscription { feed, instance, ready, suspects, .. } = &**subscription;
        self.limited = None;
        subscription.release_waiting(false);
        if !subscription.wait_until_alive().await {
            return Ok(());
        }
        let room = subscription.room_for_claim().min(BATCH_ROWS);
        if room == 0 {
            return Ok(());
        }
        if suspects.due_from().is_some() {
            match instance.suspect.clone().try_acquire_owned() {
                Ok(permit) => return self.claim_lane(suspects, 1, Some(permit)).await,
                Err(_) => suspects.take().into_iter().for_each(|pass| pass.put_off()),
            }
        }
        let is_direct = *self.direct.borrow() == Some(subscription.group.id);
        for priority in Priority::HIGHEST_FIRST {
            let lanes = [Some(&ready[priority]), is_direct.then_some(&feed.channel.new[priority])];
            let due = lanes.into_iter().flatten().filter_map(|it| Some((it.due_from()?, it)));
            if let Some((_, oldest)) = due.min_by_key(|(from, _)| *from) {
                return self.claim_lane(oldest, room, None).await;
            }
            // After the lanes of its priority, so that it overtakes no backlog.
            if is_direct && priority == Priority::Normal && !feed.channel.is_empty() {
                return claim_channel(subscription, room).await;
            }
        }
        Ok(())
    }

    /// Starts and returns claimed messages until there is room and due work.
    async fn wait(&mut self) {
        let subscription = self.subscription;
        let feed = &subscription.feed;
        loop {
            let plan = subscription.plan();
            subscription.release_waiting(false);
            let room = subscription.room_for_claim();
            subscription.start_calls();
            let alarm = subscription.waiting.lock().alarm(&plan);
            let is_direct = *self.direct.borrow_and_update() == Some(subscription.group.id);
            let (limits, idle) = (plan.limits, subscription.waiting.lock().room(&plan).0);
            // A limit keeps a reserve from claims ahead, which an idle handler may have.
            let limited =
                self.limited.filter(|it| it.limits == limits && (it.idle > 0 || idle == 0));
            let work = async {
                // First, so that a hand-off cannot overtake a backlog that no scan has seen yet.
                subscription.ready.known().await;
                feed.channel.new.known().await;
                match limited.map(|limited| limited.until) {
                    Some(until) if limits.concurrency.is_some() => {
                        drop(timeout_at(until, subscription.freed.notified()).await)
                    }
                    Some(until) => sleep_until(until).await,
                    None => {}
                }
                tokio::select! {
                    () = subscription.ready.due() => {}
                    () = subscription.suspects.due() => {}
                    () = feed.channel.new.due(), if is_direct => {}
                    () = feed.channel.filled(), if is_direct => {}
                }
            };
            drop(plan);
            tokio::select! {
                biased;
                () = subscription.stopped.cancelled() => return,
                () = work, if room > 0 => return,
                () = subscription.room.notified() => {}
                _ = self.direct.changed() => {}
                () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
            }
        }
    }
}

impl Claims<'_> {
    async fn claim_lane(
        &mut self,
        watch: &Watch,
        room: usize,
        suspect: Option<OwnedSemaphorePermit>,
    ) -> store::Result<()> {
        let subscription = self.subscription;
        let Subscription { feed, instance, pacing, .. } = &**subscription;
        let Some(pass) = watch.take() else { return Ok(()) };
        let (ticket, asked) = (instance.ticket(), Instant::now());
        let (window, by) = (self.sizer.window(pass.from, room), subscription.claimant(&ticket));
        let claimed = instance.store.claim(&watch.lane, window, &by).await;
        match claimed.inspect_err(|_| self.sizer.learn(None))? {
            Claimed::Limited { wait, reported } => {
                pacing.delivered(if reported { &by.started } else { &[] });
                let until = Instant::now() + wait;
                self.limited = Some(Limited { until, limits: by.limits, idle: by.idle });
            }
            Claimed::Refused => {
                drop((pass, suspect, ticket));
                wait_while_paused(subscription).await?;
            }
            Claimed::Won(rows, progress) => {
                self.sizer.learn(Some(&progress));
                pass.finish(&progress);
                pacing.delivered(&by.started);
                *pacing.latency.lock() = asked.elapsed();
                match (watch.lane.kind, watch.lane.priority, progress.more) {
                    (Kind::New, Priority::Normal, Some(_)) => feed.channel.clear(),
                    (Kind::New, Priority::Normal, None) => {
                        feed.channel.forget(rows.iter().map(|row| row.id.id))
                    }
                    _ => {}
                }
                let rate = by.limits.rate.filter(|_| !rows.is_empty());
                let permit = rate.map(|_| pacing.permit(by.token, asked + by.starts_within));
                let claim = Claim::new(subscription, Some(ticket), false, suspect);
                let streams =
                    watch.lane.kind == Kind::New && progress.more.is_none() && rows.len() >= STREAM;
                subscription.accept(rows, (asked, progress.now), claim, permit);
                if streams {
                    breathe(subscription, asked).await;
                }
            }
        }
        Ok(())
    }
}

async fn claim_channel(subscription: &Arc<Subscription>, room: usize) -> store::Result<()> {
    let Subscription { feed, instance, .. } = &**subscription;
    let (offers, new) = (feed.channel.take(room, BATCH_BYTES), &feed.channel.new[Priority::Normal]);
    let (offered, emptied, mut won) = (offers.len(), feed.channel.is_empty(), 0);
    let sends = offers.chunk_by(|a, b| a.nonce == b.nonce).count();
    let (ticket, asked) = (instance.ticket(), Instant::now());
    let by = subscription.claimant(&ticket);
    // A limit is checked only by a pass.
    if !by.limits.any() {
        let (rows, now) =
            instance.store.claim_offers(offers, &by).await.inspect_err(|_| new.nudge())?;
        won = rows.len();
        let claim = Claim::new(subscription, Some(ticket), false, None);
        subscription.accept(rows, (asked, now), claim, None);
    }
    // Another instance may have been quicker, or the topic may have a new group. A pass finds out.
    if won < offered {
        new.nudge()
    } else {
        new.hurry()
    }
    if sends >= STREAM && emptied && offered < room {
        breathe(subscription, asked).await;
    }
    Ok(())
}

/// Lets a stream of new messages gather, so that claims take no more than a third of the time.
/// Each is a commit, and back to back they would slow the senders.
async fn breathe(subscription: &Arc<Subscription>, asked: Instant) {
    subscription.start_calls();
    let pause = (asked.elapsed() * 2).min(LONGEST_BREATHER);
    subscription.feed.channel.expect_stream(pause * 3);
    sleep(pause).await;
}

/// Finds out why a claim was refused, and stays here for as long as the group may not claim.
pub(super) async fn wait_while_paused(subscription: &Subscription) -> store::Result<()> {
    let Subscription { feed, instance, group: ours, .. } = subscription;
    loop {
        let groups = instance.store.groups(&feed.topic).await?;
        feed.set_groups(&groups.iter().map(|group| group.id).collect::<Vec<_>>());
        if groups.iter().any(|it| it.id == ours.id && it.name == *ours.name && !it.paused) {
            return Ok(());
        }
        subscription.release_waiting(true);
        feed.channel.clear();
        if timeout(PAUSE_POLL, subscription.stopped.cancelled()).await.is_ok() {
            return Ok(());
        }
    }
}
