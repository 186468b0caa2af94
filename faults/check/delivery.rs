//! What was committed is delivered, and nothing else.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Facts, Verdict, Violation};
use crate::history::{CLOCK_STEP, Outcome};
use crate::traffic::{Group, Kind, TICK, Uid};

const DEAD: u8 = 3;
const CLOSED: u8 = 4;

pub(super) fn transactions(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut unknown = 0;
    for (number, tx) in &facts.transactions {
        let (_, outcome, error) = tx.ended.unwrap_or((0, Outcome::Unknown, None));
        if outcome == Outcome::Unknown {
            unknown += 1;
        } else if tx.committed != (outcome == Outcome::Committed) {
            verdict.fail(
                Violation::FalseOutcome,
                format!("transaction {number} was reported as {outcome:?}"),
            );
        }
        // A race for a deduplication key is the one documented exception.
        if let Some(error @ (1205 | 1213 | 1020)) = error.filter(|_| !tx.kind.is_deduplicated()) {
            verdict.fail(
                Violation::LockError,
                format!("transaction {number} of {:?} got {error}", tx.kind),
            );
        }
    }
    verdict.count("committed", facts.transactions.values().map(|tx| tx.stored().count()).sum());
    let undone = facts.transactions.values().filter(|tx| !tx.committed);
    verdict.count("rolled_back", undone.map(|tx| tx.letters.len()).sum());
    verdict.count("unknown_commits", unknown);
}

pub(super) fn messages(facts: &Facts<'_>, verdict: &mut Verdict) {
    let effects = effect_counts(facts);
    let (mut handled, mut dead, mut closed) = (0, 0, 0);
    for tx in facts.transactions.values() {
        for (letter, &group) in
            tx.stored().flat_map(|letter| tx.kind.groups().iter().map(move |group| (letter, group)))
        {
            let (uid, runs) = (letter.uid, facts.runs_of(group, letter.uid));
            let status = facts.left.get(&(Some(group), uid)).copied();
            // A commit that got no answer leaves an effect and no good run.
            if runs.iter().any(|run| run.ok) || effects.contains_key(&(group, uid)) {
                handled += 1;
            } else if status == Some(DEAD) {
                dead += 1;
            } else if facts.closed.contains(&(group, uid))
                && status.is_none_or(|status| status == CLOSED)
            {
                closed += 1;
            } else {
                verdict.fail(
                    Violation::Lost,
                    format!("{uid} in {group:?}, with status {status:?}, after {runs:?}"),
                );
            }
            if let (Some(due), Some(first)) = (letter.due, runs.first())
                && first.began + facts.clock_doubt((tx.began, first.began)) < due
            {
                verdict
                    .fail(Violation::Early, format!("{uid} began {} µs early", due - first.began));
            }
        }
    }
    verdict.count("handled", handled);
    verdict.count("dead", dead);
    verdict.count("closed", closed);
}

pub(super) fn phantoms(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut stored: HashMap<Uid, Kind> = HashMap::new();
    for tx in facts.transactions.values() {
        stored.extend(tx.stored().map(|letter| (letter.uid, tx.kind)));
    }
    for (group, uid) in facts.runs.keys().filter(|(group, _)| *group != Group::Tick) {
        if !stored.get(uid).is_some_and(|kind| kind.groups().contains(group)) {
            verdict.fail(Violation::Phantom, format!("{uid} was delivered to {group:?}"));
        }
    }
}

pub(super) fn keys(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut keys: HashMap<Option<u64>, usize> = HashMap::new();
    let mut turned_away = 0;
    for tx in facts.transactions.values().filter(|tx| tx.kind == Kind::Keyed && tx.committed) {
        turned_away += tx.duplicates.len();
        for letter in tx.letters {
            *keys.entry(letter.key).or_default() +=
                usize::from(!tx.duplicates.contains(&letter.uid));
        }
    }
    for (key, messages) in keys.into_iter().filter(|(_, messages)| *messages != 1) {
        verdict.fail(Violation::BrokenKey, format!("key {key:?} has {messages} messages"));
    }
    verdict.count("deduplicated", turned_away);

    // Each of these must arrive like any other message, though the receiver still has its key.
    let reused = facts.transactions.values().filter(|tx| tx.kind == Kind::Reused);
    let mut seen = HashSet::new();
    let again = reused.flat_map(|tx| tx.stored()).filter(|letter| !seen.insert(letter.key));
    verdict.count("reused_keys", again.count());
}

fn effect_counts(facts: &Facts<'_>) -> HashMap<(Group, Uid), usize> {
    let mut counts = HashMap::new();
    for (&group, uids) in &facts.effects {
        uids.iter().for_each(|&uid| *counts.entry((group, uid)).or_default() += 1);
    }
    counts
}

pub(super) fn effects(facts: &Facts<'_>, verdict: &mut Verdict) {
    let counts = effect_counts(facts);
    for (&(group, uid), count) in counts.iter().filter(|(_, count)| **count > 1) {
        verdict.fail(Violation::EffectDoubled, format!("{uid} in {group:?}, {count} times"));
    }
    for (message @ (group, uid), runs) in &facts.runs {
        if group.is_exactly_once() && runs.iter().any(|run| run.ok) && !counts.contains_key(message)
        {
            verdict.fail(Violation::EffectMissing, format!("{uid} in {group:?}"));
        }
    }
    verdict.count("effects", counts.len());
}

pub(super) fn ticks(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut ids: BTreeMap<Uid, HashSet<u64>> = BTreeMap::new();
    for (&(_, due), runs) in facts.runs.iter().filter(|((group, _), _)| *group == Group::Tick) {
        ids.insert(due, runs.iter().map(|run| run.id).collect());
        let (began, due) = (runs[0].began, due.cast_signed());
        if began + facts.clock_doubt((due - CLOCK_STEP, began)) < due {
            verdict.fail(Violation::Early, format!("the tick of {due}"));
        }
    }
    let mut before = None;
    // The shutdown may leave one of the last ticks pending, between two that ran.
    for (&due, ids) in ids.iter().take(ids.len().saturating_sub(4)) {
        let gap = before.replace(due).map(|before| u128::from(due - before));
        if ids.len() > 1 || gap.is_some_and(|gap| gap != TICK.as_micros()) {
            let detail =
                format!("the tick of {due} has messages {ids:?}, and came after {gap:?} µs");
            verdict.fail(Violation::TickLostOrDoubled, detail);
        }
    }
    verdict.count("ticks", ids.len());
}
