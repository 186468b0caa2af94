//! What becomes of the new messages that share a deduplication key. These rules do no I/O.

use super::holders::Hold;
use crate::records::FailureKind;
use crate::store::{GroupId, Marks, RowId};
use crate::time::Micros;

/// A committed, locked message that has not been admitted.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub(super) row: RowId,
    pub(super) key: Vec<u8>,
    pub(super) marks: Marks,
    pub(super) sent_at: Micros,
    pub(super) due_by: Option<Micros>,
    /// It has expired, and so would free its key without a run.
    pub(super) lapsed: bool,
}

/// The message that `mq_dedup` names.
#[derive(Clone, Debug)]
pub(super) struct Holder {
    pub(super) id: u64,
    pub(super) hold: Hold,
    /// With [`Hold::UntilStart`], its rows that have not started and that we have locked.
    pub(super) unstarted: Vec<Unstarted>,
    /// Someone else has locked such a row.
    pub(super) busy: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Unstarted {
    pub(super) row: RowId,
    pub(super) group: GroupId,
    pub(super) debounced: bool,
    pub(super) due: Micros,
    pub(super) due_by: Option<Micros>,
}

/// Any candidate that is neither admitted nor closed waits for another pass.
#[derive(Debug, Default)]
pub(super) struct Decision {
    pub(super) admitted: Option<Candidate>,
    /// The groups that the admitted message is for, if it is a duplicate in the others.
    pub(super) only_for: Option<Vec<GroupId>>,
    /// The decision holds only if the key can be given to the admitted message.
    pub(super) takes_key: bool,
    /// With the reason, and the message that runs instead.
    pub(super) closed: Vec<(RowId, FailureKind, u64)>,
    /// A message that waits, with the time by which it is due.
    pub(super) carried: Option<Candidate>,
}

impl Holder {
    /// The groups in which no run of it is still to start.
    fn misses(&self, groups: &[GroupId]) -> Vec<GroupId> {
        let covers =
            |group| self.unstarted.iter().any(|it| [group, GroupId::NONE].contains(&it.group));
        groups.iter().copied().filter(|group| !covers(*group)).collect()
    }
}

/// `candidates` are in the order of their ids. `cut` says that more of them may follow.
pub(super) fn decide(
    candidates: &[Candidate],
    holder: Option<&Holder>,
    groups: &[GroupId],
    cut: bool,
) -> Decision {
    let debounces = |it: &Candidate| it.marks.has(Marks::DEBOUNCED);
    let alike = candidates.chunk_by(|a, b| debounces(a) == debounces(b)).next().unwrap_or_default();
    let holder = holder.filter(|holder| !holder.hold.is_free());
    if let Some(own) =
        candidates.iter().find(|it| holder.is_some_and(|holder| holder.id == it.row.id))
    {
        // A program of release 0.1 that runs through the upgrade takes its key, and leaves no mark.
        return Decision { admitted: Some(own.clone()), ..Decision::default() };
    }
    match alike {
        [] => Decision::default(),
        [first, ..] if !debounces(first) => deduplicate(first, alike, holder, groups),
        [first, ..] => debounce(first, alike, holder, groups, cut),
    }
}

/// The first wins that would hold the key.
fn deduplicate(
    first: &Candidate,
    all: &[Candidate],
    holder: Option<&Holder>,
    groups: &[GroupId],
) -> Decision {
    let first = all.iter().find(|it| !it.lapsed).unwrap_or(first);
    let mut decision = Decision { takes_key: holder.is_none(), ..Decision::default() };
    let winner = match holder {
        None => first.row.id,
        Some(Holder { busy: true, .. }) => return decision,
        Some(holder) => match holder.misses(groups) {
            missed if holder.hold == Hold::Firm || missed.is_empty() => holder.id,
            missed => {
                decision.only_for = Some(missed);
                first.row.id
            }
        },
    };
    decision.admitted = (winner == first.row.id).then(|| first.clone());
    decision.closed = close(all, FailureKind::Duplicate, winner);
    decision
}

/// The last wins. A row is closed only in favour of one that has yet to start in all its groups.
fn debounce(
    first: &Candidate,
    all: &[Candidate],
    holder: Option<&Holder>,
    groups: &[GroupId],
    cut: bool,
) -> Decision {
    let mut last = all.last().unwrap_or(first).clone();
    last.due_by = all.iter().filter_map(|it| it.due_by).min();
    let closed = close(all, FailureKind::Superseded, last.row.id);
    let mut decision = Decision { closed, ..Decision::default() };
    if cut && all.len() > 1 {
        return Decision { carried: Some(last), ..decision };
    }
    match holder {
        None => decision.takes_key = true,
        // The key is in use for deduplication.
        Some(holder)
            if holder.hold == Hold::Firm || holder.unstarted.iter().any(|it| !it.debounced) => {}
        // These were sent earlier, and committed late.
        Some(holder) if holder.id > last.row.id => {
            if holder.misses(groups).is_empty() {
                decision.closed = close(all, FailureKind::Superseded, holder.id);
                return decision;
            }
        }
        Some(holder) => {
            decision.takes_key = true;
            // One that fell due first keeps its place, or a backlog could put the key off for ever.
            for earlier in holder.unstarted.iter().filter(|it| first.sent_at < it.due) {
                decision.closed.push((earlier.row, FailureKind::Superseded, last.row.id));
                last.due_by = last.due_by.into_iter().chain(earlier.due_by).min();
            }
        }
    }
    Decision { admitted: Some(last), ..decision }
}

fn close(all: &[Candidate], reason: FailureKind, winner: u64) -> Vec<(RowId, FailureKind, u64)> {
    all.iter().filter(|it| it.row.id != winner).map(|it| (it.row, reason, winner)).collect()
}
