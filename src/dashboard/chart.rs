//! The geometry of the charts, in a box of 1000 by 100 that the page stretches.

use std::time::Duration;

use super::show::*;
use crate::admin::Minute;

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;
const MOST_COLUMNS: usize = 96;

#[derive(Debug)]
pub(super) struct Chart {
    /// The class and the SVG path of each shape. There are none if nothing happened.
    pub(super) shapes: Vec<(&'static str, String)>,
    /// The left edge of each column, and what to say when it is pointed at.
    pub(super) columns: Vec<(f64, String)>,
    pub(super) column_width: f64,
    /// From the top down.
    pub(super) levels: [String; 3],
    pub(super) times: Vec<String>,
}

/// Done and failed for each minute, as stacked bars.
pub(super) fn throughput(minutes: &[Minute]) -> Chart {
    let mean = |minutes: &[Minute], count: fn(&Minute) -> u64| {
        minutes.iter().map(|minute| count(minute) as f64).sum::<f64>() / minutes.len() as f64
    };
    let rates =
        columns(minutes).map(|column| (mean(column, |m| m.done), mean(column, |m| m.failed)));
    let rates: Vec<(f64, f64)> = rates.collect();
    let peak = rates.iter().map(|(done, failed)| done + failed).fold(0.0, f64::max);
    let top = round_up(peak);
    let tips = rates
        .iter()
        .map(|(done, failed)| format!("{} done, {} failed", rate(*done), rate(*failed)));
    let mut chart = frame(minutes, tips.collect(), [top, top / 2.0, 0.0].map(rate));

    let (mut done_bars, mut failed_bars) = (String::new(), String::new());
    for ((left, _), (done, failed)) in chart.columns.iter().zip(rates) {
        let (x, width) = (left + chart.column_width * 0.14, chart.column_width * 0.72);
        // One failure among thousands must still show.
        let height = |value: f64| if value > 0.0 { (value / top * HEIGHT).max(0.8) } else { 0.0 };
        let bar = |base: f64, height: f64| {
            format!("M{x:.1} {base:.1}h{width:.1}v-{height:.1}h-{width:.1}z")
        };
        done_bars += &bar(HEIGHT, height(done));
        failed_bars += &bar(HEIGHT - height(done), height(failed));
    }
    if peak > 0.0 {
        chart.shapes = vec![("done", done_bars), ("failed", failed_bars)];
    }
    chart
}

/// The longest wait from due time to handler, as a line.
pub(super) fn lag(minutes: &[Minute]) -> Chart {
    let longest =
        |column: &[Minute]| column.iter().map(|minute| minute.lag).max().unwrap_or_default();
    let lags: Vec<Duration> = columns(minutes).map(longest).collect();
    let peak = lags.iter().max().copied().unwrap_or_default().as_secs_f64();
    let unit = [86_400.0, 3600.0, 60.0].into_iter().find(|unit| peak > *unit).unwrap_or(0.001);
    let top = round_up(peak / unit) * unit;
    let level = |seconds: f64| Duration::from_millis((seconds * 1000.0).round() as u64).show();
    let mut chart = frame(
        minutes,
        lags.iter().map(Show::show).collect(),
        [level(top), level(top / 2.0), "0".into()],
    );

    let y = |lag: &Duration| HEIGHT - lag.as_secs_f64() / top * HEIGHT;
    let point = |((left, _), lag): (&(f64, String), _)| {
        format!("L{:.1} {:.1}", left + chart.column_width / 2.0, y(lag))
    };
    let points: String = chart.columns.iter().zip(&lags).map(point).collect();
    let active = peak > 0.0 || minutes.iter().any(|minute| minute.done > 0 || minute.failed > 0);
    if let Some(first) = lags.first().filter(|_| active) {
        let line = format!("M0 {:.1}{points}H{WIDTH}", y(first));
        chart.shapes = vec![("area", format!("{line}V{HEIGHT}H0z")), ("line", line)];
    }
    chart
}

fn columns(minutes: &[Minute]) -> std::slice::Chunks<'_, Minute> {
    minutes.chunks(minutes.len().div_ceil(MOST_COLUMNS).max(1))
}

fn frame(minutes: &[Minute], tips: Vec<String>, levels: [String; 3]) -> Chart {
    let column_width = WIDTH / tips.len().max(1) as f64;
    let clock =
        |minute: Option<&Minute>| minute.map(|minute| minute.at.utc("%H:%M")).unwrap_or_default();
    let column = |(index, (column, tip)): (usize, (&[Minute], String))| {
        ((index as f64 * column_width).round(), format!("{} UTC · {tip}", clock(column.first())))
    };
    let quarters = (0..4).map(|quarter| clock(minutes.get(minutes.len() * quarter / 4)));
    Chart {
        shapes: Vec::new(),
        columns: columns(minutes).zip(tips).enumerate().map(column).collect(),
        column_width,
        levels,
        times: quarters.chain(["now".into()]).collect(),
    }
}

/// A round number that is at least `value`, and whose half is whole.
fn round_up(value: f64) -> f64 {
    let scale = 10f64.powf(value.max(1.0).log10().floor());
    let steps = [10.0, 12.0, 16.0, 20.0, 24.0, 30.0, 40.0, 50.0, 60.0, 80.0, 100.0];
    let steps = steps.map(|step| step * scale / 10.0);
    steps.into_iter().find(|top| *top >= value && top % 2.0 == 0.0).unwrap_or(value)
}

fn rate(value: f64) -> String {
    if value < 10.0 && value.fract() > 0.0 {
        format!("{value:.1}")
    } else {
        (value.round() as u64).show()
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn a_day_keeps_its_rate_and_its_worst_lag() {
        let minute = |n: u64| {
            let lag = Duration::from_secs(if n == 7 { 200 } else { 1 });
            Minute { at: UNIX_EPOCH + Duration::from_secs(n * 60), done: 2500, failed: 10, lag }
        };
        let day: Vec<Minute> = (0..1440).map(minute).collect();
        let (bars, line) = (throughput(&day), lag(&day));
        assert_eq!(bars.levels, ["3,000", "1,500", "0"]);
        assert_eq!(bars.columns[1].1, "00:15 UTC · 2,500 done, 10 failed");
        assert_eq!(line.levels, ["4 min", "2 min", "0"]);
        assert_eq!(line.columns[0].1, "00:00 UTC · 3 min 20 s");
    }
}
