//! Making a change: the dry run and the reason, then its progress.

use std::time::Duration;

use askama::Template;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Form};
use serde::Deserialize;

use super::{Answer, Visitor, render};
use crate::admin::{Filter, Preview, Status};
use crate::dashboard::App;
use crate::dashboard::action::{Action, Order};
use crate::dashboard::api::{ActionPath, IdPath};
use crate::dashboard::headers::see_other;
use crate::dashboard::jobs::{Job, Progress};
use crate::dashboard::notice::Notice;
use crate::dashboard::problem::Problem;
use crate::dashboard::query::{self, Selection};
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;

/// A change that takes longer gets a page of its own, with its progress.
const PATIENCE: Duration = Duration::from_secs(1);
const ERRORS_SHOWN: usize = 20;

/// The page that shows what a change is about.
fn home(v: &Visit, Order { action, filter, .. }: &Order) -> String {
    match filter.id {
        _ if !action.is_on_messages() => v.home_of(filter),
        Some(id) => v.message(id),
        None if filter.status == Some(Status::Dead) && !filter.callback_given_up => v.url("/dead"),
        None => v.list(filter),
    }
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct Confirm {
    home: String,
    v: Visit,
    order: Order,
    preview: Option<Preview>,
    /// Why it will be refused, or just was.
    warning: Option<String>,
    reason: String,
}

impl Confirm {
    fn is_idle(&self) -> bool {
        self.preview.as_ref().is_some_and(|it| it.outcome.changed == 0 && !it.outcome.capped)
    }

    /// On a long page, a focus on the reason would scroll past the errors.
    fn is_short(&self) -> bool {
        self.preview.as_ref().is_none_or(|preview| preview.errors.len() <= 3)
    }

    fn rarer_errors(&self) -> Option<String> {
        let rest = self.preview.as_ref()?.errors.get(ERRORS_SHOWN..)?;
        let messages = rest.iter().map(|error| error.count.value).sum::<u64>().of("message");
        (!rest.is_empty())
            .then(|| format!("{}, of {messages}", (rest.len() as u64).of("rarer error")))
    }

    fn for_all_groups(&self) -> String {
        self.v.change(self.order.action, Filter { group: None, ..self.order.filter.clone() })
    }

    fn title(&self) -> String {
        let Order { action, filter, .. } = &self.order;
        let object = match self.preview.as_ref().map(|preview| preview.outcome) {
            Some(would) if would.capped => format!("at least {}", would.changed.of("message")),
            Some(would) => would.changed.of("message"),
            None if action.is_removal() => return action.label().into(),
            None if filter.names_tenant() => "tenant".into(),
            None => if filter.group.is_some() { "group" } else { "topic" }.into(),
        };
        action.on(&object)
    }
}

pub(super) async fn confirm(
    Extension(app): App,
    Extension(v): Visitor,
    Path(ActionPath { action }): Path<ActionPath>,
    Selection { filter, .. }: Selection,
) -> Answer {
    if v.read_only {
        return Err(Problem::read_only());
    }
    let order = Order { action, filter, force: false };
    let (preview, warning) = (order.preview(&app.admin).await?, order.objection(&app.admin).await?);
    render(Confirm { home: home(&v, &order), v, order, preview, warning, reason: String::new() })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Confirmed {
    #[serde(default)]
    reason: String,
    #[serde(default)]
    force: bool,
    expected: Option<u64>,
    /// Where a backfill starts, as a browser's date field gives it.
    #[serde(default)]
    since: String,
}

pub(super) async fn submit(
    Extension(app): App,
    Extension(v): Visitor,
    Path(ActionPath { action }): Path<ActionPath>,
    Selection { mut filter, .. }: Selection,
    Form(form): Form<Confirmed>,
) -> Answer {
    filter.since = query::since(form.since)?.or(filter.since);
    let order = Order { action, filter, force: form.force };
    let mut job = app.jobs.start(&app.admin, order, &v.who, &form.reason, form.expected)?;
    let Ok(outcome) = tokio::time::timeout(PATIENCE, job.ended()).await else {
        return Ok(see_other(&v.url(&format!("/jobs/{}", job.id))));
    };
    let outcome = match outcome {
        // The form has the cure, which is to force it.
        Err(problem) if action.is_removal() && problem.status == StatusCode::CONFLICT => {
            let (home, warning) = (home(&v, &job.order), format!("Not removed: {}", problem.text));
            let (order, warning, reason) = (job.order, Some(warning), form.reason);
            let page = render(Confirm { home, v, order, preview: None, warning, reason })?;
            return Ok((problem.status, page).into_response());
        }
        outcome => outcome?,
    };
    Ok(Notice::new(action, outcome).at(&v.base, &home(&v, &job.order)))
}

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage {
    home: String,
    v: Visit,
    job: Job,
    progress: Progress,
}

pub(super) async fn job(
    Extension(app): App,
    Extension(mut v): Visitor,
    Path(IdPath { id }): Path<IdPath>,
) -> Answer {
    let unknown = "this process does not know that change: the audit log shows how far it has come";
    let job = app.jobs.find(id).ok_or_else(|| Problem::not_found(unknown))?;
    v.jobs.retain(|job| job.id != id);
    render(JobPage { home: home(&v, &job.order), v, progress: job.progress(), job })
}
