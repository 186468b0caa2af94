//! Adding, replacing and ending the subscriptions of one queue.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use super::Instance;
use super::feed::Feed;
use super::plan::Plan;
use super::subscription::Subscription;
use crate::Error;
use crate::store::GroupId;

#[derive(Debug)]
pub(crate) struct Subscriptions {
    pub(crate) instance: Arc<Instance>,
    state: Mutex<State>,
    /// Set with each change. It is false until the first, since a sender needs no heartbeat.
    consuming: watch::Sender<bool>,
    ending: TaskTracker,
}

#[derive(Debug, Default)]
struct State {
    feeds: HashMap<Arc<str>, Arc<Feed>>,
    /// Groups that this instance has left. A claim whose reply was lost may still be there.
    left: HashSet<GroupId>,
    shut_down: bool,
    /// Subscriptions keep a queue running after its last handle is dropped.
    keep_alive: Option<Arc<Subscriptions>>,
}

#[derive(Debug)]
pub(super) struct Request {
    pub(super) topic: Arc<str>,
    pub(super) group: String,
    pub(super) plan: Plan,
    pub(super) retention: Option<Duration>,
    pub(super) replace: bool,
}

impl State {
    fn existing(&self, request: &Request) -> Result<Option<Arc<Subscription>>, Error> {
        if self.shut_down {
            return Err(Error::ShutDown);
        }
        let feed = self.feeds.get(&request.topic);
        match feed.and_then(|feed| feed.subscription(&request.group)) {
            Some(_) if !request.replace => Err(Error::AlreadySubscribed {
                topic: request.topic.to_string(),
                group: request.group.clone(),
            }),
            existing => Ok(existing),
        }
    }
}

impl Subscriptions {
    pub(crate) fn new(instance: Arc<Instance>) -> Arc<Self> {
        Arc::new(Self {
            instance,
            state: Mutex::default(),
            consuming: watch::Sender::new(false),
            ending: TaskTracker::new(),
        })
    }

    pub(crate) fn consuming(&self) -> watch::Receiver<bool> {
        self.consuming.subscribe()
    }

    pub(super) async fn add(self: &Arc<Self>, request: Request) -> Result<(), Error> {
        self.state.lock().existing(&request)?;
        let names = std::slice::from_ref(&request.group);
        let groups = self.instance.store.declare(&request.topic, names, request.retention).await?;
        let group = groups.iter().find(|group| group.name == request.group);
        let group = group.ok_or(sqlx::Error::RowNotFound)?.id;
        self.instance.store.publish_limits(group, request.plan.limits).await?;

        // Nothing below awaits, so a dropped future leaves no half of a subscription.
        let mut state = self.state.lock();
        if let Some(existing) = state.existing(&request)? {
            if existing.group == group {
                existing.replace(request.plan);
                return Ok(());
            }
            // Its group was removed, and this is a new one of the same name.
            self.end(&mut state, &request.topic, &request.group);
        }
        state.left.remove(&group);
        state.keep_alive = Some(self.clone());
        self.consuming.send_replace(true);
        let feed = state.feeds.entry(request.topic.clone());
        let feed = feed.or_insert_with(|| Feed::start(&self.instance, request.topic));
        feed.add(Subscription::start(feed, group, request.group, request.plan));
        feed.set_groups(&groups.iter().map(|group| group.id).collect::<Vec<GroupId>>());
        Ok(())
    }

    /// Ends one subscription gracefully. Returns whether there was one.
    pub(crate) async fn remove(&self, topic: &str, group: &str) -> bool {
        let Some(ending) = self.end(&mut self.state.lock(), topic, group) else {
            return false;
        };
        let _ = ending.await;
        true
    }

    pub(crate) fn end_removed(&self, subscription: &Subscription) {
        let (topic, group) = (&*subscription.feed.topic, &*subscription.name);
        let mut state = self.state.lock();
        if !subscription.stopped.is_cancelled() {
            tracing::error!(topic, group, "the group was removed, so its subscription ends");
            self.end(&mut state, topic, group);
        }
    }

    /// In a task, because the caller may be one of the handlers that this cancels.
    fn end(&self, state: &mut State, topic: &str, group: &str) -> Option<JoinHandle<()>> {
        let feed = state.feeds.get(topic)?;
        let subscription = feed.remove(group)?;
        subscription.stopped.cancel();
        if feed.subscriptions().is_empty() {
            feed.stop();
            state.feeds.remove(topic);
        }
        state.left.insert(subscription.group);
        self.consuming.send_replace(true);
        Some(self.ending.spawn(subscription.end()))
    }

    /// Ends every subscription, and takes no more.
    pub(crate) async fn end_all(&self) {
        let feeds = {
            let mut state = self.state.lock();
            state.shut_down = true;
            state.keep_alive = None;
            std::mem::take(&mut state.feeds)
        };
        let subscriptions: Vec<_> = feeds.values().flat_map(|feed| feed.stop()).collect();
        join_all(subscriptions.into_iter().map(Subscription::end)).await;
        self.ending.close();
        self.ending.wait().await;
    }

    pub(crate) fn left(&self) -> Vec<GroupId> {
        self.state.lock().left.iter().copied().collect()
    }

    pub(crate) fn by_group(&self) -> HashMap<GroupId, Arc<Subscription>> {
        let state = self.state.lock();
        let all = state.feeds.values().flat_map(|feed| feed.subscriptions());
        all.map(|subscription| (subscription.group, subscription)).collect()
    }
}
