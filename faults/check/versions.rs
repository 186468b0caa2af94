//! A payload that only the new version can decode reaches it, with no retry used on the way.

use super::{Facts, Verdict, Violation};
use crate::history::Fault::{self, *};
use crate::history::{Event, Record, SECOND, Time};
use crate::traffic::{Group, Kind, Uid, has_new_shape};

const DEAD: u8 = 3;
const ENDS: &[Fault] = &[KillInstance, AbortHandler, RollingRestart];
const HIDES: &[Fault] = &[FreezeInstance, SwallowConnections, Partition];
/// How long an instance may take to show others that it is back.
const COMES_BACK: Time = 3 * SECOND;

/// Whether every live instance may have declined a message at some time up to `until`, as it has the
/// new shape and no instance of the new version was there throughout.
pub(super) fn may_be_declined(facts: &Facts<'_>, group: Group, uid: Uid, until: Time) -> bool {
    let Some(&sent) = facts.new_shapes.get(&uid).filter(|_| group == Group::Versioned) else {
        return false;
    };
    !facts.new_versions.iter().any(|&(process, since)| {
        since <= sent
            && facts.struck(ENDS, process, (since, until)).next().is_none()
            && facts.struck(HIDES, process, (sent - COMES_BACK, until)).next().is_none()
    })
}

/// This group's handler never fails, and no admin touches its messages.
pub(super) fn deaths(facts: &Facts<'_>, verdict: &mut Verdict) {
    let group = Group::Versioned;
    let dead = facts.left.iter().filter(|((of, _), status)| *of == Some(group) && **status == DEAD);
    for (&(_, uid), _) in dead {
        let told = facts.history.iter().find_map(|Record(time, _, event)| {
            matches!(event, Event::DeadLetter { uid: dead } if *dead == uid).then_some(*time)
        });
        if !may_be_declined(facts, group, uid, told.unwrap_or(Time::MAX)) {
            verdict.fail(Violation::ValidMessageDied, format!("{uid} in {group:?}"));
        }
    }
    let sent = facts.transactions.values().filter(|tx| tx.kind == Kind::Versioned);
    let new_shapes = sent.flat_map(|tx| tx.stored()).filter(|letter| has_new_shape(letter.uid));
    verdict.count("new_shapes", new_shapes.count());
}
