//! Retry policies.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, limits};

/// How long a message waits after each failure.
///
/// Made from [`Fixed`], [`Exponential`], [`Steps`], an array or `Vec` of durations, or a closure
/// `|failures: u32| -> Duration` that gets 1 for the first failure. A closure's answer is capped at
/// 100 years; if it panics, the default policy answers.
///
/// ```
/// use std::time::Duration;
/// use reliable_mq::{Exponential, Retry};
///
/// let doubling = Exponential::new(Duration::from_secs(1)).factor(2.0).jitter(0.0);
/// assert_eq!(Retry::from(doubling).delay(3), Duration::from_secs(4));
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Retry(Policy);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Policy {
    Fixed(Fixed),
    Exponential(Exponential),
    Steps(Steps),
    #[serde(skip)]
    Custom(Custom),
}

#[derive(Clone)]
struct Custom(Arc<dyn Fn(u32) -> Duration + Send + Sync>);

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<closure>")
    }
}

/// The same delay after every failure. The default is 10 s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fixed(#[serde(with = "humantime_serde")] Duration);

impl Fixed {
    /// Waits `delay` after every failure.
    pub const fn new(delay: Duration) -> Self {
        Self(delay)
    }
}

impl Default for Fixed {
    fn default() -> Self {
        Self(Duration::from_secs(10))
    }
}

/// A delay that grows with each failure.
///
/// The default is 1 s, 5 s, 25 s and so on, capped at 1 h, with up to 10% added jitter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exponential {
    #[serde(with = "humantime_serde")]
    first: Duration,
    factor: f64,
    #[serde(with = "humantime_serde")]
    cap: Duration,
    jitter: f64,
}

impl Exponential {
    /// Waits `first` after the first failure, with the default factor, cap and jitter.
    pub const fn new(first: Duration) -> Self {
        Self { first, factor: 5.0, cap: Duration::from_secs(3600), jitter: 0.1 }
    }

    /// What each delay is multiplied by: 1 or more.
    #[must_use]
    pub const fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// The longest delay, before jitter.
    #[must_use]
    pub const fn cap(self, cap: Duration) -> Self {
        Self { cap, ..self }
    }

    /// The largest share of a delay that is added at random: 0 to 1.
    #[must_use]
    pub const fn jitter(self, jitter: f64) -> Self {
        Self { jitter, ..self }
    }

    fn delay(&self, failures: u32) -> Duration {
        // Capped because zero times infinity is not a number.
        let growth = self.factor.powf(f64::from(failures - 1)).min(f64::MAX);
        let seconds = (self.first.as_secs_f64() * growth).min(self.cap.as_secs_f64());
        Duration::try_from_secs_f64(seconds * (1.0 + self.jitter * fastrand::f64()))
            .unwrap_or(self.cap)
    }

    fn check(&self) -> Result<(), Error> {
        if !(self.factor >= 1.0 && (0.0..=1.0).contains(&self.jitter)) {
            return Err(Error::invalid(format!(
                "the retry factor is {} and the jitter {}, but they must be at least 1, and 0 to 1",
                self.factor, self.jitter
            )));
        }
        check_delay(self.first)?;
        limits::check_duration("the retry cap", self.cap, self.first)
    }
}

impl Default for Exponential {
    fn default() -> Self {
        Self::new(Duration::from_secs(1))
    }
}

/// One delay for each retry. The list also sets the number of retries.
///
/// If a subscription's `max_retries` asks for more, the last step repeats.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Steps(Vec<Fixed>);

impl Steps {
    /// Waits each of `delays` in turn.
    pub fn new(delays: impl IntoIterator<Item = Duration>) -> Self {
        Self(delays.into_iter().map(Fixed).collect())
    }
}

impl Retry {
    /// The wait after failure number `failures`, counted from 1.
    pub fn delay(&self, failures: u32) -> Duration {
        let failures = failures.max(1);
        let delay = match &self.0 {
            Policy::Fixed(fixed) => fixed.0,
            Policy::Exponential(exponential) => exponential.delay(failures),
            Policy::Steps(Steps(steps)) => {
                let step = steps.get(failures as usize - 1).or(steps.last());
                step.map_or(Duration::ZERO, |step| step.0)
            }
            Policy::Custom(custom) => catch_unwind(AssertUnwindSafe(|| custom.0(failures)))
                .unwrap_or_else(|_| Exponential::default().delay(failures)),
        };
        delay.min(limits::LONGEST)
    }

