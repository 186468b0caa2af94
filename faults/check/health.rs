//! The queue keeps going: it drains, resumes after a failover, and does not grow.

use std::collections::{BTreeMap, BTreeSet};

use super::{Facts, Verdict, Violation};
use crate::history::{Event, Outcome, Process, Record, SECOND, Time};
use crate::traffic::{Group, Kind};

const RESUMES_WITHIN: Time = 5 * SECOND;
/// A gauge's peak in the last third of a soak, over its peak in the middle third.
const MOST_GROWTH: f64 = 1.25;

pub(super) fn ending(facts: &Facts<'_>, verdict: &mut Verdict) {
    let (mut over, mut resent, mut skews, mut blocked) = (false, 0, 0, 0);
    for Record(.., event) in facts.history {
        match event {
            Event::Left { group, uid, status: status @ 0..2 } => {
                verdict
                    .fail(Violation::Undrained, format!("{uid} in {group:?} has status {status}"));
            }
            Event::HeldKeys { keys: keys @ 1.. } => {
                verdict.fail(Violation::Undrained, format!("{keys} keys are held"))
            }
            Event::LeftOpen { description } => {
                verdict.fail(Violation::Undrained, description.clone())
            }
            Event::Died { process, how } => {
                verdict.fail(Violation::InstanceDied, format!("process {process}: {how}"))
            }
            Event::Resent { messages } => resent += *messages as usize,
            Event::Skewed { .. } => skews += 1,
            Event::Blocking => blocked += 1,
            Event::Over { .. } => over = true,
            _ => {}
        }
    }
    if !over {
        verdict.fail(Violation::Vacuous, "the history has no end".into());
    }
    verdict.count("resent", resent);
    verdict.count("skews", skews);
    verdict.count("blocked_threads", blocked);
    verdict.count("faults", facts.spells.len());
}

/// A history proves nothing of a group that never ran, and a schedule must not stop for good.
pub(super) fn coverage(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut latest: BTreeMap<Group, Time> = BTreeMap::new();
    for ((group, _), runs) in &facts.runs {
        let latest = latest.entry(*group).or_default();
        *latest =
            runs.iter().filter(|run| run.ok).fold(*latest, |latest, run| latest.max(run.began));
    }
    for group in Kind::ALL.iter().flat_map(|kind| kind.groups()) {
        if latest.get(group).is_none_or(|time| *time == 0) {
            verdict.fail(Violation::Vacuous, format!("{group:?} handled nothing"));
        }
    }
    let last_send = facts.transactions.values().map(|tx| tx.began).max().unwrap_or(0);
    // After a step back, no tick is due until the clock has made up for it.
    let stopped = |&tick: &Time| {
        tick + facts.clock_doubt((tick - RESUMES_WITHIN, last_send)) < last_send - RESUMES_WITHIN
    };
    if latest.get(&Group::Tick).is_some_and(stopped) {
        verdict.fail(Violation::TickLostOrDoubled, "the schedule stopped".into());
    }
}

/// After each failover every instance sends again, and every consumer handles again.
pub(super) fn failovers(facts: &Facts<'_>, verdict: &mut Verdict) {
    let sends = facts.transactions.values().filter_map(|tx| match tx.ended {
        Some((time, Outcome::Committed, _)) => Some((("send", tx.process), time)),
        _ => None,
    });
    let runs = facts.runs.values().flatten().map(|run| (("handle", run.process), run.began));
    let mut work: BTreeMap<(&str, Process), BTreeSet<Time>> = BTreeMap::new();
    let mut waits = Vec::new();
    let failovers = facts.history.iter().filter(|record| matches!(record.2, Event::Writable));
    let failovers: Vec<Time> = failovers.map(|Record(time, ..)| *time).collect();
    if failovers.is_empty() {
        return;
    }
    for (who, time) in sends.chain(runs) {
        work.entry(who).or_default().insert(time);
    }
    for writable in &failovers {
        for ((verb, process), times) in &work {
            let wait = times.range(writable..).next().map_or(Time::MAX, |time| time - writable);
            waits.push(wait / 1000);
            if wait > RESUMES_WITHIN {
                let detail =
                    format!("process {process} took {} ms to {verb} after {writable}", wait / 1000);
                verdict.fail(Violation::SlowFailover, detail);
            }
        }
    }
    verdict.count("failovers", failovers.len());
    verdict.count("slowest_resume_ms", waits.into_iter().max().unwrap_or(0) as usize);
}

pub(super) fn growth(facts: &Facts<'_>, verdict: &mut Verdict) {
    if !facts.history.iter().any(|record| matches!(record.2, Event::Over { soak: true })) {
        return;
    }
    let mut gauges: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    for Record(.., event) in facts.history {
        if let Event::Measured { gauge, value } = event {
            gauges.entry(gauge).or_default().push(*value);
        }
    }
    if gauges.values().map(Vec::len).min().unwrap_or(0) < 3 {
        return verdict.fail(Violation::Vacuous, "the soak was too short to measure".into());
    }
    for (gauge, values) in gauges {
        // The first third is for filling caches and one period of retention.
        let third = values.len() / 3;
        let peak = |values: &[u64]| values.iter().copied().max().unwrap_or(0);
        let (middle, last) = (peak(&values[third..third * 2]), peak(&values[third * 2..]));
        verdict.count(&format!("{gauge}_before"), middle as usize);
        verdict.count(&format!("{gauge}_after"), last as usize);
        if last as f64 > middle as f64 * MOST_GROWTH {
            verdict.fail(Violation::Growth, format!("{gauge} went from {middle} to {last}"));
        }
    }
}
