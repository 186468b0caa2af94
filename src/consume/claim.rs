//! A subscription's claim loop: whenever there is room and due work, claim one batch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};

use super::hold::Claim;
use super::instance::Ticket;
use super::subscription::Subscription;
use super::verdict::MOST_UNSETTLED;
use super::waiting::{Delivery, PATIENCE};
use crate::store::{self, Claimant, Kind, Position, Progress, Row, Window};
use crate::time::Micros;
use crate::watch::Watch;

const PAUSE_POLL: Duration = Duration::from_millis(500);
const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 4 << 20;

pub(super) async fn claim(subscription: Arc<Subscription>) {
    let Subscription { feed, instance, .. } = &*subscription;
    let mut direct = feed.direct.subscribe();
    let mut sizer = Sizer::default();
    while !subscription.stopped.is_cancelled() {
        let plan = subscription.plan();
        subscription.release_waiting(false);
        let room = subscription.room_for_claim();
        subscription.start_calls();
        let alarm = subscription.waiting.lock().alarm(&plan);
        let is_direct = *direct.borrow_and_update() == Some(subscription.group);
        let work = async {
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
            () = work, if room > 0 => claim_once(&subscription, is_direct, &mut sizer).await,
            () = subscription.room.notified() => {}
            _ = direct.changed() => {}
            () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
        }
    }
    subscription.release_waiting(true);
}

/// Claims from the source with the oldest work. The channel comes last, so it overtakes no backlog.
async fn claim_once(subscription: &Arc<Subscription>, is_direct: bool, sizer: &mut Sizer) {
    let room = subscription.room_for_claim().min(BATCH_ROWS);
    if room == 0 {
        return;
    }
    if subscription.suspects.due_from().is_some() {
        match subscription.instance.suspect.clone().try_acquire_owned() {
            Ok(permit) => {
                return from_lane(subscription, &subscription.suspects, 1, sizer, Some(permit))
                    .await;
            }
            Err(_) => subscription.suspects.take().into_iter().for_each(|pass| pass.put_off()),
        }
    }
    let lanes = [Some(&subscription.ready), is_direct.then_some(&subscription.feed.channel.new)];
    let due = lanes.into_iter().flatten().filter_map(|watch| Some((watch.due_from()?, watch)));
    match due.min_by_key(|(from, _)| *from) {
        Some((_, watch)) => from_lane(subscription, watch, room, sizer, None).await,
        None if is_direct => from_channel(subscription, room).await,
        None => {}
    }
}

async fn from_lane(
    subscription: &Arc<Subscription>,
    watch: &Watch,
    room: usize,
    sizer: &mut Sizer,
    suspect: Option<OwnedSemaphorePermit>,
) {
    let Subscription { feed, instance, .. } = &**subscription;
    let Some(pass) = watch.take() else { return };
    let ticket = instance.ticket();
    let window = sizer.window(pass.from, room);
    let result = instance.store.claim(&watch.lane, window, subscription.claimant(&ticket)).await;
    match instance.claims.check(result).await {
        None => sizer.learn(None),
        Some(store::Claim::Refused) => {
            drop(pass);
            wait_while_paused(subscription).await;
        }
        Some(store::Claim::Won(rows, progress)) => {
            sizer.learn(Some(&progress));
            pass.finish(&progress);
            match (watch.lane.kind, progress.more) {
                (Kind::New, Some(_)) => feed.channel.clear(),
                (Kind::New, None) => feed.channel.forget(rows.iter().map(|row| row.id.id)),
                _ => {}
            }
            subscription.accept(
                rows,
                progress.now,
                Claim::new(subscription, Some(ticket), false, suspect),
            );
        }
    }
}

async fn from_channel(subscription: &Arc<Subscription>, room: usize) {
    let Subscription { feed, instance, .. } = &**subscription;
    let offers = feed.channel.take(room, BATCH_BYTES);
    let (offered, ticket) = (offers.len(), instance.ticket());
    let result =
        instance.store.claim_offers(&feed.topic, offers, subscription.claimant(&ticket)).await;
    let (rows, now) = instance.claims.check(result).await.unwrap_or_default();
    if rows.len() < offered {
        // Another instance was quicker, or the topic has a new group. A pass finds out which.
        feed.channel.new.nudge();
    } else {
        feed.channel.new.hurry();
    }
    subscription.accept(rows, now, Claim::new(subscription, Some(ticket), false, None));
}

/// Finds out why a claim was refused, and stays here for as long as the group may not claim.
async fn wait_while_paused(subscription: &Subscription) {
    let Subscription { feed, instance, .. } = subscription;
    loop {
        if let Some(groups) = instance.claims.check(instance.store.groups(&feed.topic).await).await
        {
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

impl Subscription {
    pub(super) fn claimant(&self, ticket: &Ticket) -> Claimant {
        let waits = self.plan().batch_wait > PATIENCE;
        Claimant {
            group: self.group,
            owner: self.instance.id,
            token: ticket.token,
            slow: waits || self.waiting.lock().is_slow(),
        }
    }

    fn room_for_claim(&self) -> usize {
        let plan = self.plan();
        let mut waiting = self.waiting.lock();
        waiting.out_of_bytes = self.instance.ahead.left() == 0;
        let (idle, ahead) = waiting.room(&plan);
        if self.unsettled.load(Relaxed) >= MOST_UNSETTLED {
            0
        } else if waiting.out_of_bytes {
            idle
        } else {
            idle.saturating_add(ahead)
        }
    }

    fn accept(&self, rows: Vec<Row>, now: Micros, claim: Arc<Claim>) {
        let since = Instant::now();
        self.waiting.lock().extend(rows.into_iter().map(|row| Delivery {
            hold: claim.hold(&row),
            _spent: self.instance.ahead.spend(row.content.bytes()),
            lag: now.since(row.execute_at.max(row.created_at)),
            row,
            since,
        }));
    }

    pub(super) fn release_waiting(&self, all: bool) {
        let plan = self.plan();
        let stale = self.waiting.lock().take_stale(&plan, all);
        for delivery in stale {
            self.instance.settler.submit(delivery.hold.release());
        }
    }
}

/// Asks for fewer rows when they are large, since the server reads every payload that it passes.
#[derive(Debug)]
pub(super) struct Sizer {
    rows: usize,
}

impl Default for Sizer {
    fn default() -> Self {
        Self { rows: 32 }
    }
}

impl Sizer {
    pub(super) fn window(&self, from: Position, rows: usize) -> Window {
        Window { from, rows: rows.min(self.rows), bytes: BATCH_BYTES }
    }

    /// Takes a pass's progress, or `None` if it failed, perhaps by taking too long.
    pub(super) fn learn(&mut self, progress: Option<&Progress>) {
        match progress {
            None => self.rows = (self.rows / 2).clamp(1, Self::default().rows),
            Some(Progress { rows: 0, .. }) => {}
            Some(Progress { rows, bytes, .. }) => {
                let fit = BATCH_BYTES / (bytes / rows).max(1);
                self.rows = fit.clamp(1, self.rows * 4).min(BATCH_ROWS);
            }
        }
    }
}
