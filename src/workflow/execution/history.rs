//! What is recorded of one run, and how far its function has come through that.

use std::collections::{HashMap, HashSet};

use crate::records::{StepKind, StepStatus};
use crate::store::workflow::{Mark, Record};

#[derive(Debug, Default)]
pub(crate) struct History {
    steps: HashMap<String, Record>,
    /// The highest of any record. Every record up to it is known.
    pub(crate) seq: u32,
    /// The highest that has been handed out, perhaps to a transaction that never committed.
    numbered: u32,
    /// Of all results.
    pub(crate) bytes: usize,
    pub(crate) undo: Option<Record>,
    pub(crate) end: Option<Record>,
    /// The names that the function has used.
    reached: HashSet<String>,
    /// The compensations that it has registered, also in an earlier pass.
    registered: HashSet<String>,
    /// The compensations that are owed, and that the function has not registered again.
    missing: HashSet<String>,
    /// The latest step that was loaded, until the function has reached it.
    frontier: Option<String>,
}

impl History {
    pub(crate) fn len(&self) -> usize {
        self.steps.len()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Record> {
        self.steps.get(name)
    }

    /// The children and fan-outs that have begun and not ended.
    pub(crate) fn outstanding(&self) -> Vec<Record> {
        let starts_work =
            |it: &&Record| matches!(it.kind, Some(StepKind::Child | StepKind::FanOut));
        self.steps.values().filter(starts_work).filter(|it| !it.is_finished()).cloned().collect()
    }

    /// Gives a finished step's result away, since it is asked for only once. A call that was dropped
    /// waits again, like one that has just been made.
    pub(crate) fn take(&mut self, name: &str) -> Option<Record> {
        let record = self.steps.get_mut(name)?;
        if record.is_dropped() {
            return Some(Record { status: StepStatus::Waiting, ..record.clone() });
        }
        let result = match record.is_finished() {
            true => std::mem::take(&mut record.result),
            false => record.result.clone(),
        };
        Some(Record { result, ..record.clone() })
    }

    /// Adds records from the database.
    pub(crate) fn load(&mut self, records: Vec<Record>) {
        for record in records {
            let is_known = |it: &String| self.reached.contains(it) || self.registered.contains(it);
            let unreached = Some(record.name.clone()).filter(|it| !is_known(it));
            match record.kind {
                Some(StepKind::Compensation) if record.status == StepStatus::Done => {
                    self.missing.remove(&record.name);
                }
                Some(StepKind::Compensation) => self.missing.extend(unreached),
                Some(_) if !record.is_dropped() => self.frontier = unreached,
                _ => {}
            }
            let size = record.result.len();
            self.add(record, size);
        }
    }

    /// Begins another pass of the function, over all the records.
    pub(crate) fn rewind(&mut self, records: Vec<Record>) {
        *self = Self { registered: std::mem::take(&mut self.registered), ..Self::default() };
        self.load(records);
    }

    /// Returns false if an earlier pass has registered this compensation.
    pub(crate) fn register(&mut self, name: &str) -> bool {
        self.registered.insert(name.into())
    }

    /// A number that nothing else in the run has had.
    pub(crate) fn next_seq(&mut self) -> u32 {
        self.numbered = self.numbered.max(self.seq) + 1;
        self.numbered
    }

    /// Gives a step's new record its place.
    pub(crate) fn number(&mut self, record: &mut Record) {
        (record.seq, record.replaces) =
            (self.next_seq(), self.steps.get(&record.name).map(|it| it.seq));
    }

    /// Takes note of a record whose result has `size` bytes.
    pub(crate) fn add(&mut self, record: Record, size: usize) {
        if record.is(Mark::Undo) {
            self.undo = Some(record);
        } else if record.is(Mark::End) {
            self.end = Some(record);
        } else {
            self.seq = self.seq.max(record.seq);
            self.bytes += if record.is_finished() { size } else { 0 };
            if record.kind.is_some() {
                self.steps.insert(record.name.clone(), record);
            }
        }
    }

    /// Notes that the function has come to a step, or says why its record would be the wrong one.
    pub(crate) fn reach(&mut self, name: &str, kind: StepKind) -> Result<(), String> {
        if !self.reached.insert(name.into()) {
            return Err(format!(
                "the step name {name:?} is used twice: in a loop, put a number or an id into the name"
            ));
        }
        self.missing.remove(name);
        self.frontier.take_if(|frontier| frontier == name);
        let family = |kind| if kind == StepKind::Transaction { StepKind::Step } else { kind };
        match self.steps.get(name).and_then(|record| record.kind) {
            Some(recorded) if family(recorded) != family(kind) => Err(format!(
                "{name:?} was recorded as a {recorded}, but the code makes it a {kind}: give it a new name"
            )),
            _ => Ok(()),
        }
    }

    /// Whether the function has yet to come as far as it had come before.
    pub(crate) fn is_replaying(&self) -> bool {
        self.frontier.is_some()
    }

    /// A compensation that is owed, and that the function has not registered this time.
    pub(crate) fn missing_compensation(&self) -> Option<&str> {
        self.missing.iter().next().map(String::as_str)
    }
}
