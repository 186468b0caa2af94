//! Patterns of topic names, as in an AMQP topic exchange.

use std::fmt;
use std::sync::Arc;

use crate::{Error, limits};

/// Workflows keep their runs and signals in topics that begin so. A second group would run them twice.
const RESERVED: [&str; 2] = ["workflow:", "workflow-signal:"];

/// Words between dots, where `*` stands for one word and `#` for any number, or none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Wildcard(pub(crate) Arc<str>);

/// Checks a pattern as [`subscribe_matching`](crate::Queue::subscribe_matching) does, with no database.
pub fn check_pattern(pattern: &str) -> Result<(), Error> {
    Wildcard::parse(pattern).map(drop)
}

impl Wildcard {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        limits::check_name("pattern", text)?;
        // AMQP would take `order*` literally, which is never what was meant.
        match text.split('.').find(|word| word.len() > 1 && word.contains(['*', '#'])) {
            Some(word) => Err(Error::invalid(format!(
                "the pattern {text:?} has the word {word:?}, but `*` and `#` stand for whole words \
                between dots, as in \"order.*\""
            ))),
            None => Ok(Self(text.into())),
        }
    }

    /// What every topic that matches begins with.
    pub(crate) fn prefix(&self) -> &str {
        let literal = self.0.split(['*', '#']).next().unwrap_or_default();
        literal.strip_suffix('.').unwrap_or(literal)
    }

    /// Only the last `#` is ever tried again, so the time is at most the product of the two lengths.
    pub(crate) fn matches(&self, topic: &str) -> bool {
        if RESERVED.iter().any(|prefix| topic.starts_with(prefix)) {
            return false;
        }
        let (mut pattern, mut words) = (self.0.split('.'), topic.split('.'));
        let mut retry = None;
        loop {
            let wanted = pattern.next();
            if wanted == Some("#") {
                retry = Some((pattern.clone(), words.clone()));
                continue;
            }
            match (wanted, words.next(), &mut retry) {
                (None, None, _) => return true,
                (Some(wanted), Some(word), _) if wanted == "*" || wanted == word => {}
                (_, Some(_), Some((after, swallowed))) => {
                    swallowed.next();
                    (pattern, words) = (after.clone(), swallowed.clone());
                }
                _ => return false,
            }
        }
    }
}

impl fmt::Display for Wildcard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pattern {:?}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_definition(pattern: &[&str], words: &[&str]) -> bool {
        match (pattern, words) {
            ([], _) => words.is_empty(),
            (["#", rest @ ..], _) => (0..=words.len()).any(|n| by_definition(rest, &words[n..])),
            ([first, rest @ ..], [word, words @ ..]) => {
                (*first == "*" || first == word) && by_definition(rest, words)
            }
            _ => false,
        }
    }

    #[test]
    fn matching_agrees_with_the_definition() {
        let (mut rng, mut matched) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..20_000 {
            let mut words = |from: &[&'static str]| -> Vec<&str> {
                (0..rng.usize(1..6)).map(|_| from[rng.usize(0..from.len())]).collect()
            };
            let (pattern, topic) =
                (words(&["a", "ab", "", "*", "#", "#"]), words(&["a", "ab", ""]));
            let (wildcard, name) = (Wildcard(pattern.join(".").into()), topic.join("."));
            let expected = by_definition(&pattern, &topic);
            assert_eq!(wildcard.matches(&name), expected, "{wildcard} and {name:?}");
            assert!(!expected || name.starts_with(wildcard.prefix()), "{wildcard} and {name:?}");
            matched += usize::from(expected);
        }
        assert!(matched > 2000);
    }

    #[test]
    fn the_longest_pattern_does_not_take_exponential_time() {
        let wildcard = Wildcard::parse(&format!("{}b", "#.a.".repeat(31))).unwrap();
        assert!(!wildcard.matches(&["a"; 64].join(".")));
    }

    #[test]
    fn no_pattern_matches_the_topics_of_workflows() {
        let matches = |topic| Wildcard::parse("#").unwrap().matches(topic);
        assert_eq!(
            ["workflow:a", "workflow-signal:a", "workflow.a"].map(matches),
            [false, false, true]
        );
    }

    #[test]
    fn a_wildcard_inside_a_word_is_refused() {
        for bad in ["order*", "a.#b", "**", ""] {
            assert!(Wildcard::parse(bad).is_err(), "{bad}");
        }
    }
}
