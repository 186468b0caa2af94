//! Turns the figures of all rounds into a table.

use crate::contender::{Goal, Side, Workload};
use crate::figures::{Figure, Spread, number};
use crate::rounds::Entry;

pub fn print(workload: &Workload, entries: &[Entry]) {
    let rounds = entries.iter().map(|entry| entry.rounds.len()).max().unwrap_or(0);
    println!("\n{}: {} (rounds: {rounds})", workload.name, workload.about);
    print_row(["contender", "count", "bytes", "median", "", "spread", "comparison"]);
    for entry in entries {
        let name = &entry.contender.name;
        if let Some(reason) = entry.unsupported {
            println!("  {name:<18} not run: {reason}");
        }
        let mut asides = Vec::new();
        for (figure, Spread { low, median, high }) in entry.spreads() {
            if figure.aside {
                asides.push(Figure { value: median, ..figure }.to_string());
                continue;
            }
            let goals = entry.contender.goals.iter();
            let comparisons: Vec<_> =
                goals.filter_map(|goal| compare(goal, median, figure.unit, entries)).collect();
            print_row([
                name,
                &entry.size.messages.to_string(),
                &entry.size.payload_bytes.to_string(),
                &number(median),
                figure.unit,
                &format!("{} to {}", number(low), number(high)),
                &comparisons.join(", "),
            ]);
        }
        if !asides.is_empty() {
            println!("      {}", asides.join(", "));
        }
    }
}

fn compare(goal: &Goal, median: f64, unit: &str, entries: &[Entry]) -> Option<String> {
    let medians = entries.iter().filter_map(|entry| {
        let (_, spread) = entry.spreads().find(|(figure, _)| comparable(figure.unit, unit))?;
        Some((entry.contender, spread.median))
    });
    let ratio = |name: &str, theirs: f64, at_least: Option<f64>| {
        let ratio = median / theirs;
        let target = at_least.map(|least| verdict(least, ratio >= least));
        format!("{} x {name}{}", number(ratio), target.unwrap_or_default())
    };
    match goal {
        Goal::Versus { baseline, at_least } => {
            let (_, theirs) = medians.into_iter().find(|(other, _)| other.name == *baseline)?;
            Some(ratio(baseline, theirs, *at_least))
        }
        Goal::VersusBestPeer { at_least } => {
            // A rate is better high, and a time low.
            let merit = |value: f64| if is_rate(unit) { value } else { -value };
            let peers = medians.filter(|(other, _)| other.side == Side::Peer);
            let (best, theirs) = peers.max_by(|a, b| merit(a.1).total_cmp(&merit(b.1)))?;
            Some(ratio(&format!("the best peer, {}", best.name), theirs, *at_least))
        }
        Goal::AtMost { unit: of, limit } => {
            (*of == unit).then(|| verdict(*limit, median <= *limit).trim().to_owned())
        }
        Goal::AtMostOrTimes { unit: of, limit, times, baseline } => {
            let theirs = medians.into_iter().find(|(other, _)| other.name == *baseline);
            let limit = theirs.map_or(*limit, |(_, theirs)| limit.max((times * theirs).round()));
            (*of == unit).then(|| verdict(limit, median <= limit).trim().to_owned())
        }
    }
}

fn comparable(unit: &str, other: &str) -> bool {
    unit == other || (is_rate(unit) && is_rate(other))
}

fn is_rate(unit: &str) -> bool {
    unit.ends_with("/s")
}

fn print_row([name, count, bytes, median, unit, spread, comparison]: [&str; 7]) {
    let row = format!(
        "  {name:<18} {count:>7} {bytes:>7} {median:>8} {unit:<15} {spread:<17} {comparison}"
    );
    println!("{}", row.trim_end());
}

fn verdict(target: f64, met: bool) -> String {
    let outcome = if met { "met" } else { "MISSED" };
    format!(" (target {target}: {outcome})")
}
