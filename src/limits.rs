//! The bounds on what users hand us, checked before any SQL.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::Error;

pub(crate) const NAME_BYTES: usize = 128;
pub(crate) const KEY_BYTES: usize = 255;
pub(crate) const PAYLOAD_BYTES: usize = 4 << 20;
pub(crate) const HEADER_BYTES: usize = 32 << 10;
pub(crate) const CONCURRENCY: usize = 1_000_000;
pub(crate) const BATCH_SIZE: usize = 100_000;
pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
/// A hundred years: far enough for any use, and near enough that no clock overflows.
pub(crate) const LONGEST: Duration = Duration::from_secs(36_525 * 86_400);

pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    check_bytes(what, name.len(), 1..=NAME_BYTES)?;
    if name.chars().any(char::is_control) {
        return Err(Error::invalid(format!("the {what} {name:?} has a control character")));
    }
    Ok(())
}

pub(crate) fn check_bytes(
    what: &str,
    bytes: usize,
    allowed: RangeInclusive<usize>,
) -> Result<(), Error> {
    if allowed.contains(&bytes) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    let least = if least == 0 { "at most".into() } else { format!("{least} to") };
    Err(Error::invalid(format!("the {what} has {bytes} bytes, but must have {least} {most}")))
}

pub(crate) fn check_count(
    what: &str,
    count: usize,
    allowed: RangeInclusive<usize>,
) -> Result<(), Error> {
    if allowed.contains(&count) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    Err(Error::invalid(format!("{what} is {count}, but must be {least} to {most}")))
}

pub(crate) fn check_duration(what: &str, value: Duration, least: Duration) -> Result<(), Error> {
    if (least..=LONGEST).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} is {value:?}, but must be {least:?} to 100 years")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_measured_in_bytes() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let name: String = (0..rng.usize(0..80))
                .map(|_| ['a', ' ', 'é', '語', '😀', '\''][rng.usize(0..6)])
                .collect();
            let valid = !name.is_empty() && name.len() <= 128;
            assert_eq!(check_name("topic", &name).is_ok(), valid, "{name}");
        }
        assert!(check_name("topic", "a\u{1b}[2J").is_err());
    }
}
