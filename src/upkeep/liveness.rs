//! Which instances have fallen silent.
//!
//! A heartbeat is judged only by whether it changes, and silence is timed by this process's monotonic
//! clock. So no step of the database's clock can make a live instance look dead, or a dead one live.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::store::Heartbeat;
use crate::time::Micros;

/// The last heartbeat of each instance, and when it was first seen.
#[derive(Debug, Default)]
pub(super) struct Liveness(HashMap<u64, (Option<Micros>, Instant)>);

impl Liveness {
    /// Takes the heartbeats as they were at some moment between `asked` and `answered`. Returns those
    /// that have stood still for their instance's timeout, or for `default_timeout`.
    pub(super) fn silent(
        &mut self,
        heartbeats: &[Heartbeat],
        (asked, answered): (Instant, Instant),
        default_timeout: Duration,
    ) -> Vec<Heartbeat> {
        let (mut seen, mut silent) = (HashMap::new(), Vec::new());
        for heartbeat in heartbeats {
            let unchanged = self.0.get(&heartbeat.instance).filter(|it| it.0 == heartbeat.stamp);
            let since = unchanged.map_or(answered, |(_, since)| *since);
            seen.insert(heartbeat.instance, (heartbeat.stamp, since));
            if asked.saturating_duration_since(since)
                >= heartbeat.timeout.unwrap_or(default_timeout)
            {
                silent.push(*heartbeat);
            }
        }
        self.0 = seen;
        silent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_heartbeat_that_stands_still_for_its_own_timeout_is_silent() {
        let (mut liveness, began, seconds) =
            (Liveness::default(), Instant::now(), Duration::from_secs);
        let beat = |instance: u64, stamp: Option<i64>, timeout: Option<u64>| Heartbeat {
            instance,
            stamp: stamp.map(Micros),
            timeout: timeout.map(seconds),
            has_claims: true,
        };
        let mut first_silent = HashMap::new();
        for second in 0..100 {
            let stepping = if second % 2 == 0 { second } else { -second << 40 };
            let heartbeats = [
                beat(1, Some(stepping), Some(5)),
                beat(2, Some(second.min(10)), Some(5)),
                beat(3, Some(i64::MAX), Some(60)),
                beat(4, None, None),
            ];
            let now = began + seconds(second as u64);
            for silent in liveness.silent(&heartbeats, (now, now), seconds(15)) {
                first_silent.entry(silent.instance).or_insert(second);
            }
        }
        assert_eq!(first_silent, HashMap::from([(2, 15), (3, 60), (4, 15)]));
    }
}
