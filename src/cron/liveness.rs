//! Which schedulers have stopped, judged by watching their heartbeats and by no wall clock.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::store::cron::Peer;
use crate::time::Micros;

#[derive(Debug, Default)]
pub(super) struct Liveness {
    /// Each peer's latest heartbeat, and for how long we have watched it stand still.
    watched: HashMap<u64, (Micros, Duration)>,
    looked_at: Option<Instant>,
}

impl Liveness {
    /// Takes one look of a series that are `interval` apart, and returns the peers that have stopped.
    pub(super) fn stopped<'a>(
        &mut self,
        peers: &'a [Peer],
        now: Instant,
        interval: Duration,
    ) -> Vec<&'a Peer> {
        // A longer gap may be an outage, in which the peers could not write either.
        let gap = self.looked_at.replace(now).map_or(Duration::ZERO, |at| (now - at).min(interval));
        let before = std::mem::take(&mut self.watched);
        let has_stopped = |peer: &&Peer| {
            let unchanged = before.get(&peer.id).filter(|(beat_at, _)| *beat_at == peer.beat_at);
            let still_for = unchanged.map_or(Duration::ZERO, |(_, still_for)| *still_for + gap);
            self.watched.insert(peer.id, (peer.beat_at, still_for));
            still_for >= peer.timeout
        };
        peers.iter().filter(has_stopped).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Each look is our time in seconds, and the heartbeat that we see. The timeout is 3 s.
    fn stopped(looks: &[(u32, i64)]) -> bool {
        let (mut liveness, began) = (Liveness::default(), Instant::now());
        looks.iter().any(|&(second, beat_at)| {
            let peer =
                Peer { id: 1, beat_at: Micros(beat_at), timeout: 3 * SECOND, ranks: [].into() };
            !liveness.stopped(&[peer], began + second * SECOND, SECOND).is_empty()
        })
    }

    #[test]
    fn only_a_heartbeat_that_we_saw_stand_still_has_stopped() {
        assert!(stopped(&[(0, 7), (1, 7), (2, 7), (3, 7)]));
        // The database's clock steps either way.
        assert!(!stopped(&[(0, 7), (1, 1 << 50), (2, 8), (3, 3), (4, 3), (5, 3), (6, 4)]));
        // We lose the database for a minute.
        assert!(!stopped(&[(0, 7), (60, 7), (61, 7), (62, 8)]));
    }
}
