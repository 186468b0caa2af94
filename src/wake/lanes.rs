//! The lanes that one instance watches for a topic, and for each of its groups.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::channel::Channel;
use super::{Scan, Watch};
use crate::store::{Group, GroupId, Lane, Settings, State};
use crate::{Config, Priority};

/// Lanes that are seldom used, or that this instance wakes itself, are scanned this much less often.
const RARELY: u32 = 10;
/// So that a topic with many groups leaves connections for the other topics.
const CLAIMS_AT_ONCE: usize = 2;

/// The lanes of one state, for each priority.
#[derive(Debug)]
pub(crate) struct ByPriority(pub(crate) [Arc<Watch>; 3]);

impl std::ops::Index<Priority> for ByPriority {
    type Output = Watch;

    fn index(&self, priority: Priority) -> &Watch {
        &self.0[(Priority::High as i8 - priority as i8) as usize]
    }
}

#[derive(Debug)]
pub(crate) struct TopicLanes {
    pub(crate) topic: Arc<str>,
    /// Served by the direct group if there is one, and otherwise by the router.
    pub(crate) new: ByPriority,
    pub(crate) new_keyed: Arc<Watch>,
    pub(crate) new_ordered: Arc<Watch>,
    pub(crate) new_tenant: Arc<Watch>,
    /// For messages that ended before they had a group.
    pub(crate) follow_up: Arc<Watch>,
    pub(crate) channel: Channel,
    /// Tells of news in `new` or `channel`.
    pub(crate) arrivals: Arc<Notify>,
    pub(crate) router: Arc<Notify>,
    /// Held during a claim from any of the topic's lanes.
    pub(crate) claims: Semaphore,
    direct: Mutex<Option<GroupId>>,
    groups: Mutex<Vec<Arc<GroupLanes>>>,
}

#[derive(Debug)]
pub(crate) struct GroupLanes {
    pub(crate) id: GroupId,
    settings: Mutex<Settings>,
    /// Served by the router while the group is [fair](Settings::fair).
    pub(crate) ready: ByPriority,
    pub(crate) queued: ByPriority,
    pub(crate) suspect: Arc<Watch>,
    pub(crate) isolated: Arc<Watch>,
    /// Wakes the claim loop, which serves the lanes above.
    pub(crate) claimer: Arc<Notify>,
    pub(crate) callback: Arc<Watch>,
    /// Wakes the loop that runs dead-letter callbacks.
    pub(crate) caller: Arc<Notify>,
    /// These two are served by the router.
    pub(crate) follow_up: Arc<Watch>,
    pub(crate) resent: Arc<Watch>,
}

impl GroupLanes {
    /// As last read.
    pub(crate) fn settings(&self) -> Settings {
        *self.settings.lock()
    }
}

impl TopicLanes {
    pub(crate) fn new(topic: &Arc<str>, scan: &Scan, config: &Config) -> Arc<Self> {
        let (arrivals, router) = (Arc::default(), Arc::default());
        let watch = |state, reader| {
            scan.watch(Lane::new(topic, GroupId::NONE, state), config.scan_interval, &[reader])
        };
        Arc::new(Self {
            topic: topic.clone(),
            new: ByPriority(
                Priority::HIGHEST_FIRST.map(|priority| watch(State::New(priority), &arrivals)),
            ),
            new_keyed: watch(State::NewKeyed, &router),
            new_ordered: watch(State::NewOrdered, &router),
            follow_up: scan.watch(
                Lane::new(topic, GroupId::NONE, State::FollowUp),
                config.scan_interval * RARELY,
                &[&router],
            ),
            new_tenant: watch(State::NewTenant, &router),
            channel: Channel::new(config.channel_capacity),
            claims: Semaphore::new(CLAIMS_AT_ONCE),
            direct: Mutex::default(),
            groups: Mutex::default(),
            arrivals,
            router,
        })
    }

    pub(crate) fn add_group(&self, id: GroupId, scan: &Scan, idle: Duration) -> Arc<GroupLanes> {
        let (claimer, caller) = (Arc::default(), Arc::default());
        let lane = |state| Lane::new(&self.topic, id, state);
        let rare = |state, reader| scan.watch(lane(state), idle * RARELY, &[reader]);
        let ready =
            |priority| scan.watch(lane(State::Ready(priority)), idle, &[&claimer, &self.router]);
        let queued = |priority| scan.watch(lane(State::Queued(priority)), idle, &[&claimer]);
        let lanes = Arc::new(GroupLanes {
            id,
            settings: Mutex::default(),
            ready: ByPriority(Priority::HIGHEST_FIRST.map(ready)),
            queued: ByPriority(Priority::HIGHEST_FIRST.map(queued)),
            suspect: rare(State::Suspect, &claimer),
            isolated: rare(State::Isolated, &claimer),
            callback: rare(State::Callback, &caller),
            follow_up: rare(State::FollowUp, &self.router),
            resent: rare(State::NewOrdered, &self.router),
            claimer,
            caller,
        });
        self.groups.lock().push(lanes.clone());
        lanes
    }

    pub(crate) fn remove_group(&self, id: GroupId) {
        self.groups.lock().retain(|group| group.id != id);
        // The router learns the groups again with its next batch.
        self.set_groups(&[]);
    }

    /// Those that are subscribed here.
    pub(crate) fn groups(&self) -> Vec<Arc<GroupLanes>> {
        self.groups.lock().clone()
    }

    /// The topic's only group, if it is subscribed here and has no tenants. It claims new messages with no routing.
    pub(crate) fn direct(&self) -> Option<GroupId> {
        *self.direct.lock()
    }

    /// Takes note of the groups that the database has for this topic.
    pub(crate) fn set_groups(&self, stored: &[Group]) {
        let (groups, mut direct) = (self.groups.lock(), None);
        for group in &*groups {
            let Some(Group { settings, .. }) = stored.iter().find(|it| it.id == group.id) else {
                continue;
            };
            if std::mem::replace(&mut *group.settings.lock(), *settings) != *settings {
                self.router.notify_waiters();
                group.claimer.notify_waiters();
            }
            direct = (stored.len() == 1 && !settings.fair).then_some(group.id);
        }
        if std::mem::replace(&mut *self.direct.lock(), direct) != direct {
            self.channel.clear();
            self.new[Priority::Normal].update(|cursor, now| cursor.nudge(Duration::ZERO, now));
            self.router.notify_waiters();
            groups.iter().for_each(|group| group.claimer.notify_waiters());
        }
    }
}
