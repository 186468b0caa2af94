//! Subscriptions to a pattern. Each is an ordinary subscription on every topic that matches.
//!
//! One loop for all of them looks for new topics. It decides only how soon a topic is handled here:
//! the stored pattern already sees to it that no message is given out without its group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::DropGuard;

use super::registry::{Name, State, Subscriptions};
use crate::Error;
use crate::consume::Consumer;
use crate::consume::plan::Plan;
use crate::runner::Task;
use crate::store::{self, Pattern};
use crate::wildcard::Wildcard;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Among very many topics the loop rests this many times as long as a look takes.
const REST_FACTOR: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(10);
/// Joining a topic can take a commit. This leaves connections for claims and settles.
const JOINS_AT_ONCE: usize = 3;

fn subject((wildcard, group): &Name) -> String {
    format!("group {group:?} of {wildcard}")
}

/// The subscriptions that the pattern with this plan has started.
fn started_by(state: &State, plan: &Plan) -> Vec<Arc<Consumer>> {
    let ours = |consumer: &&Arc<Consumer>| {
        consumer
            .seat
            .as_ref()
            .zip(plan.slots.as_ref())
            .is_some_and(|(a, b)| Arc::ptr_eq(&a.slots, b))
    };
    state.consumers().filter(ours).cloned().collect()
}

impl Subscriptions {
    pub(super) async fn add_matching(
        self: &Arc<Self>,
        pattern: Pattern,
        mut plan: Plan,
        replace: bool,
    ) -> Result<(), Error> {
        let name = (pattern.wildcard.clone(), pattern.group.clone());
        let existing = |state: &State| match state.patterns.subscribed.get(&name) {
            _ if self.instance.shutdown.is_cancelled() => Err(Error::ShutDown),
            Some(_) if !replace => {
                Err(Error::AlreadySubscribed { topic: name.0.0.to_string(), group: name.1.clone() })
            }
            existing => Ok(existing.and_then(|(_, plan)| plan.slots.clone())),
        };
        // One that was just removed may not have noticed yet.
        if self.state.lock().patterns.subscribed.contains_key(&name) {
            self.end_removed_patterns().await?;
        }
        existing(&self.state.lock())?;
        self.instance.store.add_pattern(&pattern).await?;

        // Nothing below awaits, so a dropped future leaves no half of a subscription.
        let mut state = self.state.lock();
        let slots = existing(&state)?.unwrap_or_default();
        slots.set_limit(plan.concurrency);
        plan.slots = Some(slots);
        let plan = Arc::new(plan);
        started_by(&state, &plan).iter().for_each(|consumer| consumer.replace(plan.clone()));
        self.instance.monitor.clear(&subject(&name));
        state.patterns.subscribed.insert(name, (pattern, plan));
        state.patterns.finder.get_or_insert_with(|| self.start_finder()).0.notify_one();
        state.keep_alive = Some(self.clone());
        self.announce();
        Ok(())
    }

    fn start_finder(self: &Arc<Self>) -> (Arc<Notify>, DropGuard) {
        let (wake, stopped) = (Arc::<Notify>::default(), self.instance.shutdown.child_token());
        let finder = Finder { wake: wake.clone(), ..Finder::new(self) };
        let runner = self.instance.monitor.runner("patterns", "");
        tokio::spawn(
            stopped.clone().run_until_cancelled_owned(async move { runner.run(finder).await }),
        );
        (wake, stopped.drop_guard())
    }

    /// Ends a pattern's subscriptions gracefully. Returns whether there was such a pattern.
    pub(crate) async fn remove_matching(&self, pattern: &str, group: &str) -> bool {
        let name = (Wildcard(pattern.into()), group.to_owned());
        let Some(endings) = self.end_matching(&mut self.state.lock(), &name) else { return false };
        join_all(endings).await;
        true
    }

    fn end_matching(
        &self,
        state: &mut State,
        name: &Name,
    ) -> Option<Vec<tokio::task::JoinHandle<()>>> {
        let (_, plan) = state.patterns.subscribed.remove(name)?;
        if state.patterns.subscribed.is_empty() {
            state.patterns.finder = None;
        }
        let groups = started_by(state, &plan).into_iter().map(|it| it.subscription.group.clone());
        Some(groups.filter_map(|group| self.end(state, &group.topic, &group.name)).collect())
    }

