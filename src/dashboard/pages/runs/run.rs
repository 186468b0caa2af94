//! One run, with its steps on a timeline.

use std::time::{Duration, SystemTime};

use askama::Template;
use axum::Extension;
use axum::extract::Query;

use super::change::Repair;
use super::run_query::RunQuery;
use super::{address, tone};
use crate::admin::{RunInfo, RunStatus, StepInfo, StepStatus};
use crate::dashboard::App;
use crate::dashboard::pages::{Answer, Visitor, render};
use crate::dashboard::show::*;
use crate::dashboard::visit::Visit;

const STEPS: usize = 200;
/// In hundredths of the timeline, so that a quick step can be seen.
const NARROWEST_BAR: f64 = 1.0;

#[derive(Template)]
#[template(path = "run.html")]
struct RunPage {
    v: Visit,
    run: RunInfo,
    steps: Vec<StepInfo>,
    next: Option<String>,
    /// Where the timeline ends.
    end: SystemTime,
}

impl RunPage {
    fn list(&self) -> String {
        address(&self.v, &self.run.workflow, None, None)
    }

    /// The link and label of each change that fits the run's status.
    fn buttons(&self) -> Vec<(String, &'static str)> {
        let offered: &[Repair] = match self.run.status {
            _ if self.v.read_only => &[],
            RunStatus::Stuck => &[Repair::Retry, Repair::Signal, Repair::Cancel],
            RunStatus::Failed => &[Repair::Retry],
            status if status.is_finished() => &[],
            _ => &[Repair::Signal, Repair::Cancel],
        };
        offered.iter().map(|repair| (repair.address(&self.v, &self.run), repair.label())).collect()
    }

    fn length(&self) -> Duration {
        self.end.duration_since(self.run.created_at).unwrap_or_default()
    }

    fn took(&self, step: &StepInfo) -> Duration {
        let end = if step.status == StepStatus::Waiting { self.end } else { step.updated_at };
        end.duration_since(step.started_at).unwrap_or_default()
    }

    /// The left edge and the width of a step's bar, in percent.
    fn bar(&self, step: &StepInfo) -> (String, String) {
        let whole = self.length().max(Duration::from_millis(1));
        let percent = |span: Duration| span.div_duration_f64(whole).min(1.0) * 100.0;
        let width = percent(self.took(step)).max(NARROWEST_BAR);
        let left = percent(step.started_at.duration_since(self.run.created_at).unwrap_or_default());
        (format!("{:.1}%", left.min(100.0 - width)), format!("{width:.1}%"))
    }

    fn step_tone(&self, step: &StepInfo) -> &'static str {
        match step.status {
            StepStatus::Done => "done",
            StepStatus::Failed => "dead",
            StepStatus::Waiting | StepStatus::TimedOut => "warn",
            _ => "closed",
        }
    }

    fn result<'a>(&self, step: &'a StepInfo) -> Option<&'a str> {
        step.result
            .as_deref()
            .filter(|result| !matches!(*result, "" | "null") && step.fan_out.is_none())
    }
}

pub(super) async fn page(
    Extension(app): App,
    Extension(v): Visitor,
    Query(query): Query<RunQuery>,
) -> Answer {
    let run = query.find(&app).await?;
    let steps = app.admin.timeline(run.id, query.after, STEPS).await?;
    let here = v.run("/run", &run.workflow, &run.key);
    let next = steps.get(STEPS - 1).map(|last| format!("{here}&after={}", last.position));
    render(RunPage { end: run.ended_at.unwrap_or_else(SystemTime::now), v, run, steps, next })
}