    /// The number of retries, where the policy has one of its own.
    pub(crate) fn retries(&self) -> Option<u32> {
        match &self.0 {
            Policy::Steps(steps) => u32::try_from(steps.0.len()).ok(),
            _ => None,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match &self.0 {
            Policy::Fixed(fixed) => check_delay(fixed.0),
            Policy::Exponential(exponential) => exponential.check(),
            Policy::Steps(steps) => steps.0.iter().try_for_each(|step| check_delay(step.0)),
            Policy::Custom(_) => Ok(()),
        }
    }
}

fn check_delay(delay: Duration) -> Result<(), Error> {
    limits::check_duration("a retry delay", delay, Duration::ZERO)
}

impl Default for Retry {
    fn default() -> Self {
        Exponential::default().into()
    }
}

impl From<Fixed> for Retry {
    fn from(policy: Fixed) -> Self {
        Self(Policy::Fixed(policy))
    }
}

impl From<Exponential> for Retry {
    fn from(policy: Exponential) -> Self {
        Self(Policy::Exponential(policy))
    }
}

impl From<Steps> for Retry {
    fn from(policy: Steps) -> Self {
        Self(Policy::Steps(policy))
    }
}

impl From<Vec<Duration>> for Retry {
    fn from(steps: Vec<Duration>) -> Self {
        Steps::new(steps).into()
    }
}

impl<const N: usize> From<[Duration; N]> for Retry {
    fn from(steps: [Duration; N]) -> Self {
        Steps::new(steps).into()
    }
}

impl<F: Fn(u32) -> Duration + Send + Sync + 'static> From<F> for Retry {
    fn from(policy: F) -> Self {
        Self(Policy::Custom(Custom(Arc::new(policy))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn the_default_grows_fivefold_to_an_hour_with_a_tenth_of_jitter() {
        for (failures, seconds) in (1..).zip([1, 5, 25, 125, 625, 3125, 3600, 3600]) {
            let base = SECOND * seconds;
            let delay = Retry::default().delay(failures);
            assert!(base <= delay && delay <= base.mul_f64(1.1), "{delay:?}");
        }
    }

    #[test]
    fn exponential_delays_never_shrink_or_pass_the_cap() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let first = Duration::from_millis(rng.u64(0..3) * rng.u64(0..100_000));
            let cap = first + Duration::from_secs(rng.u64(0..1_000_000_000));
            let factor = [1.0, 1.0 + rng.f64() * 9.0, f64::INFINITY][rng.usize(0..3)];
            let retry = Retry::from(Exponential::new(first).factor(factor).cap(cap).jitter(0.0));
            retry.check().unwrap();

            let delays = [1, 2, 3, 64, 300, 100_000, u32::MAX].map(|n| retry.delay(n));
            assert_eq!(delays[0], first);
            assert!(delays.is_sorted(), "{retry:?} {delays:?}");
            assert!(delays[6] <= cap + Duration::from_micros(1));
        }
    }

    #[test]
    fn steps_set_the_number_of_retries_and_repeat_the_last() {
        let retry = Retry::from([SECOND, SECOND * 5]);
        assert_eq!(retry.retries(), Some(2));
        let delays = [1, 2, 3, u32::MAX].map(|n| retry.delay(n).as_secs());
        assert_eq!(delays, [1, 5, 5, 5]);
    }

    #[test]
    fn a_wild_closure_is_contained() {
        assert_eq!(Retry::from(|_| Duration::MAX).delay(1), limits::LONGEST);
        let delay = Retry::from(|n: u32| SECOND / (n - 1)).delay(1);
        assert_eq!(delay.as_secs(), 1);
    }

    #[test]
    fn impossible_policies_are_refused() {
        let default = Exponential::default();
        for policy in [
            default.factor(0.5),
            default.factor(f64::NAN),
            default.jitter(1.5),
            default.cap(Duration::ZERO),
        ] {
            assert!(Retry::from(policy).check().is_err(), "{policy:?}");
        }
        assert!(Retry::from([Duration::MAX]).check().is_err());
    }
}
