//! Reading where runs stand: for those who wait for a result, and for operators.

use std::collections::HashMap;
use std::sync::Arc;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::RUNS;
use super::fan_out::Part;
use super::inbox::{RunKey, is_the_run};
use super::record::{Mark, Record};
use super::sets::tally;
use crate::records::{RunInfo, RunStatus, Status, StepInfo, StepKind, StepStatus};
use crate::store::failures::LAST_ERROR;
use crate::store::sql::{NOW, fetch, get, list, micros, optional_text, text};
use crate::store::{Result, RowId, Store};
use crate::time::Micros;

const SHOWN_BYTES: usize = 1000;

/// A run, without its steps.
#[derive(Clone, Debug)]
pub(crate) struct Summary {
    pub(crate) info: RunInfo,
    pub(super) row: RowId,
    /// Its result, if it is done and that was asked for.
    pub(crate) result: Option<Vec<u8>>,
}

/// `messages` is `FROM` and `WHERE` for rows `m` of `mq_message`.
pub(super) async fn summaries(
    conn: &mut MySqlConnection,
    messages: &str,
    with_results: bool,
) -> Result<Vec<Summary>> {
    let sql = format!(
        "SELECT m.id, m.copy, m.topic, m.dedup_key, m.tenant, m.status, m.execute_at > {NOW} AS waits,
            {created} AS created, {updated} AS updated,
            IF(m.status >= 3 OR (m.status = 0 AND m.retry_count > 0), {LAST_ERROR}, NULL) AS error {messages}",
        created = micros("m.created_at"),
        updated = micros("m.updated_at"),
    );
    let found = fetch(conn, sql).await?;
    if found.is_empty() {
        return Ok(Vec::new());
    }
    // Read second, because a run's end is recorded before its message ends.
    let ids = found.iter().map(|row| get::<u64>(row, "id")).collect::<Result<Vec<_>>>()?;
    let sql = format!(
        "SELECT {} FROM mq_step WHERE run_id IN ({}) AND seq IN ({})",
        Record::columns(&format!(
            "IF({with_results} OR seq = {}, result, '')",
            Mark::Progress as u32
        )),
        list(ids),
        list([Mark::Progress, Mark::Undo, Mark::End].map(|mark| mark as u32)),
    );
    let mut marks = HashMap::new();
    for row in fetch(conn, sql).await? {
        let (id, record) = Record::read(&row)?;
        marks.insert((id, record.seq), record);
    }
    found.iter().map(|row| summary(row, &mut marks, with_results)).collect()
}

fn summary(
    found: &MySqlRow,
    marks: &mut HashMap<(u64, u32), Record>,
    with_result: bool,
) -> Result<Summary> {
    let row = RowId::read(found)?;
    let [progress, undo, end] =
        [Mark::Progress, Mark::Undo, Mark::End].map(|mark| marks.remove(&(row.id, mark as u32)));
    let status =
        match (end.as_ref().map(|end| end.status), Status::from_column(get(found, "status")?)) {
            (Some(StepStatus::Done), _) | (None, Status::Done) => RunStatus::Done,
            (Some(StepStatus::Failed), _) => RunStatus::Failed,
            (Some(_), _) | (None, Status::Closed) => RunStatus::Cancelled,
            (None, Status::Dead) => RunStatus::Stuck,
            (None, Status::Running) => RunStatus::Running,
            (None, Status::Pending) if get(found, "waits")? => RunStatus::Waiting,
            (None, Status::Pending) => RunStatus::Pending,
        };
    let ended = end.as_ref().map_or(Micros(get(found, "updated")?), |end| end.updated_at);
    let compensating = undo.is_some() && !status.is_finished();
    let (error, result) = match end {
        Some(end) => {
            (end.error, Some(end.result).filter(|_| with_result && status == RunStatus::Done))
        }
        None => (optional_text(found, "error")?.or(undo.and_then(|undo| undo.error)), None),
    };
    let topic = text(found, "topic")?;
    let info = RunInfo {
        id: row.id,
        workflow: topic.strip_prefix(RUNS).unwrap_or_default().into(),
        key: text(found, "dedup_key")?,
        tenant: optional_text(found, "tenant")?,
        status,
        compensating,
        error,
        progress: progress.and_then(|progress| serde_json::from_slice(&progress.result).ok()),
        result: result.as_deref().map(|result| String::from_utf8_lossy(result).into()),
        waiting_for: Vec::new(),
        created_at: Micros(get(found, "created")?).to_system(),
        ended_at: status.is_finished().then(|| ended.to_system()),
    };
    Ok(Summary { info, row, result })
}

impl Store {
    /// One answer for each of the runs, with its result.
    pub(crate) async fn find_runs(&self, runs: &[Arc<RunKey>]) -> Result<Vec<Option<Summary>>> {
        let messages = RunKey::messages(runs.iter().map(|run| &**run));
        let found = self.work.insist(|conn| Box::pin(summaries(conn, &messages, true))).await?;
        let key = |it: Summary| (RunKey::new(&it.info.workflow, &it.info.key), it);
        let found: HashMap<RunKey, Summary> = found.into_iter().map(key).collect();
        Ok(runs.iter().map(|run| found.get(run).cloned()).collect())
    }

    /// The runs among these messages, in no order. A start that was a duplicate is none.
    pub(crate) async fn runs_by_id(&self, ids: &[u64]) -> Result<Vec<RunInfo>> {
        let messages = format!(
            "FROM mq_message m FORCE INDEX (PRIMARY) WHERE m.id IN ({}) AND {} AND NOT EXISTS (SELECT 1
            FROM mq_dedup d WHERE d.topic = m.topic AND d.dedup_key = m.dedup_key AND d.message_id <> m.id)",
            list(ids.iter().chain([&0])),
            is_the_run(),
        );
        let found = self.admin.insist(|conn| Box::pin(summaries(conn, &messages, false))).await?;
        Ok(found.into_iter().map(|summary| summary.info).collect())
    }

    pub(crate) async fn run_steps(
        &self,
        run: u64,
        after: u32,
        limit: usize,
        only_waiting: bool,
    ) -> Result<Vec<StepInfo>> {
        let sql = format!(
            "SELECT {columns} FROM mq_step WHERE run_id = {run} AND seq > {after} AND kind IS NOT NULL
            AND (status = {waiting} OR NOT {only_waiting}) ORDER BY seq LIMIT {limit}",
            columns = Record::columns(&format!("LEFT(result, {SHOWN_BYTES})")),
            waiting = StepStatus::Waiting as u8,
        );
        let mut steps = Vec::new();
        for row in self.query(sql).await? {
            let (_, record) = Record::read(&row)?;
            let (kind, done) =
                (record.kind.unwrap_or(StepKind::Step), record.status == StepStatus::Done);
            let result = Some(&record.result).filter(|result| done && !result.is_empty());
            let set = record.target.as_deref().filter(|_| kind == StepKind::FanOut);
            let fan_out = match set.and_then(Part::of_signal) {
                Some(set) => Some(self.admin.insist(|conn| Box::pin(tally(conn, set))).await?),
                None => None,
            };
            steps.push(StepInfo {
                fan_out,
                position: record.seq,
                kind,
                status: record.status,
                failures: record.failures,
                result: result.map(|result| String::from_utf8_lossy(result).into()),
                started_at: record.started_at.to_system(),
                updated_at: record.updated_at.to_system(),
                due_at: record.due.filter(|_| !record.is_finished()).map(Micros::to_system),
                target: record.target.filter(|_| kind != StepKind::FanOut),
                error: record.error,
                name: record.name,
            });
        }
        Ok(steps)
    }
}
