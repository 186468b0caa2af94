//! The overview, of everything or of one topic or group.

use std::borrow::Borrow;

use askama::Template;
use axum::Extension;
use axum::extract::{Query, State};

use super::{Answer, Visitor, render};
use crate::admin::{Count, Filter, GroupStats, Status};
use crate::dashboard::App;
use crate::dashboard::action::Action;
use crate::dashboard::api::HistoryQuery;
use crate::dashboard::chart::{self, Chart};
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;

/// A count, which is both a tile and a column of the table.
struct Measure {
    label: &'static str,
    hint: &'static str,
    /// The list that it links to.
    status: Status,
    count: fn(&GroupStats) -> Count,
}

const MEASURES: &[Measure] = &[
    Measure {
        label: "Ready",
        hint: "due, waiting for a handler",
        status: Status::Pending,
        count: |s| s.ready,
    },
    Measure {
        label: "Running",
        hint: "claimed by an instance",
        status: Status::Running,
        count: |s| s.running,
    },
    Measure {
        label: "Delayed",
        hint: "not due, or to be retried",
        status: Status::Pending,
        count: |s| s.delayed,
    },
    Measure {
        label: "Blocked",
        hint: "behind an ordering key",
        status: Status::Pending,
        count: |s| s.blocked,
    },
    Measure {
        label: "Dead",
        hint: "to be resent or closed",
        status: Status::Dead,
        count: |s| s.dead,
    },
];

impl Measure {
    fn read(&self, stats: &GroupStats) -> Count {
        (self.count)(stats)
    }

    fn total(&self, rows: &[GroupStats]) -> Count {
        rows.iter().map(self.count).sum()
    }

    fn narrow(&self, filter: impl Borrow<Filter>) -> Filter {
        filter.borrow().clone().status(self.status)
    }
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    v: Visit,
    scope: Filter,
    minutes: u32,
    rows: Vec<GroupStats>,
    throughput: Chart,
    lag: Chart,
    done: u64,
    failed: u64,
}

impl Overview {
    /// The link and label of each span of the charts, and whether it is the one shown.
    fn spans(&self) -> [(String, &'static str, bool); 4] {
        [(15, "15 min"), (60, "1 h"), (360, "6 h"), (1440, "24 h")].map(|(minutes, label)| {
            (self.v.link_with("/", &self.scope, "minutes", minutes), label, minutes == self.minutes)
        })
    }

    /// The totals then count a message once for each group. The rows are in the order of their topics.
    fn shares_a_topic(&self) -> bool {
        self.rows.windows(2).any(|pair| pair[0].topic == pair[1].topic)
    }

    /// The tone and the word for how a group stands.
    fn state(&self, row: &GroupStats) -> (&'static str, String) {
        let (tone, word) = match row {
            GroupStats { topic_paused: true, .. } => ("warn", "topic paused"),
            GroupStats { paused: true, .. } => ("warn", "paused"),
            GroupStats { group: None, .. } => ("dead", "not consumed"),
            GroupStats { instances: 0, .. } => ("dead", "no instance"),
            _ => return ("done", row.instances.of("instance")),
        };
        (tone, word.into())
    }

    /// The pause or resume that fits a row. A paused topic must be resumed before its groups.
    fn switch(&self, row: &GroupStats) -> (String, &'static str) {
        let (action, filter, label) = match row {
            GroupStats { topic_paused: true, .. } => {
                (Action::Resume, Filter::new().topic(&row.topic), "Resume topic")
            }
            GroupStats { paused: true, .. } => (Action::Resume, row.filter(), "Resume"),
            _ => (Action::Pause, row.filter(), "Pause"),
        };
        (self.v.change(action, filter), label)
    }

    /// The buttons for the topic or group that is shown.
    fn controls(&self) -> Vec<(String, &'static str)> {
        let change = |action: Action, label| (self.v.change(action, &self.scope), label);
        match self.rows.first() {
            _ if self.v.read_only || self.scope.topic.is_none() => Vec::new(),
            None => Vec::new(),
            Some(row) if self.scope.group.is_some() => {
                vec![self.switch(row), change(Action::RemoveGroup, "Remove group")]
            }
            Some(row) if row.topic_paused => vec![change(Action::Resume, "Resume topic")],
            Some(_) => vec![change(Action::Pause, "Pause topic")],
        }
    }
}

pub(super) async fn page(
    State(app): App,
    Extension(v): Visitor,
    Query(query): Query<HistoryQuery>,
) -> Answer {
    let HistoryQuery { topic, group, minutes } = query;
    let history = app.admin.history(topic.as_deref(), group.as_deref(), minutes).await?;
    let mut rows = app.admin.stats().await?;
    rows.retain(|row| {
        topic.as_ref().is_none_or(|topic| *topic == row.topic)
            && (group.is_none() || group == row.group)
    });
    render(Overview {
        v,
        scope: Filter { topic, group, ..Filter::new() },
        minutes,
        rows,
        throughput: chart::throughput(&history),
        lag: chart::lag(&history),
        done: history.iter().map(|minute| minute.done).fold(0, u64::saturating_add),
        failed: history.iter().map(|minute| minute.failed).fold(0, u64::saturating_add),
    })
}
