//! A subscription's claim loop: whenever there is room and due work, claim one batch.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::hold::Claim;
use super::sizer::{BATCH_BYTES, BATCH_ROWS, Sizer};
use super::subscription::Subscription;
use crate::Priority;
use crate::store::{self, Claimant, Kind};
use crate::watch::Watch;

const PAUSE_POLL: Duration = Duration::from_millis(500);
/// This many sends in one claim show that they come faster than claims can be made.
const STREAM: usize = 3;
const LONGEST_BREATHER: Duration = Duration::from_millis(20);

/// A limit allowed nothing, and what that claim had asked with.
#[derive(Clone, Copy)]
struct Limited {
    until: Instant,
    by: Claimant,
}

pub(super) async fn claim(subscription: Arc<Subscription>) {
    let Subscription { feed, instance, .. } = &*subscription;
    let mut direct = feed.direct.subscribe();
    let mut sizer = Sizer::default();
    let mut limited: Option<Limited> = None;
    while !subscription.stopped.is_cancelled() {
        let plan = subscription.plan();
        subscription.release_waiting(false);
        let room = subscription.room_for_claim();
        subscription.start_calls();
        let alarm = subscription.waiting.lock().alarm(&plan);
        let is_direct = *direct.borrow_and_update() == Some(subscription.group);
        let (limits, idle) = (plan.limits, subscription.waiting.lock().room(&plan).0);
        // A limit keeps a reserve from claims ahead, which an idle handler may have.
        limited =
            limited.filter(|Limited { by, .. }| by.limits == limits && (by.idle > 0 || idle == 0));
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
            instance.alive().await;
        };
        drop(plan);
        tokio::select! {
            biased;
            () = subscription.stopped.cancelled() => {}
            () = work, if room > 0 => limited = claim_once(&subscription, is_direct, &mut sizer).await,
            () = subscription.room.notified() => {}
            _ = direct.changed() => {}
            () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
        }
    }
    subscription.release_waiting(true);
}

/// Claims from the source with the most urgent work.
async fn claim_once(
    subscription: &Arc<Subscription>,
    is_direct: bool,
    sizer: &mut Sizer,
) -> Option<Limited> {
    let Subscription { feed, instance, ready, suspects, .. } = &**subscription;
    let room = subscription.room_for_claim().min(BATCH_ROWS);
    if room == 0 {
        return None;
    }
    if suspects.due_from().is_some() {
        match instance.suspect.clone().try_acquire_owned() {
            Ok(permit) => return from_lane(subscription, suspects, 1, sizer, Some(permit)).await,
            Err(_) => suspects.take().into_iter().for_each(|pass| pass.put_off()),
        }
    }
    for priority in Priority::HIGHEST_FIRST {
        let lanes = [Some(&ready[priority]), is_direct.then_some(&feed.channel.new[priority])];
        let due = lanes.into_iter().flatten().filter_map(|watch| Some((watch.due_from()?, watch)));
        if let Some((_, oldest)) = due.min_by_key(|(from, _)| *from) {
            return from_lane(subscription, oldest, room, sizer, None).await;
        }
        // After the lanes of its priority, so that it overtakes no backlog.
        if is_direct && priority == Priority::Normal && from_channel(subscription, room).await {
            break;
        }
    }
    None
}

async fn from_lane(
    subscription: &Arc<Subscription>,
    watch: &Watch,
    room: usize,
    sizer: &mut Sizer,
    suspect: Option<OwnedSemaphorePermit>,
) -> Option<Limited> {
    let Subscription { feed, instance, .. } = &**subscription;
    let pass = watch.take()?;
    let (ticket, asked) = (instance.ticket(), Instant::now());
    let window = sizer.window(pass.from, room);
    let by = subscription.claimant(&ticket);
    let result = instance.store.claim(&watch.lane, window, by).await;
    match instance.claims.attempt(async { result }).await {
        None => sizer.learn(None),
        Some(store::Claimed::Limited(wait)) => {
            return Some(Limited { until: Instant::now() + wait, by });
        }
        Some(store::Claimed::Refused) => {
            drop((pass, suspect, ticket));
            wait_while_paused(subscription).await;
        }
        Some(store::Claimed::Won(rows, progress)) => {
            sizer.learn(Some(&progress));
            pass.finish(&progress);
            match (watch.lane.kind, watch.lane.priority, progress.more) {
                (Kind::New, Priority::Normal, Some(_)) => feed.channel.clear(),
                (Kind::New, Priority::Normal, None) => {
                    feed.channel.forget(rows.iter().map(|row| row.id.id))
                }
                _ => {}
            }
            let claim = Claim::new(subscription, Some(ticket), false, suspect);
            let streams =
                watch.lane.kind == Kind::New && progress.more.is_none() && rows.len() >= STREAM;
            subscription.accept(rows, (asked, progress.now), claim);
            if streams {
                breathe(subscription, asked).await;
            }
        }
    }
    None
}

/// Returns whether the channel had anything.
async fn from_channel(subscription: &Arc<Subscription>, room: usize) -> bool {
    let Subscription { feed, instance, .. } = &**subscription;
    let offers = feed.channel.take(room, BATCH_BYTES);
    let (offered, mut won) = (offers.len(), 0);
    if offered == 0 {
        return false;
    }
    let emptied = feed.channel.is_empty();
    let sends = offers.chunk_by(|a, b| a.nonce == b.nonce).count();
    let (ticket, asked) = (instance.ticket(), Instant::now());
    let by = subscription.claimant(&ticket);
    // A limit is checked only by a pass.
    if !by.limits.any() {
        let result = instance.store.claim_offers(&feed.topic, offers, by).await;
        let (rows, now) = instance.claims.attempt(async { result }).await.unwrap_or_default();
        won = rows.len();
        subscription.accept(
            rows,
            (asked, now),
            Claim::new(subscription, Some(ticket), false, None),
        );
    }
    // Another instance may have been quicker, or the topic may have a new group. A pass finds out.
    let new = &feed.channel.new[Priority::Normal];
    if won < offered {
        new.nudge()
    } else {
        new.hurry()
    }
    if sends >= STREAM && emptied && offered < room {
        breathe(subscription, asked).await;
    }
    true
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
async fn wait_while_paused(subscription: &Subscription) {
    let Subscription { feed, instance, .. } = subscription;
    loop {
        if let Some(groups) = instance.claims.attempt(instance.store.groups(&feed.topic)).await {
            feed.set_groups(&groups.iter().map(|group| group.id).collect::<Vec<_>>());
            if groups.iter().any(|group| group.id == subscription.group && !group.paused) {
                return;
            }
            subscription.release_waiting(true);
            feed.channel.clear();
        }
        if timeout(PAUSE_POLL, subscription.stopped.cancelled()).await.is_ok() {
            return;
        }
    }
}
