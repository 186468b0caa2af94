//! Undoing a run's work, latest first.

use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};

use super::fan_out;
use crate::Failure;
use crate::records::{StepKind, StepStatus};
use crate::store::workflow::Record;
use crate::workflow::Step;
use crate::workflow::execution::{Execution, Phase, State};
use crate::workflow::names::check_name;

impl Execution {
    /// The registration is recorded too, so that a change of the code cannot lose it unnoticed.
    pub(crate) fn register(
        &self,
        step: Step,
        undo: impl FnOnce(Arc<Execution>, Step) -> BoxFuture<'static, ()> + Send + 'static,
    ) {
        let (mut state, name, kind) = (self.lock(), &step.name, StepKind::Compensation);
        let checked = check_name("step name", name).map_err(|error| error.to_string());
        match checked.and_then(|()| state.history.reach(name, kind)) {
            Err(reason) => _ = state.halt.get_or_insert(Failure::permanent(reason)),
            Ok(()) if state.history.get(name).is_none() => {
                let record = Record::new(name, Some(kind), state.clock.now());
                state.record(Record { status: StepStatus::Registered, ..record });
            }
            Ok(()) => {}
        }
        let State { history, compensations, phase, .. } = &mut *state;
        if history.register(name) {
            let mut last = compensations.len();
            let place =
                if let Phase::Rejoin(rejoin) = phase { &mut rejoin.place } else { &mut last };
            compensations.insert(*place, Box::new(|execution| undo(execution, step)));
            *place += 1;
        }
    }
}

/// The first program that takes the place of the function. It cancels all children and fan-outs at once.
pub(crate) async fn wind_down(execution: Arc<Execution>) -> Result<Vec<u8>, Failure> {
    let (outstanding, execution) = (execution.lock().history.outstanding(), &*execution);
    let cancel = |record: Record| async move {
        match record.kind {
            Some(StepKind::Child) => execution.cancel_child(record).await,
            _ => fan_out::cancel(execution, record).await,
        }
    };
    join_all(outstanding.into_iter().map(cancel)).await;
    Ok(Vec::new())
}

/// The last one.
pub(crate) async fn all(execution: Arc<Execution>) -> Result<Vec<u8>, Failure> {
    let compensations = std::mem::take(&mut execution.lock().compensations);
    for compensation in compensations.into_iter().rev() {
        compensation(execution.clone()).await;
    }
    Ok(Vec::new())
}
