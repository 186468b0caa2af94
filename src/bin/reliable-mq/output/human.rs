//! Times, counts and states as people read them.

use std::time::{Duration, SystemTime};

use chrono::{DateTime, Utc};
use indicatif::HumanCount;
use reliable_mq::admin::{GroupState, Status};

use super::table::Tone;

pub(crate) fn time(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).format("%Y-%m-%d %H:%M:%S").to_string()
}

/// Such as `2030-01-31 14:00:00 UTC (5m ago)`.
pub(crate) fn time_and_age(at: SystemTime) -> String {
    format!("{} UTC ({})", time(at), relative(at))
}

pub(crate) fn relative(time: SystemTime) -> String {
    match time.elapsed() {
        Ok(past) => format!("{} ago", span(past)),
        Err(future) => format!("in {}", span(future.duration())),
    }
}

/// In one unit, rounded down, of which there are at least two.
pub(crate) fn span(span: Duration) -> String {
    match span.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Such as `1 message` or `3,000 messages`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

pub(crate) fn tone(state: &GroupState) -> Tone {
    match state.status {
        Status::Done => Tone::Good,
        Status::Dead => Tone::Bad,
        Status::Closed => Tone::Quiet,
        Status::Pending if state.blocked || state.retry_count > 0 => Tone::Warning,
        _ => Tone::Plain,
    }
}
