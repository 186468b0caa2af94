//! Routing a topic's messages into its groups, and passing on its ordering keys.
//!
//! It runs apart from every handler, so a slow group holds up no other.

use std::sync::Arc;

use tokio::sync::watch;

use super::feed::Feed;
use super::sizer::Sizer;
use crate::runner::Task;
use crate::store::{self, GroupId, Kind};
use crate::watch::Watch;

const BATCH_ROWS: usize = 1000;

pub(super) async fn route(feed: Arc<Feed>) {
    let runner = feed.instance.monitor.runner("route", format!("topic {:?}", feed.topic));
    let mut task = Router { feed: &feed, direct: feed.direct.subscribe(), sizer: Sizer::default() };
    while !feed.stopped.is_cancelled() {
        runner.round(&mut task).await;
    }
}

struct Router<'a> {
    feed: &'a Feed,
    direct: watch::Receiver<Option<GroupId>>,
    sizer: Sizer,
}

impl Task for Router<'_> {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let Self { feed, sizer, .. } = self;
        if feed.stopped.run_until_cancelled(feed.instance.alive()).await.is_none() {
            return Ok(());
        }
        // A lane that fails must not stop the others.
        let mut result = serve(feed, &feed.handover, sizer).await;
        result = result.and(serve(feed, &feed.channel.unsorted, sizer).await);
        if feed.direct.borrow().is_none()
            && let Some(new) = feed.channel.new.highest_due()
        {
            result = result.and(serve(feed, new, sizer).await);
        }
        result
    }

    async fn wait(&mut self) {
        let (feed, fans_out) = (self.feed, self.direct.borrow_and_update().is_none());
        tokio::select! {
            () = feed.stopped.cancelled() => {}
            _ = self.direct.changed() => {}
            () = feed.channel.new.due(), if fans_out => {}
            () = feed.channel.unsorted.due() => {}
            () = feed.handover.due() => {}
        }
    }
}

async fn serve(feed: &Feed, watch: &Watch, sizer: &mut Sizer) -> store::Result<()> {
    let Some(pass) = watch.take() else { return Ok(()) };
    let (store, lane) = (&feed.instance.store, &watch.lane);
    let window = sizer.window(pass.from, BATCH_ROWS);
    let result = match lane.kind {
        Kind::New => store.fan_out(lane, window).await,
        Kind::Unsorted => store.line_up(lane, window).await,
        _ => store.hand_over(lane, window).await,
    };
    sizer.learn(result.as_ref().ok().map(|routed| &routed.progress));
    let routed = result?;
    if routed.busy {
        pass.put_off();
        return Ok(());
    }
    pass.finish(&routed.progress);
    if let Some(groups) = &routed.groups {
        feed.set_groups(groups);
    }
    for subscription in feed.subscriptions() {
        for ((_, priority), due) in
            routed.ready.iter().rev().filter(|((group, _), _)| *group == subscription.group.id)
        {
            subscription.ready[*priority].expect(*due, routed.progress.now);
        }
        // A dead letter's callback comes after it has given up its key.
        if lane.kind == Kind::Handover && subscription.plan().move_on {
            subscription.callbacks.hurry();
        }
    }
    Ok(())
}