    /// Ends the patterns that an operator has removed. Returns those that are not stored at all.
    async fn end_removed_patterns(&self) -> store::Result<Vec<Pattern>> {
        let before = self.state.lock().patterns.subscribed.clone();
        let (stored, mut missing) = (self.instance.store.patterns().await?, Vec::new());
        let mut state = self.state.lock();
        for (name, (pattern, plan)) in before {
            let current = state.patterns.subscribed.get(&name);
            match stored.iter().find(|stored| stored.is(&name.0, &name.1)) {
                // It was subscribed again since, so what was read says nothing of it.
                _ if !current.is_some_and(|(_, current)| Arc::ptr_eq(current, &plan)) => {}
                Some(Pattern { removed: true, .. }) => {
                    let problem = "it was removed, so its subscription has ended";
                    self.instance.monitor.warn(&subject(&name), problem);
                    self.end_matching(&mut state, &name);
                }
                Some(_) => {}
                None => missing.push(pattern),
            }
        }
        Ok(missing)
    }

    /// Subscribes a pattern to one topic, unless this instance already runs that group there.
    async fn join(self: &Arc<Self>, name: &Name, topic: &str) -> store::Result<()> {
        let plan = |state: &State| {
            let free =
                state.get(topic, &name.1).is_none() && !self.instance.shutdown.is_cancelled();
            state.patterns.subscribed.get(name).filter(|_| free).map(|(_, plan)| plan.clone())
        };
        let Some(first) = plan(&self.state.lock()) else { return Ok(()) };
        let (group, all) = self.register(&topic.into(), &name.1, &first).await?;
        let mut state = self.state.lock();
        if let Some(plan) = plan(&state) {
            self.start(&mut state, group, plan, &all);
        }
        Ok(())
    }

    /// Looks for new topics now. Returns whether any pattern is subscribed.
    #[cfg(feature = "testing")]
    pub(crate) async fn find_topics(self: &Arc<Self>) -> store::Result<bool> {
        let any = !self.state.lock().patterns.subscribed.is_empty();
        if any { Finder::new(self).run_once().await.map(|()| true) } else { Ok(false) }
    }
}

struct Finder {
    subscriptions: Arc<Subscriptions>,
    wake: Arc<Notify>,
    seen: BTreeSet<Vec<u8>>,
    /// The patterns that the last round did not find stored.
    missing: Vec<Pattern>,
    rest: Duration,
}

impl Finder {
    fn new(subscriptions: &Arc<Subscriptions>) -> Self {
        let (wake, seen, missing) = Default::default();
        Self { subscriptions: subscriptions.clone(), wake, seen, missing, rest: LOOK_EVERY }
    }
}

impl Task for Finder {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        let (subscriptions, store) = (&self.subscriptions, &self.subscriptions.instance.store);
        let missing = subscriptions.end_removed_patterns().await?;
        let was_missing = std::mem::replace(&mut self.missing, missing);
        // Only in the second round, because a row written in the middle of a restore gets in its way.
        for pattern in &self.missing {
            if was_missing.iter().any(|it| it.is(&pattern.wildcard, &pattern.group)) {
                store.add_pattern(pattern).await?;
            }
        }

        let mut names: Vec<Name> =
            subscriptions.state.lock().patterns.subscribed.keys().cloned().collect();
        names.retain(|(wildcard, group)| !self.missing.iter().any(|it| it.is(wildcard, group)));
        if names.is_empty() {
            return Ok(());
        }
        let prefixes: Vec<&str> = names.iter().map(|(wildcard, _)| wildcard.prefix()).collect();
        let began = Instant::now();
        let topics = store.topics_under(&prefixes, &mut self.seen).await?;
        self.rest = (began.elapsed() * REST_FACTOR).clamp(LOOK_EVERY, LONGEST_REST);
        let mut joins = Vec::new();
        for topic in &topics {
            let matching = names.iter().filter(|name| name.0.matches(topic));
            joins.extend(matching.map(|name| subscriptions.join(name, topic)));
        }
        // A topic that fails must not keep the later ones waiting.
        let joined: Vec<_> = stream::iter(joins).buffer_unordered(JOINS_AT_ONCE).collect().await;
        joined.into_iter().collect()
    }

    async fn wait(&mut self) {
        let _ = timeout(self.rest, self.wake.notified()).await;
    }
}
