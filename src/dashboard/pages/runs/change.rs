//! Cancelling, retrying and signalling a run, by a form and as JSON.

use askama::Template;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Form, Json};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::run_query::RunQuery;
use crate::Raw;
use crate::admin::{RunInfo, StepKind};
use crate::dashboard::api::NoQuery;
use crate::dashboard::jobs::{author, detached};
use crate::dashboard::notice::Notice;
use crate::dashboard::pages::{Answer, Visitor, render};
use crate::dashboard::problem::Problem;
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;
use crate::dashboard::{App, Database};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Repair {
    Cancel,
    Retry,
    Signal,
}

impl Repair {
    pub(super) fn label(self) -> &'static str {
        ["Cancel run", "Retry run", "Send signal"][self as usize]
    }

    pub(super) fn address(self, v: &Visit, run: &RunInfo) -> String {
        let path = ["/change/cancel", "/change/retry", "/change/signal"][self as usize];
        v.run(path, &run.workflow, &run.key)
    }

    fn effect(self) -> &'static str {
        match self {
            Self::Cancel => {
                "Steps that are under way finish, no other starts, and its compensations run."
            }
            Self::Retry => {
                "It goes on from the step that failed, with fresh retries. Finished steps do not run again."
            }
            Self::Signal => "The run takes the signal when it waits for one of this name.",
        }
    }
}

#[derive(Deserialize)]
pub(super) struct RepairPath {
    #[serde(rename = "mq_action")]
    repair: Repair,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Fields {
    signal: String,
    payload: String,
    reason: String,
}

#[derive(Template)]
#[template(path = "run_change.html")]
struct Confirm {
    v: Visit,
    repair: Repair,
    run: RunInfo,
    fields: Fields,
    warning: Option<String>,
}

pub(super) async fn confirm(
    Extension(app): App,
    Extension(v): Visitor,
    Path(RepairPath { repair }): Path<RepairPath>,
    Query(query): Query<RunQuery>,
) -> Answer {
    if v.read_only {
        return Err(Problem::read_only());
    }
    let run = query.find(&app).await?;
    let awaited = run.waiting_for.iter().find(|step| step.kind == StepKind::Signal);
    let signal = awaited.and_then(|step| step.target.clone()).unwrap_or_default();
    render(Confirm {
        v,
        repair,
        run,
        fields: Fields { signal, ..Fields::default() },
        warning: None,
    })
}

pub(super) async fn submit(
    Extension(app): App,
    Extension(v): Visitor,
    Path(RepairPath { repair }): Path<RepairPath>,
    Query(query): Query<RunQuery>,
    Form(fields): Form<Fields>,
) -> Answer {
    let (workflow, key) = (query.workflow.clone(), query.key.clone());
    match apply(&app, &v, repair, (workflow, key), fields.clone()).await {
        Ok(()) => {
            let notice = [Notice::RunCancelled, Notice::RunRetried, Notice::RunSignalled];
            Ok(notice[repair as usize].at(&v.base, &v.run("/run", &query.workflow, &query.key)))
        }
        Err(problem) if problem.status == StatusCode::BAD_REQUEST => {
            let (run, warning) = (query.find(&app).await?, Some(problem.text));
            Ok((problem.status, render(Confirm { v, repair, run, fields, warning })?)
                .into_response())
        }
        Err(problem) => Err(problem),
    }
}

async fn apply(
    app: &Database,
    v: &Visit,
    repair: Repair,
    (workflow, key): (String, String),
    Fields { signal, payload, reason }: Fields,
) -> Result<(), Problem> {
    let (admin, by) = (app.admin.clone(), author(&v.who, &reason)?);
    let payload = Some(payload.trim()).filter(|text| !text.is_empty()).unwrap_or("null");
    // A signal that does not decode would stop the run.
    serde_json::from_str::<serde_json::Value>(payload)
        .map_err(|error| Problem::invalid(format!("the payload is not JSON: {error}")))?;
    let payload = Raw::from(payload);
    detached(async move {
        match repair {
            Repair::Cancel => admin.cancel_run(&workflow, &key, &by).await,
            Repair::Retry => admin.retry_run(&workflow, &key, &by).await,
            Repair::Signal => admin.signal_run(&workflow, &key, &signal, &payload, &by).await,
        }
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Body {
    workflow: String,
    key: String,
    #[serde(default)]
    signal: String,
    payload: Option<Box<RawValue>>,
    #[serde(default)]
    reason: String,
}

pub(super) async fn json(
    Extension(app): App,
    Extension(v): Visitor,
    Path(RepairPath { repair }): Path<RepairPath>,
    _: NoQuery,
    Json(Body { workflow, key, signal, payload, reason }): Json<Body>,
) -> Answer {
    let payload = payload.map(|json| json.get().to_owned()).unwrap_or_default();
    apply(&app, &v, repair, (workflow, key), Fields { signal, payload, reason }).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
