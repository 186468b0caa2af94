//! How much to claim: what idle handlers can start at once, and what busy ones will start soon.

use std::time::Duration;

/// Claim ahead only what the handlers will start within this time.
const HORIZON: Duration = Duration::from_millis(100);
const MOST_AHEAD: usize = 4000;
/// A subscription claims no more while this weight of its outcomes is unwritten.
pub(crate) const MOST_UNSETTLED: usize = 5000;

/// How long a subscription's recent calls took.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pace {
    mean: Option<Duration>,
    /// How many messages have been timed.
    timed: usize,
}

impl Pace {
    pub(crate) fn record(&mut self, took: Duration, messages: usize) {
        self.mean = Some((self.mean.unwrap_or(took) * 15 + took) / 16);
        self.timed = self.timed.saturating_add(messages);
    }

    /// The mean time of a call, if one is expected to end within the horizon.
    pub(crate) fn quick(self) -> Option<Duration> {
        self.mean.filter(|mean| *mean <= HORIZON)
    }
}

/// What a subscription has in hand.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub(crate) concurrency: usize,
    pub(crate) batch_size: usize,
    /// Calls that are running.
    pub(crate) running: usize,
    /// Messages that are claimed and have not started.
    pub(crate) buffered: usize,
    pub(crate) out_of_bytes: bool,
    pub(crate) unsettled: usize,
}

/// Messages to claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Room {
    /// As many as would start at once.
    pub(crate) idle: usize,
    /// Those and the ones to claim ahead.
    pub(crate) total: usize,
}

pub(crate) fn room(pace: Pace, load: Load) -> Room {
    if load.unsettled >= MOST_UNSETTLED {
        return Room::default();
    }
    let slots = load.concurrency.saturating_sub(load.running).saturating_mul(load.batch_size);
    let ahead = pace.quick().filter(|_| !load.out_of_bytes).map_or(0, |mean| {
        let calls = load.concurrency as f64 * HORIZON.as_secs_f64() / mean.as_secs_f64();
        // A few quick calls prove little, so it grows with the evidence.
        ((calls * load.batch_size as f64) as usize)
            .min(pace.timed.saturating_mul(4))
            .min(MOST_AHEAD)
    });
    let (idle, free) = (
        slots.saturating_sub(load.buffered),
        ahead.saturating_sub(load.buffered.saturating_sub(slots)),
    );
    // Refilling only from half empty keeps the claims large.
    Room { idle, total: idle.saturating_add(if free * 2 >= ahead { free } else { 0 }) }
}

/// How long to stay away after other instances had every row of a claim that `took` so long. Instances
/// that all go on at once would race for the next rows too. `random` is between 0 and 1.
pub(crate) fn after_lost_race(took: Duration, random: f64) -> Duration {
    (took * 8).min(2 * HORIZON).mul_f64(random)
}

/// Whether a subscription that has claimed `held` bytes ahead must stop, with `left` of the queue's
/// `budget`. None gets more than the others leave, and each gets a little whatever they hold.
pub(crate) fn out_of_bytes(held: usize, left: usize, budget: usize) -> bool {
    held >= left.max(budget / 64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paced(milliseconds: u64, messages: usize) -> Pace {
        let mut pace = Pace::default();
        pace.record(Duration::from_millis(milliseconds), messages);
        pace
    }

    #[test]
    fn only_handlers_that_have_proved_quick_get_messages_ahead() {
        let load = Load { concurrency: 4, batch_size: 1, running: 3, ..Load::default() };
        let paces =
            [Pace::default(), paced(101, 1000), paced(10, 2), paced(10, 1000), paced(0, 9000)];
        assert_eq!(paces.map(|pace| room(pace, load).total), [1, 1, 9, 41, 1 + MOST_AHEAD]);
    }

    #[test]
    fn a_buffer_refills_from_half_empty_and_not_past_its_bounds() {
        let (pace, load) = (
            paced(10, 1000),
            Load { concurrency: 4, batch_size: 1, running: 4, ..Load::default() },
        );
        assert_eq!([21, 20].map(|buffered| room(pace, Load { buffered, ..load }).total), [0, 20]);
        assert_eq!(
            room(pace, Load { running: 3, out_of_bytes: true, ..load }),
            Room { idle: 1, total: 1 }
        );
        assert_eq!(room(pace, Load { running: 0, unsettled: MOST_UNSETTLED, ..load }).total, 0);
    }

    #[test]
    fn the_pause_after_a_lost_race_grows_with_the_claim_up_to_a_bound() {
        let pause = |took| after_lost_race(Duration::from_millis(took), 0.5).as_millis();
        assert_eq!([1, 10, 60_000].map(pause), [4, 40, 100]);
    }

    #[test]
    fn no_subscription_takes_the_whole_budget_or_is_left_with_nothing() {
        assert!(!out_of_bytes(3199, 3201, 6400) && out_of_bytes(3200, 3200, 6400));
        assert!(!out_of_bytes(99, 0, 6400) && out_of_bytes(100, 0, 6400));
    }
}
