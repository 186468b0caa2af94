//! What the test helpers need to know of subscriptions.

use super::Subscriptions;
use crate::Priority;
use crate::store::GroupId;
use crate::time::Micros;

impl Subscriptions {
    /// The group of each, and whether it has a dead-letter callback.
    pub(crate) fn groups(&self) -> Vec<(GroupId, bool)> {
        self.all().iter().map(|it| (it.group.id, it.plan().callback.is_some())).collect()
    }

    /// Has every lane read from its head now, whatever the scan's pace.
    pub(crate) fn wake(&self) {
        for subscription in self.all() {
            let feed = &subscription.feed;
            let ranked = Priority::HIGHEST_FIRST
                .map(|rank| [&feed.channel.new[rank], &subscription.ready[rank]]);
            let others = [
                &feed.channel.unsorted,
                &feed.handover,
                &subscription.suspects,
                &subscription.callbacks,
            ];
            for watch in ranked.into_iter().flatten().chain(others.map(|watch| &**watch)) {
                watch.expect(Micros::EARLIEST, Micros::EARLIEST);
            }
        }
    }
}
