//! What to write in place of a rule that cannot be read, or that may not mean what its author thinks.

use humantime_serde::re::humantime;

use super::fields::{self, DAY, Field, WEEKDAY};
use super::syntax::{self, EVERY};

/// Why a rule that can be read is still refused.
pub(super) fn objection(text: &str, zone: &str) -> Option<String> {
    let Some(interval) = text.strip_prefix(EVERY) else { return ambiguous_weekdays(text) };
    match syntax::time_zone(zone) {
        Err(error) => Some(error.to_string()),
        Ok(_) if zone.eq_ignore_ascii_case("UTC") => None,
        Ok(_) => Some(format!(
            "an interval ticks by UTC and not by {zone:?}: call {}, or write a cron expression",
            call_to_every(interval)?
        )),
    }
}

/// What is wrong with an expression that the cron library refuses, if we can say more than it does.
pub(super) fn for_unreadable(text: &str) -> Option<String> {
    ambiguous_weekdays(text)
        .or_else(|| Some(format!("call {}", call_to_every(text.strip_prefix("@every ")?)?)))
        .or_else(|| year_without_seconds(text))
        .or_else(|| backward_ranges(text))
        .or_else(|| days_before_the_last(text))
        .or_else(|| bad_field(text))
}

fn call_to_every(interval: &str) -> Option<String> {
    let interval = humantime::parse_duration(interval).ok()?;
    Some(match interval.subsec_nanos() {
        0 => format!("`.every(Duration::from_secs({}))`", interval.as_secs()),
        _ => format!("`.every(Duration::from_millis({}))`", interval.as_millis()),
    })
}

/// `?` comes from Quartz, where Sunday is 1. Spring and Kubernetes took it over, with Sunday as 0.
fn ambiguous_weekdays(text: &str) -> Option<String> {
    if !text.contains('?') || !fields::numbers_weekdays(text) {
        return None;
    }
    let with_names = |sunday: u32| {
        let name = |day: &str| match day.parse::<u32>() {
            Ok(number) if (sunday..=7).contains(&number) => WEEKDAY.text((number - sunday) % 7),
            _ => day.into(),
        };
        let named = fields::rewrite(text, |field, entry| {
            let (days, suffix) = fields::days_and_suffix(entry);
            // Both ends are Sunday, so by name it would be that day alone.
            let days = if days == "0-7" { "0-6" } else { days };
            let (and, days) = days.strip_prefix('+').map_or(("", days), |days| ("+", days));
            let days: Vec<String> = days.split('-').map(name).collect();
            (field == WEEKDAY).then(|| format!("{and}{}{suffix}", days.join("-")))
        });
        Some(named).filter(|named| !fields::numbers_weekdays(named) && syntax::cron(named).is_ok())
    };
    let as_in_cron = format!("{:?} as cron counts, with Monday as 1", with_names(0)?);
    let as_in_quartz = with_names(1).map(|named| format!("{named:?} as Quartz counts, or "));
    Some(format!(
        "`?` with numbered weekdays is ambiguous, so name the days: write {}{as_in_cron}",
        as_in_quartz.unwrap_or_default()
    ))
}

/// Amazon's six fields run from the minute to the year, and have a `?` for one of the days.
fn year_without_seconds(text: &str) -> Option<String> {
    let with_seconds = format!("0 {text}");
    (text.contains('?') && fields::split(text).len() == 6 && syntax::cron(&with_seconds).is_ok())
        .then(|| format!("six fields begin with the second, so write {with_seconds:?}"))
}

fn backward_ranges(text: &str) -> Option<String> {
    let forward = fields::rewrite(text, unwrap_range);
    let readable = syntax::cron(&forward).is_ok();
    readable.then(|| format!("a range cannot run backwards, so write {forward:?}"))
}

/// `22-2` as `22-23,0-2`, and with a step as the list of its values.
fn unwrap_range(field: Field, entry: &str) -> Option<String> {
    let (range, step) = entry.split_once('/').map_or((entry, None), |(a, b)| (a, Some(b)));
    let (from, to) = range.split_once('-')?;
    let (from, to) = (field.value(from)?, field.value(to)?);
    if from <= to {
        return None;
    }
    let halves = [from..=field.most, field.least..=to];
    let entries: Vec<String> = match step {
        Some(step) => {
            let step = step.parse().ok().filter(|step| *step > 0)?;
            halves.into_iter().flatten().step_by(step).map(|value| field.text(value)).collect()
        }
        None => Vec::from(halves.map(|half| match half.into_inner() {
            (first, last) if first == last => field.text(first),
            (first, last) => format!("{}-{}", field.text(first), field.text(last)),
        })),
    };
    Some(entries.join(","))
}

/// No expression says `L-1`, since that day's number depends on the month and the year.
fn days_before_the_last(text: &str) -> Option<String> {
    let (_, day) = fields::split(text).into_iter().find(|(field, _)| *field == DAY)?;
    let before: u32 = day.strip_prefix(['L', 'l'])?.strip_prefix('-')?.parse().ok()?;
    let days = format!("{}-{}", 28u32.saturating_sub(before).max(1), 31u32.checked_sub(before)?);
    let wider = fields::rewrite(text, |field, _| (field == DAY).then(|| days.clone()));
    Some(format!(
        "`L` takes no offset, so write {wider:?}, and let the handler act only if the day of the \
        tick plus {before} is the last of its month"
    ))
}

/// Finds the field at fault by trying each alone.
fn bad_field(text: &str) -> Option<String> {
    fields::split(text).into_iter().find_map(|(suspect, written)| {
        let alone = fields::rewrite(text, |field, _| (field != suspect).then(|| "*".into()));
        let (error, Field { name, least, most, .. }) = (syntax::cron(&alone).err()?, suspect);
        let error = error.to_string();
        Some(format!(
            "the {name} ({least} to {most}) cannot be {written:?}: {}",
            error.escape_debug()
        ))
    })
}
