//! One topic within one instance: its lanes that belong to no group, and its subscriptions.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::subscription::Subscription;
use super::{Instance, route};
use crate::send::Channel;
use crate::store::{GroupId, Kind, Lane};
use crate::watch::Watch;

/// Lanes that this instance fills and wakes itself are scanned only for what a crash left behind.
pub(super) const RARELY: u32 = 10;

#[derive(Debug)]
pub(super) struct Feed {
    pub(super) instance: Arc<Instance>,
    pub(super) topic: Arc<str>,
    pub(super) channel: Arc<Channel>,
    pub(super) handover: Arc<Watch>,
    /// The topic's only group, if it is subscribed here. It claims new messages with no routing.
    pub(super) direct: watch::Sender<Option<GroupId>>,
    pub(super) stopped: CancellationToken,
    subscriptions: Mutex<Vec<Arc<Subscription>>>,
}

impl Feed {
    pub(super) fn start(instance: &Arc<Instance>, topic: Arc<str>) -> Arc<Self> {
        let config = &instance.config;
        let watch = |kind: Kind, slowness: u32| {
            let lane = Lane::new(&topic, GroupId::NONE, kind);
            instance.scan.watch(lane, config.scan_interval * slowness)
        };
        let new = instance
            .scan
            .watch_priorities(Lane::new(&topic, GroupId::NONE, Kind::New), config.scan_interval);
        let unsorted = watch(Kind::Unsorted, 1);
        let feed = Arc::new(Self {
            instance: instance.clone(),
            channel: Arc::new(Channel::new(new, unsorted, config.channel_capacity)),
            handover: watch(Kind::Handover, RARELY),
            direct: watch::Sender::new(None),
            stopped: CancellationToken::new(),
            subscriptions: Mutex::default(),
            topic,
        });
        instance.outbox.channels.insert(feed.topic.clone(), feed.channel.clone());
        tokio::spawn(route::route(feed.clone()));
        feed
    }

    /// Returns the subscriptions that it still had, for the caller to end.
    pub(super) fn stop(&self) -> Vec<Arc<Subscription>> {
        self.stopped.cancel();
        self.instance.outbox.channels.remove(&self.topic);
        self.channel.set_open(false);
        std::mem::take(&mut *self.subscriptions.lock())
    }

    /// Takes note of the groups that the database has for this topic.
    pub(super) fn set_groups(&self, groups: &[GroupId]) {
        let subscriptions = self.subscriptions.lock();
        let mut here = subscriptions.iter().map(|subscription| subscription.group.id);
        let direct = here.find(|group| groups == [*group]);
        self.channel.set_open(direct.is_some());
        self.direct.send_if_modified(|before| std::mem::replace(before, direct) != direct);
    }

    pub(super) fn add(&self, subscription: Arc<Subscription>) {
        self.subscriptions.lock().push(subscription);
    }

    pub(super) fn remove(&self, group: &str) -> Option<Arc<Subscription>> {
        let is_it = |subscription: &mut Arc<Subscription>| &*subscription.group.name == group;
        let removed = self.subscriptions.lock().extract_if(.., is_it).next()?;
        // The router learns the groups again with its next batch.
        self.set_groups(&[]);
        Some(removed)
    }

    pub(super) fn subscription(&self, group: &str) -> Option<Arc<Subscription>> {
        self.subscriptions().into_iter().find(|subscription| &*subscription.group.name == group)
    }

    pub(super) fn subscriptions(&self) -> Vec<Arc<Subscription>> {
        self.subscriptions.lock().clone()
    }
}
