//! A tenant keeps within its limits, and no flood starves another.

use std::collections::HashMap;

use super::{Facts, Verdict, Violation};
use crate::history::Fault::{self, *};
use crate::history::{Event, Process, Record, SECOND, Time};
use crate::tenants::{CONCURRENCY, FLOODER, PERIOD, RATE, TenantGroup};
use crate::traffic::Uid;

/// These can leave a live process running a claim that it has lost, or starting one late. A crash or
/// a restart excuses nothing.
const UNSEATS: &[Fault] = &[FreezeInstance, BlockThreads, SwallowConnections, Partition];
/// A fault also explains this long after it, since a claim may have to be taken over.
const RECOVERY: Time = 15 * SECOND;
/// A start is recorded a little after the queue has allowed it.
const RECORDING: Time = SECOND / 4;
/// With fair turns a few of the flood's messages start while a small tenant waits, and without them hundreds.
const MOST_OVERTAKERS: usize = 100;

struct Run<'a> {
    process: Process,
    tenant: &'a str,
    uid: Uid,
    began: Time,
    /// `None` if its process was killed.
    ended: Option<Time>,
}

/// In the order that they began.
fn runs<'a>(facts: &Facts<'a>, of: TenantGroup) -> Vec<Run<'a>> {
    let (mut runs, mut places) = (Vec::new(), HashMap::new());
    for &Record(time, process, ref event) in facts.history {
        match *event {
            Event::TenantBegan { run, group, ref tenant, uid } if group == of => {
                places.insert(run, runs.len());
                runs.push(Run { process, tenant, uid, began: time, ended: None });
            }
            Event::TenantEnded { run } => {
                places.remove(&run).into_iter().for_each(|place| runs[place].ended = Some(time));
            }
            _ => {}
        }
    }
    runs
}

pub(super) fn limits(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut tenants: HashMap<&str, Vec<Run<'_>>> = HashMap::new();
    for run in runs(facts, TenantGroup::Limited) {
        let time = (run.began - SECOND, run.ended.unwrap_or(run.began));
        if facts.struck(UNSEATS, run.process, time).next().is_none() {
            tenants.entry(run.tenant).or_default().push(run);
        }
    }
    let (period, mut most) = (PERIOD.as_micros() as Time, 0);
    for (tenant, runs) in tenants {
        let mut ends: Vec<Time> = Vec::new();
        for (index, run) in runs.iter().enumerate() {
            ends.retain(|end| *end > run.began);
            let (running, at) = (ends.len() + 1, run.began);
            ends.extend(run.ended);
            most = most.max(running);
            if running > CONCURRENCY {
                let detail = format!("{tenant} had {running} running at {at}");
                verdict.fail(Violation::TenantLimitExceeded, detail);
            }
            // A period goes by the database's clock, so a step forward ends one early.
            let steps = facts.struck(&[StepClock], run.process, (at - period - SECOND, at)).count();
            let allowed = RATE * (1 + steps);
            let span = index.checked_sub(allowed).map(|first| at - runs[first].began);
            if let Some(span) = span.filter(|span| *span < period - RECORDING) {
                let detail =
                    format!("{tenant} started over {allowed} in the {} ms to {at}", span / 1000);
                verdict.fail(Violation::TenantLimitExceeded, detail);
            }
        }
    }
    verdict.count("most_of_a_tenant", most);
}

pub(super) fn turns(facts: &Facts<'_>, verdict: &mut Verdict) {
    let is_calm = |time: &Time| {
        !facts.spells.iter().any(|spell| (spell.from..=spell.to + RECOVERY).contains(time))
    };
    let mut most = 0;
    for group in TenantGroup::ALL {
        let (flood, small): (Vec<_>, Vec<_>) =
            runs(facts, group).into_iter().partition(|run| run.tenant == FLOODER);
        if flood.is_empty() || small.is_empty() {
            verdict.fail(Violation::Vacuous, format!("{group:?} had no flood, or no small tenant"));
        }
        let flood: Vec<Time> = flood.iter().map(|run| run.began).filter(is_calm).collect();
        let before = |time: Time| flood.partition_point(|began| *began < time);
        let firsts: HashMap<Uid, Time> = small.iter().rev().map(|it| (it.uid, it.began)).collect();
        for &Record(sent, _, ref event) in facts.history {
            let &Event::SmallTenantSent { uid } = event else { continue };
            let Some(&began) = firsts.get(&uid) else {
                verdict.fail(
                    Violation::Lost,
                    format!("{uid} of a small tenant never ran in {group:?}"),
                );
                continue;
            };
            let overtakers = before(began).saturating_sub(before(sent));
            most = most.max(overtakers);
            if overtakers > MOST_OVERTAKERS {
                let detail =
                    format!("{uid} waited in {group:?} while the flood started {overtakers}");
                verdict.fail(Violation::TenantStarved, detail);
            }
        }
    }
    verdict.count("most_overtakers", most);
}
