//! Reading the text of a rule, and the name of its time zone.

use croner::Cron;
use croner::errors::CronError;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::tz::TimeZone;

use super::fields;
use crate::Error;

/// How the text of an interval begins.
pub(super) const EVERY: &str = "every ";

pub(super) fn time_zone(name: &str) -> Result<TimeZone, Error> {
    TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        Error::invalid(format!("{name:?} is not a time zone such as \"Europe/Berlin\" or \"UTC\""))
    })
}

pub(super) fn cron(text: &str) -> Result<Cron, CronError> {
    let parser = CronParser::builder()
        // So that "30 2,14 * * *" is kept through a change of the clocks, as "30 2 * * *" is.
        .fixed_time_rule(FixedTimeRule::NoWildcard)
        // As in "0/15".
        .sloppy_ranges(true);
    parser.build().parse(text).or_else(|error| match fields::numbers_weekdays(text) {
        true => Err(error),
        // Only Quartz's numbering reads "FRI-MON", and names mean the same days in it.
        false => parser.alternative_weekdays(true).build().parse(text),
    })
}
