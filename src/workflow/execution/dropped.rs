//! Noting the calls that are dropped before they return: by a `select!`, a `try_join!` or a cancel.

use std::collections::HashSet;

use super::rejoin::{Dropped, HALFWAY, Rejoin, took_effect};
use super::{Execution, Phase, State};
use crate::records::{StepKind, StepStatus};
use crate::store::workflow::Record;
use crate::workflow::names::check_name;

/// A call of the function, from its first poll until it returns or is dropped.
pub(crate) struct Call<'a> {
    execution: &'a Execution,
    name: String,
    kind: StepKind,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let (state, name, kind) =
            (&mut *self.execution.lock(), std::mem::take(&mut self.name), self.kind);
        let (halfway, record) = (state.attempting.remove(&name), state.history.get(&name));
        let has_returned = record.is_some_and(|it| it.is_answer() && it.seq == state.answered);
        match &mut state.phase {
            Phase::Rejoin(rejoin) if has_returned => _ = rejoin.names.remove(&name),
            Phase::Function if !has_returned => state.note_drop(name, kind, halfway),
            _ => {}
        }
    }
}

impl State {
    fn note_drop(&mut self, name: String, kind: StepKind, halfway: bool) {
        let (now, record) = (self.clock.now(), self.history.get(&name).cloned());
        let halfway = halfway || (self.cut_short && kind == StepKind::Step && record.is_none());
        let status = StepStatus::Cancelled;
        match record {
            _ if halfway => {
                let record = record.unwrap_or_else(|| Record::new(&name, Some(kind), now));
                self.record(Record {
                    status,
                    due: Some(now),
                    error: Some(HALFWAY.into()),
                    ..record
                });
            }
            None => return,
            Some(_) if matches!(kind, StepKind::Child | StepKind::FanOut) => {}
            Some(record) if record.is_finished() => {}
            Some(record) => self.record(Record { status, ..record }),
        }
        if matches!(kind, StepKind::Step | StepKind::Transaction | StepKind::Child) {
            let (after, place) = (self.answered, self.compensations.len());
            self.dropped.push(Dropped { name, after, place });
        }
    }

    /// The pass that follows the present phase, if any is left. Later drops come first, so that the
    /// places of earlier ones stay as they are.
    pub(crate) fn next_rejoin(&mut self) -> Option<Rejoin> {
        let history = &self.history;
        // One call's return may have made the function drop the others once more.
        if let Phase::Rejoin(Rejoin { names, count, before, place }) = &mut self.phase {
            names.retain(|name| took_effect(history, name));
            if (1..*count).contains(&names.len()) {
                let (count, names) = (names.len(), std::mem::take(names));
                return Some(Rejoin { names, count, before: *before, place: *place });
            }
        }
        self.dropped.retain(|it| took_effect(history, &it.name));
        let Dropped { after, place, .. } = *self.dropped.last()?;
        let together = self.dropped.extract_if(.., |it| it.after == after);
        let names: HashSet<String> = together.map(|it| it.name).collect();
        Some(Rejoin { count: names.len(), names, before: after, place })
    }
}

impl Execution {
    /// Comes to a step that the function has named.
    pub(crate) async fn enter(&self, name: &str, kind: StepKind) -> Call<'_> {
        match check_name("step name", name) {
            Ok(()) => self.reach(name, kind).await,
            Err(error) => self.stop(error.to_string()).await,
        }
    }

    pub(crate) async fn reach(&self, name: &str, kind: StepKind) -> Call<'_> {
        let reached = self.lock().history.reach(name, kind);
        match reached {
            Ok(()) => Call { execution: self, name: name.into(), kind },
            Err(reason) => self.stop(reason).await,
        }
    }
}
