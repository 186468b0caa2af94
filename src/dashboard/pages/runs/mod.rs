//! The runs of workflows: their list, as a page and as JSON.

mod change;
mod run;
mod run_query;

use std::sync::Arc;

use askama::Template;
use axum::extract::Query;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde::Deserialize;

use super::{Answer, Visitor, render};
use crate::admin::{Cursor, RunInfo, RunPage, RunStatus, StepInfo};
use crate::dashboard::api::{FindQuery, a_page};
use crate::dashboard::headers::see_other;
use crate::dashboard::problem::Problem;
use crate::dashboard::query;
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;
use crate::dashboard::{App, Dashboard};

type Reply<T> = Result<Json<T>, Problem>;

pub(super) fn routes() -> Router<Arc<Dashboard>> {
    Router::new()
        .route("/runs", get(page))
        .route("/runs/run", get(run::page))
        .route("/runs/change/{mq_action}", get(change::confirm).post(change::submit))
        .route("/api/workflows", get(workflows))
        .route("/api/runs", get(list))
        .route("/api/runs/find", get(find))
        .route("/api/runs/timeline", get(timeline))
        .route("/api/runs/change/{mq_action}", post(change::json))
}

/// The class that gives a status its colour.
fn tone(status: RunStatus) -> &'static str {
    match status {
        RunStatus::Stuck | RunStatus::Failed => "dead",
        RunStatus::Waiting => "warn",
        status => status.as_str(),
    }
}

#[derive(Template)]
#[template(path = "runs.html")]
struct Runs {
    v: Visit,
    workflows: Vec<String>,
    workflow: String,
    status: Option<RunStatus>,
    key: String,
    runs: Vec<RunInfo>,
    next: Option<String>,
}

fn address(v: &Visit, workflow: &str, status: Option<RunStatus>, after: Option<Cursor>) -> String {
    let pairs = [
        Some(("workflow".into(), workflow.into())),
        status.map(|status| ("status".into(), status.to_string())),
        after.map(|after| ("after".into(), after.to_string())),
    ];
    query::address(v.url("/runs"), &Vec::from_iter(pairs.into_iter().flatten()))
}

impl Runs {
    /// The link and label of each status, and whether it is the one shown.
    fn tabs(&self) -> Vec<(String, String, bool)> {
        let tab = |status: Option<RunStatus>| {
            let label = status.map_or("all", RunStatus::as_str).capitalised();
            let current = status == self.status && self.key.is_empty();
            (address(&self.v, &self.workflow, status, None), label, current)
        };
        [None].into_iter().chain(RunStatus::ALL.iter().copied().map(Some)).map(tab).collect()
    }

    fn link_to(&self, workflow: &str) -> String {
        address(&self.v, workflow, self.status, None)
    }
}

#[derive(Deserialize)]
struct PageQuery {
    workflow: Option<String>,
    status: Option<RunStatus>,
    after: Option<String>,
    #[serde(default)]
    key: String,
}

async fn page(
    Extension(app): App,
    Extension(v): Visitor,
    Query(query): Query<PageQuery>,
) -> Answer {
    let PageQuery { workflow, status, after, key } = query;
    let workflows = app.admin.workflows().await?;
    let workflow = workflow.or(workflows.first().cloned()).unwrap_or_default();
    let (mut runs, mut next) = (Vec::new(), None);
    if !key.is_empty() {
        runs = app.admin.find_runs(&key).await?;
        if let [only] = &runs[..] {
            return Ok(see_other(&v.run("/run", &only.workflow, &only.key)));
        }
    } else if !workflow.is_empty() {
        let after = after.map(|after| after.parse()).transpose()?;
        let page = app.admin.runs(&workflow, status, after, query::PAGE).await?;
        (runs, next) = (page.runs, page.next.map(|at| address(&v, &workflow, status, Some(at))));
    }
    render(Runs { v, workflows, workflow, status, key, runs, next })
}

async fn workflows(Extension(app): App) -> Reply<Vec<String>> {
    Ok(Json(app.admin.workflows().await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    workflow: String,
    status: Option<RunStatus>,
    after: Option<String>,
    #[serde(default = "a_page")]
    limit: usize,
}

async fn list(Extension(app): App, Query(query): Query<ListQuery>) -> Reply<RunPage> {
    let after = query.after.map(|after| after.parse()).transpose()?;
    Ok(Json(app.admin.runs(&query.workflow, query.status, after, query.limit).await?))
}

async fn find(Extension(app): App, Query(query): Query<FindQuery>) -> Reply<Vec<RunInfo>> {
    Ok(Json(app.admin.find_runs(&query.key).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TimelineQuery {
    id: u64,
    after: Option<u32>,
    #[serde(default = "a_page")]
    limit: usize,
}

async fn timeline(Extension(app): App, Query(query): Query<TimelineQuery>) -> Reply<Vec<StepInfo>> {
    Ok(Json(app.admin.timeline(query.id, query.after, query.limit).await?))
}
