//! When a schedule ticks.

use std::time::Duration;

use croner::Cron;
use humantime_serde::re::humantime;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::advice;
use super::syntax::{EVERY, cron, time_zone};
use crate::Error;
use crate::limits::{check_bytes, check_duration};
use crate::time::Micros;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// A tick is missed when it is later than a tenth of the way to the next, within these bounds.
const LEAST_GRACE: Duration = Duration::from_secs(2);
const MOST_GRACE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) enum Rule {
    Cron(Box<Cron>, TimeZone),
    /// On multiples of it since 1970, so that every instance and every restart agrees.
    Every(Duration),
}

pub(super) fn refusal(text: &str, reason: &str) -> Error {
    Error::invalid(format!("{text:?} is not a schedule: {reason}"))
}

impl Rule {
    pub(super) fn text_of_interval(interval: Duration) -> String {
        format!("{EVERY}{}", humantime::format_duration(interval))
    }

    pub(super) fn parse(text: &str, zone: &str) -> Result<Self, Error> {
        check_bytes("cron expression", text.len(), 1..=255)?;
        check_bytes("time zone", zone.len(), 1..=64)?;
        let refuse = |advice: Option<String>, error: &dyn std::fmt::Display| {
            refusal(text, &advice.unwrap_or_else(|| error.to_string().escape_debug().to_string()))
        };
        if let Some(interval) = text.strip_prefix(EVERY) {
            let interval =
                humantime::parse_duration(interval).map_err(|error| refuse(None, &error))?;
            check_duration("the interval", interval, SHORTEST_INTERVAL)?;
            return Ok(Self::Every(interval));
        }
        let zone = time_zone(zone)?;
        let cron = cron(text).map_err(|error| refuse(advice::for_unreadable(text), &error))?;
        Ok(Self::Cron(Box::new(cron), zone))
    }

    pub(super) fn next_after(&self, time: Micros) -> Option<Micros> {
        match self {
            Self::Every(interval) => {
                let interval = Micros::span(*interval);
                Some(Micros((time.0.div_euclid(interval) + 1) * interval))
            }
            Self::Cron(cron, zone) => {
                let whole_second = Timestamp::from_second(time.0.div_euclid(1_000_000)).ok()?;
                let next =
                    cron.find_next_occurrence(&whole_second.to_zoned_datetime(zone.clone()), false);
                Some(Micros(next.ok()?.timestamp().as_microsecond()))
            }
        }
    }

    /// The ticks to send at `now`, when `first` is the earliest that has not been dealt with.
    pub(super) fn due(&self, first: Micros, now: Micros, catch_up: usize) -> Vec<Micros> {
        let on_time = |tick: Micros| {
            let gap = self.next_after(tick).map_or(Duration::MAX, |next| next.since(tick));
            now.since(tick) <= (gap / 10).clamp(LEAST_GRACE, MOST_GRACE)
        };
        let ticks_from = |first: Option<Micros>| -> Vec<Micros> {
            std::iter::successors(first, |tick| self.next_after(*tick))
                .take_while(|tick| *tick <= now)
                .collect()
        };
        // After downtime only the latest ticks count, so look back ever further and not from the start.
        let mut back = LEAST_GRACE;
        loop {
            let start = now.minus(back);
            let mut ticks =
                ticks_from(if start < first { Some(first) } else { self.next_after(start) });
            let missed = ticks.iter().rposition(|tick| !on_time(*tick)).map_or(0, |last| last + 1);
            if missed > catch_up || start < first {
                return ticks.split_off(missed.saturating_sub(catch_up));
            }
            back *= 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Micros {
        Micros(text.parse::<Timestamp>().unwrap().as_microsecond())
    }

    #[test]
    fn half_past_two_in_berlin_comes_once_on_both_days_that_the_clocks_change() {
        let rule = Rule::parse("30 2 * * *", "Europe/Berlin").unwrap();
        for (from, expected) in [
            ("2027-03-27T12:00Z", ["2027-03-28T03:00+02:00", "2027-03-29T02:30+02:00"]),
            ("2027-10-30T12:00Z", ["2027-10-31T02:30+02:00", "2027-11-01T02:30+01:00"]),
        ] {
            let expected = expected.map(at);
            // From every minute, since a late or restarted instance may ask at any of them.
            for minute in 0..36 * 60 {
                let now = at(from).plus(Duration::from_secs(minute * 60));
                assert_eq!(
                    rule.next_after(now),
                    expected.into_iter().find(|tick| *tick > now),
                    "{from} {minute}"
                );
            }
        }
    }

    #[test]
    fn after_downtime_the_latest_ticks_are_sent_up_to_the_bound() {
        let (hourly, first) = (Rule::parse("0 * * * *", "UTC").unwrap(), at("2027-01-01T00:00Z"));
        let due = |now: &str, catch_up| hourly.due(first, at(now), catch_up);
        assert_eq!(due("2027-01-01T00:00:30Z", 0), [first]);
        assert_eq!(due("2027-01-01T02:30Z", 0), []);
        assert_eq!(due("2027-01-01T02:00:01Z", 0), [at("2027-01-01T02:00Z")]);
        assert_eq!(
            due("2027-01-01T02:00:01Z", 1),
            [at("2027-01-01T01:00Z"), at("2027-01-01T02:00Z")]
        );
        assert_eq!(due("2027-01-01T02:30Z", 1), [at("2027-01-01T02:00Z")]);
        assert_eq!(due("2027-01-01T02:30Z", 2), [at("2027-01-01T01:00Z"), at("2027-01-01T02:00Z")]);
        assert_eq!(due("2027-01-01T02:30Z", 9).len(), 3);

        let often = Rule::parse("every 100ms", "UTC").unwrap();
        assert_eq!(often.due(first, at("2037-01-01T00:00Z"), 1).len(), 1 + 21);
        assert_eq!(often.due(first, at("2027-01-01T00:00:01Z"), 1).len(), 11);
    }

    #[test]
    fn no_text_makes_it_panic() {
        let mut rng = fastrand::Rng::with_seed(10);
        let parts = [
            "*",
            "/",
            "-",
            ",",
            "0",
            "7",
            "31",
            "99999999999",
            "L",
            "W",
            "#",
            "?",
            "é",
            "MON",
            "@daily",
            "+",
        ];
        let mut parsed = 0;
        for _ in 0..3000 {
            let mut field = || match rng.bool() {
                true => "*".to_owned(),
                false => (0..rng.usize(1..4)).map(|_| parts[rng.usize(..parts.len())]).collect(),
            };
            let text = [(); 5].map(|()| field()).join(" ");
            advice::objection(&text, "UTC");
            if let Ok(rule) = Rule::parse(&text, "America/Nuuk") {
                parsed += 1;
                assert!(rule.next_after(Micros(1 << 50)).is_none_or(|next| next > Micros(1 << 50)));
            }
        }
        assert!(parsed > 100);
    }
}
