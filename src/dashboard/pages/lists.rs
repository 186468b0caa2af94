//! Dead letters, held keys, schedules, instances and the audit log.

use askama::Template;
use axum::extract::{Query, State};
use axum::{Extension, Json};

use super::{Answer, Visitor, render};
use crate::admin::{
    AuditEntry, Count, Entry, ErrorGroup, Filter, InstanceInfo, ScheduleInfo, Status,
};
use crate::dashboard::App;
use crate::dashboard::action::Action;
use crate::dashboard::api::{self, AuditQuery};
use crate::dashboard::query::Selection;
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;

#[derive(Template)]
#[template(path = "dead.html")]
struct Dead {
    v: Visit,
    errors: Vec<ErrorGroup>,
    hidden: u64,
    total: Count,
    all: Filter,
}

pub(super) async fn dead(State(app): App, Extension(v): Visitor) -> Answer {
    /// Errors with a word of their own in each can make as many lots as there are dead letters.
    const MOST_LOTS: usize = 200;
    let mut errors = app.admin.dead_by_error().await?;
    let total = errors.iter().map(|error| error.count).sum();
    let hidden = errors.len().saturating_sub(MOST_LOTS) as u64;
    errors.truncate(MOST_LOTS);
    render(Dead { v, errors, hidden, total, all: Filter::new().status(Status::Dead) })
}

#[derive(Template)]
#[template(path = "keys.html")]
struct Keys {
    v: Visit,
    entries: Vec<Entry>,
    next: Option<String>,
}

impl Keys {
    /// The messages that wait for this one.
    fn waiting(&self, entry: &Entry) -> String {
        let pending = Filter::new().topic(&entry.topic).status(Status::Pending);
        self.v.list(Filter {
            group: entry.state.group.clone(),
            ordering_key: entry.ordering_key.clone(),
            ..pending
        })
    }
}

pub(super) async fn keys(app: App, Extension(v): Visitor, selection: Selection) -> Answer {
    let Json(page) = api::keys(app, selection).await?;
    render(Keys { next: v.next_page(&Filter::new(), page.next), v, entries: page.entries })
}

#[derive(Template)]
#[template(path = "schedules.html")]
struct Schedules {
    v: Visit,
    schedules: Vec<ScheduleInfo>,
}

pub(super) async fn schedules(State(app): App, Extension(v): Visitor) -> Answer {
    render(Schedules { v, schedules: app.admin.schedules().await? })
}

#[derive(Template)]
#[template(path = "instances.html")]
struct Instances {
    v: Visit,
    instances: Vec<InstanceInfo>,
}

pub(super) async fn instances(State(app): App, Extension(v): Visitor) -> Answer {
    render(Instances { v, instances: app.admin.instances().await? })
}

#[derive(Template)]
#[template(path = "audit.html")]
struct Audit {
    v: Visit,
    entries: Vec<AuditEntry>,
    next: Option<String>,
}

pub(super) async fn audit(
    State(app): App,
    Extension(v): Visitor,
    Query(query): Query<AuditQuery>,
) -> Answer {
    let entries = app.admin.audit_log(query.before, query.limit).await?;
    let last = entries.last().filter(|_| entries.len() == query.limit);
    let next = last.map(|last| v.link_with("/audit", &Filter::new(), "before", last.id));
    render(Audit { v, entries, next })
}
