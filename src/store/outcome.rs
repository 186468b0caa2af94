//! What a settle is asked to write, and what it reports back.

use std::collections::HashMap;
use std::time::Duration;

use super::{Counts, Fence, GroupId, Row, RowId, Transition};
use crate::history::Note;
use crate::time::Micros;

/// What becomes of a claimed message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Done,
    Other(Rewrite),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rewrite {
    pub(crate) transition: Transition,
    pub(crate) counts: Counts,
    /// `None` keeps the due time, and with it the message's place.
    pub(crate) delay: Option<Duration>,
    /// What to add to its history, oldest first.
    pub(crate) notes: Vec<Note>,
}

/// What a settle means for the other messages of its run, if it is in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RunPart {
    /// Those before it are done, and those after it go back in line.
    Through,
    /// It counts only for the first of the run. The rest go back in line, with the crash if it was one.
    Front { crashed: bool },
}

/// One claim to end.
#[derive(Debug)]
pub(crate) struct Settle {
    pub(crate) fence: Fence,
    pub(crate) group: GroupId,
    pub(crate) ordered: bool,
    /// Its marks have a debt, so it must not be deleted as it is settled.
    pub(crate) owes: bool,
    pub(crate) outcome: Outcome,
    /// Set if it may be in a run of its ordering key.
    pub(crate) run: Option<RunPart>,
    /// The message's tenant, if all of it is postponed for this long.
    pub(crate) hold: Option<(Vec<u8>, Duration)>,
}

#[derive(Debug)]
pub(crate) struct Settled {
    pub(crate) now: Micros,
    /// The claims that were not written. Those that map to `true` still hold, and their rows are
    /// locked by someone else. The others were lost.
    pub(crate) skipped: HashMap<Fence, bool>,
    /// The rows that passed their ordering key on, with the due time of the message that got it, unless
    /// that one is claimed.
    pub(crate) passed_on: HashMap<RowId, Option<Micros>>,
    /// The messages that got a key and were claimed at once.
    pub(crate) successors: Vec<Row>,
}
