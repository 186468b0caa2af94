//! Turns the figures of all rounds into a table.

use std::fmt;
use std::time::Duration;

use crate::trial::Size;
use crate::workloads::{Goal, Workload};

#[derive(Clone, Copy)]
pub struct Figure {
    pub value: f64,
    pub unit: &'static str,
}

/// What one trial measured. Every round of a contender gives the same units in the same order.
pub type Figures = Vec<Figure>;

pub const P50: &str = "ms p50";
pub const P99: &str = "ms p99";

pub fn rate(count: usize, time: Duration, unit: &'static str) -> Figures {
    let value = count as f64 / time.as_secs_f64();
    vec![Figure { value, unit }]
}

pub fn percentiles(samples: &[Duration]) -> Figures {
    let millis: Vec<_> = samples.iter().map(|s| s.as_secs_f64() * 1e3).collect();
    let figure = |(fraction, unit)| Figure { value: quantile(&millis, fraction), unit };
    [(0.5, P50), (0.99, P99)].map(figure).into()
}

pub fn print(workload: &Workload, size: Size, results: &[Vec<Figures>]) {
    let median_of = |name: &str, index: usize| {
        let position = workload.contenders.iter().position(|c| c.name == name)?;
        Some(quantile(&column(&results[position], index), 0.5))
    };

    println!("\n{}: {}", workload.name, workload.about);
    let (bytes, rounds) = (size.payload_bytes, results[0].len());
    println!("payload {bytes} B, rounds {rounds}");
    print_row(["contender", "count", "median", "", "spread", "comparison"]);
    for (contender, rounds) in workload.contenders.iter().zip(results) {
        for (index, &Figure { unit, .. }) in rounds[0].iter().enumerate() {
            let values = column(rounds, index);
            let [low, median, high] = [0.0, 0.5, 1.0].map(|at| quantile(&values, at));
            let compare = |goal: &Goal| match *goal {
                Goal::Versus { baseline, at_least } => {
                    let ratio = median / median_of(baseline, index)?;
                    let target = at_least.map(|least| verdict(least, ratio >= least));
                    let target = target.unwrap_or_default();
                    Some(format!("{ratio:.2} x {baseline}{target}"))
                }
                Goal::AtMost { unit: of, limit } => {
                    (of == unit).then(|| verdict(limit, median <= limit).trim().to_owned())
                }
            };
            let comparisons: Vec<_> = contender.goals.iter().filter_map(compare).collect();
            print_row([
                contender.name,
                &contender.share_of(size).messages.to_string(),
                &number(median),
                unit,
                &format!("{} to {}", number(low), number(high)),
                &comparisons.join(", "),
            ]);
        }
    }
}

fn print_row([name, count, median, unit, spread, comparison]: [&str; 6]) {
    let row = format!("  {name:<16} {count:>8} {median:>8} {unit:<15} {spread:<17} {comparison}");
    println!("{}", row.trim_end());
}

fn verdict(target: f64, met: bool) -> String {
    let outcome = if met { "met" } else { "MISSED" };
    format!(" (target {target}: {outcome})")
}

fn column(rounds: &[Figures], index: usize) -> Vec<f64> {
    rounds.iter().map(|figures| figures[index].value).collect()
}

/// Interpolates between the two nearest values.
fn quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() - 1) as f64 * fraction;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

fn number(value: f64) -> String {
    let decimals = if value < 100.0 { 2 } else { 0 };
    format!("{value:.decimals$}")
}

impl fmt::Display for Figure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", number(self.value), self.unit)
    }
}
