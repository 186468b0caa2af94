//! Replaying a function for the sake of the calls that it has dropped.
//!
//! A dropped call may have had its effect, and the code behind it would have registered the undo. So before
//! a run compensates, its function is replayed up to each drop, and the dropped calls return in place of
//! the call that made it drop them. Nothing new starts in such a pass.

use std::collections::HashSet;

use super::history::History;
use crate::records::StepStatus;

/// The error of a step that was dropped while its work ran.
pub(crate) const HALFWAY: &str = "it was dropped halfway";

#[derive(Debug)]
pub(crate) struct Dropped {
    pub(crate) name: String,
    /// The `seq` of the answer after which it was dropped.
    pub(crate) after: u32,
    /// How many compensations were registered by then.
    pub(crate) place: usize,
}

/// One pass of the function, for calls that were dropped together.
#[derive(Debug)]
pub(crate) struct Rejoin {
    /// Those that have yet to return.
    pub(crate) names: HashSet<String>,
    /// How many there were.
    pub(crate) count: usize,
    /// Other calls return only if their `seq` is lower.
    pub(crate) before: u32,
    /// Where the next compensation belongs.
    pub(crate) place: usize,
}

impl Rejoin {
    /// Whether the call of this name has no part in this pass, and so must not return.
    pub(crate) fn excludes(&self, history: &History, name: &str) -> bool {
        match self.names.contains(name) {
            true => !took_effect(history, name),
            false => !history.get(name).is_some_and(|it| it.is_answer() && it.seq < self.before),
        }
    }
}

/// Whether a dropped call has had its effect, or has to be finished to find that out.
pub(crate) fn took_effect(history: &History, name: &str) -> bool {
    history.get(name).is_some_and(|record| {
        record.status == StepStatus::Done
            || (record.is_dropped() && record.error.as_deref() == Some(HALFWAY))
    })
}
