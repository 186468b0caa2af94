//! Deciding which errors are alike.
//!
//! Errors of one group with the same fixed text share a template. Each place for a value in it either
//! tells errors apart, as an HTTP status does, or is noise, as an order's id is. The values decide
//! which: a code has few and they repeat.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use super::{Count, ErrorGroup};
use crate::records::pattern::{self, Parts, WILDCARD};
use crate::store::{Catalog, Found, GroupId};

/// A place with more values than this is noise, unless they look like HTTP statuses.
const FEW_VALUES: usize = 10;
const MOST_VALUES: usize = 64;
/// Bounds the memory when every error has words of its own.
const MOST_BYTES: usize = 32 << 20;
/// What a string costs beside its bytes.
const OVERHEAD: usize = 64;

#[derive(Default)]
pub(super) struct Grouping {
    /// By topic, group and fixed text.
    templates: HashMap<(String, GroupId, Vec<String>), Template>,
    bytes: usize,
    /// Some messages were left out, for want of memory.
    pub(super) overflowed: bool,
}

#[derive(Default)]
struct Template {
    /// The values of each place, until there are too many.
    places: Vec<BTreeSet<String>>,
    /// By the value in each place.
    tallies: HashMap<Vec<String>, Tally>,
}

#[derive(Clone, Copy)]
struct Tally {
    count: u64,
    example: u64,
    latest: SystemTime,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.example = self.example.max(other.example);
        self.latest = self.latest.max(other.latest);
    }
}

impl Extend<Found> for Grouping {
    fn extend<I: IntoIterator<Item = Found>>(&mut self, messages: I) {
        for Found { row, failure, .. } in messages {
            let Some(failure) = failure else { continue };
            if self.bytes > MOST_BYTES {
                self.overflowed = true;
                return;
            }
            let Parts { fixed, values } = pattern::split(&failure.error);
            let fixed = fixed.into_iter().map(String::from).collect();
            let template = self.templates.entry((failure.topic, failure.group, fixed)).or_default();
            if template.add(&values, Tally { count: 1, example: row.id, latest: failure.at }) {
                self.bytes += 2 * failure.error.len() + OVERHEAD * (3 * values.len() + 8);
            }
        }
    }
}

impl Grouping {
    /// The largest count first.
    pub(super) fn finish(self, catalog: &Catalog) -> Vec<ErrorGroup> {
        let mut groups = Vec::new();
        for ((topic, group, fixed), template) in self.templates {
            for (pattern, Tally { count, example, latest }) in template.patterns(&fixed) {
                groups.push(ErrorGroup {
                    group: catalog.group_name(&topic, group).map(String::from),
                    topic: topic.clone(),
                    pattern,
                    count: Count { value: count, capped: self.overflowed },
                    example,
                    latest,
                });
            }
        }
        groups.sort_by(|a, b| {
            let names = (&a.topic, &a.group, &a.pattern).cmp(&(&b.topic, &b.group, &b.pattern));
            b.count.value.cmp(&a.count.value).then(names)
        });
        groups
    }
}

impl Template {
    /// Returns whether it took more memory.
    fn add(&mut self, values: &[&str], tally: Tally) -> bool {
        self.places.resize_with(values.len(), BTreeSet::new);
        let note = |(seen, value): (&mut BTreeSet<String>, &&str)| {
            if seen.len() > MOST_VALUES {
                return WILDCARD.to_owned();
            }
            seen.insert(value.to_string());
            value.to_string()
        };
        let (key, before) = (self.places.iter_mut().zip(values).map(note), self.tallies.len());
        self.tallies.entry(key.collect()).and_modify(|sum| sum.add(tally)).or_insert(tally);
        self.tallies.len() > before
    }

    fn patterns(self, fixed: &[String]) -> BTreeMap<String, Tally> {
        let messages = self.tallies.values().map(|tally| tally.count).sum();
        let kept: Vec<bool> = self.places.iter().map(|seen| is_code(seen, messages)).collect();
        let mut patterns = BTreeMap::<String, Tally>::new();
        for (values, tally) in self.tallies {
            let shown =
                values.iter().zip(&kept).map(|(value, kept)| if *kept { value } else { WILDCARD });
            let pieces = fixed.iter().zip(shown.chain([""]));
            let pattern = pieces.flat_map(|(fixed, value)| [fixed, value]).collect();
            patterns.entry(pattern).and_modify(|sum| sum.add(tally)).or_insert(tally);
        }
        patterns
    }
}

/// In doubt it says yes: a row too many is a nuisance, but two errors in one row are resent together.
fn is_code(values: &BTreeSet<String>, messages: u64) -> bool {
    let repeats = (values.len() as u64) < messages;
    let lengths_in = |range: std::ops::RangeInclusive<usize>| {
        values.iter().all(|value| range.contains(&value.len()))
    };
    match values.len() {
        // Its pattern would match the other values too.
        _ if values.contains(WILDCARD) => false,
        count if count <= FEW_VALUES => repeats || lengths_in(3..=5),
        count => count <= MOST_VALUES && repeats && lengths_in(3..=3),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(errors: &[String]) -> Vec<(String, u64)> {
        let mut template = Template::default();
        for error in errors {
            let tally = Tally { count: 1, example: 1, latest: SystemTime::UNIX_EPOCH };
            template.add(&pattern::split(error).values, tally);
        }
        let fixed = Vec::from_iter(pattern::split(&errors[0]).fixed.into_iter().map(String::from));
        template.patterns(&fixed).into_iter().map(|(text, tally)| (text, tally.count)).collect()
    }

    #[test]
    fn codes_stay_apart_however_rare_or_many_they_are() {
        let two = patterns(&["job 1 got 503".into(), "job 2 got 402".into()]);
        assert_eq!(two, [("job # got 402".into(), 1), ("job # got 503".into(), 1)]);
        let many = patterns(&Vec::from_iter((0..90).map(|n| format!("got {}", 400 + n % 30))));
        assert_eq!(many.len(), 30);
    }

    #[test]
    fn each_pattern_matches_exactly_the_errors_that_it_counts() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..200 {
            let spreads = [(); 2].map(|()| 1 << rng.u32(0..9));
            let count = rng.usize(1..150);
            let mut value = |spread| match rng.u32(..300) {
                0 => WILDCARD.into(),
                _ => (95 + rng.u32(..spread)).to_string(),
            };
            let error = |_| format!("a {} b {}", value(spreads[0]), value(spreads[1]));
            let errors = Vec::from_iter((0..count).map(error));
            for (text, count) in patterns(&errors) {
                let matched = errors.iter().filter(|error| pattern::matches(&text, error));
                assert_eq!(matched.count() as u64, count, "{text}");
            }
        }
    }
}
