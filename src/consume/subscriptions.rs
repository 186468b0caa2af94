//! Adding, replacing and ending the subscriptions of one queue.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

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
use crate::store::{self, GroupId, GroupRef};

#[derive(Debug)]
pub(crate) struct Subscriptions {
    pub(crate) instance: Arc<Instance>,
    pub(super) state: Mutex<State>,
    /// Set with each change. It is false until the first, since a sender needs no heartbeat.
    consuming: watch::Sender<bool>,
    ending: TaskTracker,
}

#[derive(Debug, Default)]
pub(super) struct State {
    feeds: HashMap<Arc<str>, Arc<Feed>>,
    /// The groups that this instance has registered without subscribing, by topic.
    pub(super) declared: HashMap<String, BTreeSet<String>>,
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
    pub(super) plan: Arc<Plan>,
    pub(super) replace: bool,
}

impl State {
    pub(super) fn lists(&self, subscription: &Arc<Subscription>) -> bool {
        let GroupRef { topic, name, .. } = &subscription.group;
        let listed = self.feeds.get(topic).and_then(|feed| feed.subscription(name));
        listed.is_some_and(|listed| Arc::ptr_eq(&listed, subscription))
    }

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

    pub(crate) async fn declare(&self, topic: &str, groups: Vec<String>) -> Result<(), Error> {
        let Instance { store, config, .. } = &*self.instance;
        store.declare(topic, &groups, config.chosen_retention()).await?;
        self.state.lock().declared.entry(topic.to_owned()).or_default().extend(groups);
        Ok(())
    }

    pub(super) async fn add(self: &Arc<Self>, request: Request) -> Result<(), Error> {
        self.state.lock().existing(&request)?;
        let (group, all) = self.register(&request.topic, &request.group, &request.plan).await?;

        // Nothing below awaits, so a dropped future leaves no half of a subscription.
        let mut state = self.state.lock();
        match state.existing(&request)? {
            Some(existing) if existing.group == group && !existing.is_stopped() => {
                existing.replace(request.plan)
            }
            _ => self.start(&mut state, group, request.plan, &all),
        }
        Ok(())
    }

    /// Stores a group with its retention and limits. Returns it, and all groups of its topic.
    pub(super) async fn register(
        &self,
        topic: &Arc<str>,
        name: &str,
        plan: &Plan,
    ) -> store::Result<(GroupRef, Vec<GroupId>)> {
        let groups = self.instance.store.declare(topic, &[name.into()], plan.retention).await?;
        let id = groups.iter().find(|group| group.name == name).map(|group| group.id);
        let id =
            id.ok_or(store::Error::unexpected("the group was removed as it was registered"))?;
        self.instance.store.publish_limits(id, plan.limits).await?;
        let group = GroupRef { id, topic: topic.clone(), name: name.into() };
        Ok((group, groups.iter().map(|group| group.id).collect()))
    }

    /// Starts a subscription, in place of any that has its names and an earlier id.
    pub(super) fn start(
        self: &Arc<Self>,
        state: &mut State,
        group: GroupRef,
        plan: Arc<Plan>,
        all: &[GroupId],
    ) {
        self.end(state, &group.topic, &group.name);
        self.instance.monitor.clear(&group.to_string());
        state.left.remove(&group.id);
        state.keep_alive = Some(self.clone());
        let feed = state.feeds.entry(group.topic.clone());
        let feed = feed.or_insert_with(|| Feed::start(&self.instance, group.topic.clone()));
        feed.add(Subscription::start(feed, group, plan));
        feed.set_groups(all);
        self.announce();
    }

    /// Ends one subscription gracefully. Returns whether there was one.
    pub(crate) async fn remove(&self, topic: &str, group: &str) -> bool {
        let Some(ending) = self.end(&mut self.state.lock(), topic, group) else {
            return false;
        };
        let _ = ending.await;
        true
    }

    /// Has the next heartbeat written now, because it names the groups that this instance runs.
    pub(super) fn announce(&self) {
        self.consuming.send_replace(true);
    }

    /// In a task, because the caller may be one of the handlers that this cancels.
    pub(super) fn end(
        &self,
        state: &mut State,
        topic: &str,
        group: &str,
    ) -> Option<JoinHandle<()>> {
        let feed = state.feeds.get(topic)?;
        let subscription = feed.remove(group)?;
        subscription.stopped.cancel();
        if feed.subscriptions().is_empty() {
            feed.stop();
            state.feeds.remove(topic);
        }
        state.left.insert(subscription.group.id);
        self.announce();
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

    pub(crate) fn all(&self) -> Vec<Arc<Subscription>> {
        self.state.lock().feeds.values().flat_map(|feed| feed.subscriptions()).collect()
    }
}
