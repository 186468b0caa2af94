//! Setting the limits of a group or a tenant, by a form and as JSON.

use std::collections::HashMap;
use std::str::FromStr;

use askama::Template;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Form, Json};
use serde::Deserialize;

use super::{Answer, Visitor, render};
use crate::admin::{Filter, Limit, LimitChange, LimitsInForce, SetBy, TenantView};
use crate::dashboard::api::NoQuery;
use crate::dashboard::jobs::{author, detached};
use crate::dashboard::notice::Notice;
use crate::dashboard::problem::Problem;
use crate::dashboard::query::{self, Selection};
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;
use crate::dashboard::{App, Database};

type Fields = HashMap<String, String>;

struct Input {
    name: String,
    label: String,
    example: &'static str,
    /// What an operator had set when the form was made.
    was: String,
    value: String,
    in_force: String,
}

impl Input {
    fn new<T: ToString>(name: String, example: &'static str, limit: Option<Limit<T>>) -> Self {
        let limit = limit.map(|it| (it.value.to_string(), it.set_by));
        let own = limit.iter().find(|it| it.1 == SetBy::Operator);
        let was = own.map_or(String::new(), |it| it.0.clone());
        Self {
            label: name.replace('_', " ").replace("tenant", "each tenant's").capitalised(),
            in_force: limit.map_or("no limit".into(), |(value, by)| format!("{value} ({by})")),
            value: was.clone(),
            name,
            example,
            was,
        }
    }

    fn pair(prefix: &str, limits: LimitsInForce) -> [Self; 2] {
        [
            Self::new(format!("{prefix}concurrency"), "Such as 5", limits.concurrency),
            Self::new(format!("{prefix}rate_limit"), "Such as 10/s", limits.rate_limit),
        ]
    }
}

#[derive(Template)]
#[template(path = "limits.html")]
struct Limits {
    v: Visit,
    filter: Filter,
    inputs: Vec<Input>,
    warning: Option<String>,
    reason: String,
}

impl Limits {
    async fn read(app: &Database, v: Visit, filter: Filter) -> Result<Self, Problem> {
        if filter.topic.is_none() || filter.group.is_none() {
            return Err(Problem::invalid("the filter must name a topic and a group"));
        }
        let inputs: Option<Vec<Input>> = if filter.names_tenant() {
            let found = app.admin.tenants(&filter, TenantView::Backlog, 1).await?.tenants.pop();
            found.map(|it| {
                let set =
                    (it.weight != 1).then_some(Limit { value: it.weight, set_by: SetBy::Operator });
                let weight = Input::new("weight".into(), "Such as 3", set);
                let weight = Input { in_force: it.weight.to_string(), ..weight };
                Input::pair("", it.limits).into_iter().chain([weight]).collect()
            })
        } else {
            let found = app.admin.stats().await?.into_iter().find(|it| it.filter() == filter);
            found.map(|it| {
                let tenants = Input::pair("tenant_", it.tenant_limits);
                Input::pair("", it.group_limits).into_iter().chain(tenants).collect()
            })
        };
        let inputs = inputs.ok_or_else(|| Problem::not_found("there is no such group"))?;
        Ok(Self { v, filter, inputs, warning: None, reason: String::new() })
    }
}

pub(super) async fn form(
    Extension(app): App,
    Extension(v): Visitor,
    Selection { filter, .. }: Selection,
) -> Answer {
    if v.read_only {
        return Err(Problem::read_only());
    }
    render(Limits::read(&app, v, filter).await?)
}

/// A field that was not edited changes nothing, so that it cannot undo what someone else has set since.
fn edited<T: FromStr>(fields: &Fields, name: &str) -> Result<Option<Option<T>>, Problem> {
    let was = fields.get(&format!("was_{name}")).map_or("", String::as_str);
    let Some(text) = fields.get(name).map(|text| text.trim()).filter(|text| *text != was) else {
        return Ok(None);
    };
    let form = if name.ends_with("rate_limit") { "a rate such as 10/s" } else { "a whole number" };
    let unreadable = |_| Problem::invalid(format!("{text:?} is not {form}"));
    (!text.is_empty()).then(|| text.parse()).transpose().map(Some).map_err(unreadable)
}

pub(super) async fn submit(
    Extension(app): App,
    Extension(v): Visitor,
    Selection { filter, .. }: Selection,
    Form(fields): Form<Fields>,
) -> Answer {
    let reason = fields.get("reason").cloned().unwrap_or_default();
    let outcome = async {
        let limits = LimitChange {
            concurrency: edited(&fields, "concurrency")?,
            rate_limit: edited(&fields, "rate_limit")?,
            weight: edited(&fields, "weight")?,
            tenant_concurrency: edited(&fields, "tenant_concurrency")?,
            tenant_rate_limit: edited(&fields, "tenant_rate_limit")?,
        };
        Request { filter: filter.clone(), limits, reason: reason.clone() }.run(&app, &v).await
    };
    match outcome.await {
        Err(problem) if problem.status == StatusCode::BAD_REQUEST => {
            let mut page = Limits::read(&app, v, filter).await?;
            for input in &mut page.inputs {
                let sent = |name: &str| fields.get(name).cloned().unwrap_or_default();
                (input.value, input.was) =
                    (sent(&input.name), sent(&format!("was_{}", input.name)));
            }
            let page = render(Limits { warning: Some(problem.text), reason, ..page })?;
            Ok((problem.status, page).into_response())
        }
        outcome => outcome.map(|()| Notice::LimitsSet.at(&v.base, &v.home_of(&filter))),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Request {
    filter: Filter,
    limits: LimitChange,
    #[serde(default)]
    reason: String,
}

impl Request {
    async fn run(self, app: &Database, v: &Visit) -> Result<(), Problem> {
        let (admin, by) = (app.admin.clone(), author(&v.who, &self.reason)?);
        detached(async move { admin.set_limits(&self.filter, self.limits, &by).await }).await
    }
}

pub(super) async fn json(
    Extension(app): App,
    Extension(v): Visitor,
    _: NoQuery,
    Json(request): Json<Request>,
) -> Answer {
    request.run(&app, &v).await.map(|()| StatusCode::NO_CONTENT.into_response())
}
