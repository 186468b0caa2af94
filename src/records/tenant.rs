//! Tenants as an operator sees them.

use std::time::{Duration, SystemTime};

use humantime_serde::re::humantime::format_rfc3339_seconds;
use serde::{Deserialize, Serialize};

use super::seconds;
use super::{Count, LimitsInForce};

/// Which tenants a report has, and in what order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TenantView {
    /// Those with the most ready messages.
    #[default]
    Backlog,
    /// Those that have waited longest.
    Wait,
    /// Those that are paused or held, or have a weight or a limit of their own, even with no message.
    Settings,
}

impl TenantView {
    /// Every view.
    pub const ALL: [Self; 3] = [Self::Backlog, Self::Wait, Self::Settings];

    /// Its name in lower case.
    pub fn as_str(self) -> &'static str {
        ["backlog", "wait", "settings"][self as usize]
    }
}

/// How one tenant stands in one group. Messages not yet given to their groups count in each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TenantStats {
    /// The topic's name.
    pub topic: String,
    /// `None` for messages that wait for a topic's first group.
    pub group: Option<String>,
    /// `None` for the messages that have no tenant, which take their turns as one.
    pub tenant: Option<String>,
    /// Due, and waiting for a handler.
    pub ready: Count,
    /// Claimed by an instance.
    pub running: Count,
    /// How long the first of its ready messages has waited, from when it first fell due.
    #[serde(rename = "oldest_seconds", serialize_with = "seconds::serialize_optional")]
    pub oldest: Option<Duration>,
    /// An operator has paused it.
    pub paused: bool,
    /// A handler has postponed the whole tenant until then.
    #[serde(with = "humantime_serde")]
    pub held_until: Option<SystemTime>,
    /// As many of its messages are running as its concurrency allows.
    pub at_concurrency: bool,
    /// As many have started in the last period as its rate limit allows.
    pub at_rate_limit: bool,
    /// Its group or its topic is paused.
    pub group_paused: bool,
    /// Live instances that run its group.
    pub instances: u64,
    /// How many messages it starts for each of an ordinary tenant's.
    pub weight: u32,
    /// Its limits. The group's own hold beside them.
    pub limits: LimitsInForce,
}

impl TenantStats {
    /// Everything that keeps its messages from starting, in words. With none, it only waits for its turn.
    pub fn hindrances(&self) -> impl Iterator<Item = String> + use<> {
        let held = self.held_until.map(|at| format!("held until {}", format_rfc3339_seconds(at)));
        let all = [
            (self.paused, "paused"),
            (self.at_concurrency, "at its concurrency"),
            (self.at_rate_limit, "at its rate limit"),
            (self.group_paused, "group paused"),
            (self.instances == 0, "no instance"),
        ];
        held.into_iter().chain(all.into_iter().filter(|it| it.0).map(|it| it.1.into()))
    }

    /// Each of its limits in words, and its weight unless that is 1.
    pub fn settings(&self) -> impl Iterator<Item = String> + use<> {
        self.limits.words().chain((self.weight != 1).then(|| format!("weight {}", self.weight)))
    }
}

/// The first tenants of a [`TenantView`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TenantReport {
    /// In the order of the view.
    pub tenants: Vec<TenantStats>,
    /// The search stopped early, so a tenant that belongs among these may be missing.
    pub capped: bool,
}
