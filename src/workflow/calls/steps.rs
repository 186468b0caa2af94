//! Steps: attempting them, retrying them, and answering them from their records.

use std::time::Duration;

use crate::consume::guarded;
use crate::failure::Kind;
use crate::limits::{MILLISECOND, check_bytes, check_duration};
use crate::payload::unencodable;
use crate::records::{StepKind, StepStatus};
use crate::store::workflow::Record;
use crate::workflow::execution::{Active, Execution, Next, Want};
use crate::workflow::{RESULT_BYTES, Step};
use crate::{Decode, Delivery, Encode, Failure};

/// The wait after a failure that an outage explains.
const AFTER_OUTAGE: Duration = Duration::from_secs(1);

/// The bytes to record for a result.
pub(crate) fn encode(value: &impl Encode) -> Result<Vec<u8>, Failure> {
    let bytes = value.to_payload().map_err(unencodable).map_err(Failure::permanent)?;
    check_bytes("result", bytes.len(), 0..=RESULT_BYTES).map_err(Failure::permanent)?;
    Ok(bytes)
}

/// A step's record with its result, and that result as a replay will see it.
pub(super) fn finish<T: Encode + Decode>(record: Record, value: T) -> Result<(Record, T), Failure> {
    let result = encode(&value)?;
    let unreadable = |error| Failure::permanent(format!("its result cannot be read back: {error}"));
    let value = T::from_payload(result.clone()).map_err(unreadable)?;
    Ok((Record { status: StepStatus::Done, result, ..record }, value))
}

impl Execution {
    pub(crate) async fn step<T, F, Fut>(
        &self,
        step: Step,
        kind: StepKind,
        work: F,
    ) -> Result<T, Failure>
    where
        T: Encode + Decode,
        F: FnOnce() -> Fut + Clone + Send,
        Fut: Future<Output = Result<T, Failure>> + Send,
    {
        let attempt = move |record: Record, timeout| async move {
            self.lock().attempting.insert(record.name.clone());
            let outcome = guarded(timeout, work).await;
            self.turn_to_return().await;
            self.lock().attempting.remove(&record.name);
            let (record, value) = finish(record, outcome?)?;
            self.lock().record(record);
            Ok(value)
        };
        self.retry(step, kind, attempt).await
    }

    /// Makes attempts until one has recorded a result, or the step has failed for good.
    pub(super) async fn retry<T: Decode, Fut: Future<Output = Result<T, Failure>>>(
        &self,
        step: Step,
        kind: StepKind,
        attempt: impl FnOnce(Record, Duration) -> Fut + Clone,
    ) -> Result<T, Failure> {
        let (defaults, store, name) = (&self.defaults, &self.engine.instance.store, &step.name);
        let timeout = step.timeout.unwrap_or(defaults.timeout);
        let retry = step.retry.as_ref().unwrap_or(&defaults.retry);
        let own_count = step.max_retries.or(step.retry.as_ref().and_then(|retry| retry.retries()));
        if let Err(error) = retry.check().and(check_duration("the timeout", timeout, MILLISECOND)) {
            return self.stop(format!("step {name:?}: {error}")).await;
        }
        loop {
            let (active, mut record) = match self.next(name, kind, None).await {
                Next::Finished(record) => return self.answer(record).await,
                Next::Begin(active, record) | Next::Resume(active, record) => (active, record),
            };
            self.lock().stop.allow_overtime(timeout.saturating_sub(defaults.longest));
            let outages = store.outages();
            let failure = match attempt.clone()(record.clone(), timeout).await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let delay = match failure.kind {
                Kind::Postpone { delay, .. } => Some(delay),
                Kind::Permanent => None,
                // The ping makes an outage known that only the step has met so far.
                _ if store.ping(AFTER_OUTAGE * 5).await.is_err() || store.outages() != outages => {
                    Some(AFTER_OUTAGE)
                }
                _ if record.failures >= own_count.unwrap_or(defaults.max_retries) => None,
                _ => {
                    record.failures += 1;
                    Some(retry.delay(record.failures))
                }
            };
            self.report(&record, &failure, delay.is_none());
            let Some(delay) = delay else { return self.fail(active, record, failure).await };
            let due = Some(self.lock().clock.after(delay));
            self.lock().record(Record { due, error: Some(failure.reason.clone()), ..record });
            // Only the subscription can hold a tenant back.
            if let Kind::Postpone { whole_tenant: true, .. } = failure.kind {
                drop(active);
                self.turn(Want::Fail).await;
                return self.halt(failure).await;
            }
        }
    }

    fn report(&self, record: &Record, failure: &Failure, last_attempt: bool) {
        let (workflow, id, step, reason) =
            (&*self.run.workflow, self.id, &record.name, &failure.reason);
        let hooks = &self.engine.instance.hooks;
        if hooks.hears_failures() {
            hooks.failed(&Delivery { last_attempt, ..self.delivery.clone() }, failure);
        }
        let postponed = matches!(failure.kind, Kind::Postpone { .. });
        match (!postponed).then(|| self.defaults.failure_log.admit()).flatten() {
            Some(repeats) => tracing::warn!(workflow, id, ?step, ?reason, repeats, "a step failed"),
            None => tracing::debug!(workflow, id, ?step, ?reason, "a step failed"),
        }
    }

    /// Records that a step has failed for good, once the steps beside it have finished, which a
    /// `try_join` would drop halfway.
    pub(super) async fn fail<T>(
        &self,
        active: Active<'_>,
        record: Record,
        failure: Failure,
    ) -> Result<T, Failure> {
        drop(active);
        self.turn(Want::Fail).await;
        let (failures, error) = (record.failures.saturating_add(1), Some(failure.reason));
        let record = Record { status: StepStatus::Failed, failures, error, ..record };
        let failure = failure_of(&record);
        if record.kind != Some(StepKind::Compensation) {
            self.lock().record(record);
            return Err(failure);
        }
        // It stays owed, with a fresh set of retries for when an operator has the run go on.
        let (status, due) = (StepStatus::Waiting, Some(record.started_at));
        self.lock().record(Record { status, due, failures: 0, ..record });
        self.halt(failure).await
    }

    /// What a finished step returns. The first execution and every replay get the same.
    pub(super) async fn answer<T: Decode>(&self, record: Record) -> Result<T, Failure> {
        if record.status != StepStatus::Done {
            return Err(failure_of(&record));
        }
        Ok(self.decode(&record.name, record.result).await)
    }

    pub(super) async fn decode<T: Decode>(&self, name: &str, bytes: Vec<u8>) -> T {
        let reason = match T::from_payload(bytes) {
            Ok(value) => return value,
            Err(error) => format!("what is stored for step {name:?} cannot be decoded: {error}"),
        };
        self.stop(reason).await
    }
}

fn failure_of(Record { name, kind, error, .. }: &Record) -> Failure {
    let what = if *kind == Some(StepKind::Compensation) { "compensation" } else { "step" };
    Failure::permanent(format!("{what} {name:?} failed: {}", error.as_deref().unwrap_or_default()))
}
