//! Routing a topic's messages into its groups, and passing on its ordering keys.
//!
//! It runs apart from every handler, so a slow group holds up no other.

use std::sync::Arc;

use super::feed::Feed;
use super::sizer::Sizer;
use crate::store::Kind;
use crate::watch::Watch;

const BATCH_ROWS: usize = 1000;

pub(super) async fn route(feed: Arc<Feed>) {
    let mut direct = feed.direct.subscribe();
    let mut sizer = Sizer::default();
    while !feed.stopped.is_cancelled() {
        let fans_out = direct.borrow_and_update().is_none();
        tokio::select! {
            () = feed.stopped.cancelled() => return,
            _ = direct.changed() => continue,
            () = feed.channel.new.due(), if fans_out => {}
            () = feed.channel.unsorted.due() => {}
            () = feed.handover.due() => {}
        }
        if feed.stopped.run_until_cancelled(feed.instance.alive()).await.is_none() {
            return;
        }
        run_once(&feed, &feed.handover, &mut sizer).await;
        run_once(&feed, &feed.channel.unsorted, &mut sizer).await;
        if feed.direct.borrow().is_none()
            && let Some(new) = feed.channel.new.highest_due()
        {
            run_once(&feed, new, &mut sizer).await;
        }
    }
}

async fn run_once(feed: &Feed, watch: &Watch, sizer: &mut Sizer) {
    let Some(pass) = watch.take() else { return };
    let (store, lane) = (&feed.instance.store, &watch.lane);
    let window = sizer.window(pass.from, BATCH_ROWS);
    let result = match lane.kind {
        Kind::New => store.fan_out(lane, window).await,
        Kind::Unsorted => store.line_up(lane, window).await,
        _ => store.hand_over(lane, window).await,
    };
    sizer.learn(result.as_ref().ok().map(|routed| &routed.progress));
    let Some(routed) = feed.instance.routing.attempt(async { result }).await else {
        return;
    };
    if routed.busy {
        return pass.put_off();
    }
    pass.finish(&routed.progress);
    if let Some(groups) = &routed.groups {
        feed.set_groups(groups);
    }
    for subscription in feed.subscriptions() {
        for ((_, priority), due) in
            routed.ready.iter().rev().filter(|((group, _), _)| *group == subscription.group)
        {
            subscription.ready[*priority].expect(*due, routed.progress.now);
        }
        // A dead letter's callback comes after it has given up its key.
        if lane.kind == Kind::Handover && subscription.plan().move_on {
            subscription.callbacks.hurry();
        }
    }
}
