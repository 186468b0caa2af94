//! The one loop that asks the database which lanes have work.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::pulse::Pulse;
use crate::store::{GroupId, Lane, Store};
use crate::watch::{Probe, Ranks, Watch};

const HEADS_PER_STATEMENT: usize = 2000;
const FLOORS_PER_STATEMENT: usize = 200;
/// What a scan of the heads may cost. Any more is dead index entries, as an old snapshot leaves.
const STATEMENT_COST: Duration = Duration::from_millis(1);
const LANE_COST: Duration = Duration::from_micros(20);
/// Walking over those gets about a tenth of the time.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Scan {
    watches: Mutex<Vec<Weak<Watch>>>,
    wake: Arc<Notify>,
    pulse: Arc<Pulse>,
}

impl Scan {
    pub(super) fn new(pulse: Arc<Pulse>) -> Self {
        Self { watches: Mutex::default(), wake: Arc::default(), pulse }
    }

    /// Scans the lane, at least every `idle`, for as long as the watch is kept.
    pub(super) fn watch(&self, lane: Lane, idle: Duration) -> Arc<Watch> {
        let watch = Arc::new(Watch::new(lane, idle, self.wake.clone()));
        self.watches.lock().push(Arc::downgrade(&watch));
        self.wake.notify_one();
        watch
    }

    pub(super) fn watch_ranks(&self, lane: Lane, idle: Duration) -> Ranks {
        Ranks::new(|priority| self.watch(Lane { priority, ..lane.clone() }, idle))
    }

    pub(super) async fn run(&self, store: &Store) {
        // The lesser of two costs in a row, because one slow answer is more often a busy machine.
        let mut last_excess = Duration::ZERO;
        loop {
            let began = Instant::now();
            let (tick, probes) = self.probes(began);
            let (heads, floors): (Vec<_>, Vec<_>) =
                probes.into_iter().partition(|(_, probe)| probe.floor.is_none());
            for probes in heads.chunks(HEADS_PER_STATEMENT) {
                let result = scan_heads(store, probes, &mut last_excess).await;
                self.pulse.check(result).await;
            }
            for probes in floors.chunks(FLOORS_PER_STATEMENT) {
                self.pulse.check(scan_floors(store, probes).await).await;
            }
            drop((heads, floors));
            tokio::select! {
                () = sleep_until(began + tick) => {}
                () = self.wake.notified() => {}
            }
        }
    }

    /// The time to the next round, and the lanes to ask about in this one.
    fn probes(&self, now: Instant) -> (Duration, Vec<(Arc<Watch>, Probe)>) {
        let mut watches = self.watches.lock();
        watches.retain(|watch| watch.strong_count() > 0);
        let watches: Vec<Arc<Watch>> = watches.iter().filter_map(Weak::upgrade).collect();
        let tick = watches.iter().map(|watch| watch.pace(now)).min();
        let tick = tick.unwrap_or(Duration::from_secs(3600));
        let probes: Vec<_> = watches.iter().map(|watch| watch.probe(now, tick, false)).collect();
        // A topic's priorities are seen in one snapshot, so that none is claimed ahead of a higher.
        fn family(Watch { lane, .. }: &Watch) -> Option<(&str, GroupId)> {
            lane.kind.has_priorities().then_some((&lane.topic, lane.group))
        }
        let asked = watches.iter().zip(&probes).filter(|(_, probe)| probe.is_some());
        let asked: HashSet<_> = asked.filter_map(|(watch, _)| family(watch)).collect();
        let complete = |(watch, probe): (&Arc<Watch>, Option<Probe>)| {
            let along = || {
                family(watch)
                    .filter(|family| asked.contains(family))
                    .and_then(|_| watch.probe(now, tick, true))
            };
            Some((watch.clone(), probe.or_else(along)?))
        };
        (tick, watches.iter().zip(probes).filter_map(complete).collect())
    }
}

async fn scan_heads(
    store: &Store,
    probes: &[(Arc<Watch>, Probe)],
    last_excess: &mut Duration,
) -> sqlx::Result<()> {
    let lanes: Vec<&Lane> = probes.iter().map(|(watch, _)| &watch.lane).collect();
    let found = store.scan_heads(&lanes).await?;
    let excess = found.took.saturating_sub(STATEMENT_COST + LANE_COST * lanes.len() as u32);
    let rest = (excess.min(std::mem::replace(last_excess, excess)) * REST_FACTOR).min(LONGEST_REST);
    for ((watch, probe), first) in probes.iter().zip(found.firsts) {
        watch.scanned(*probe, first, found.now, rest);
    }
    Ok(())
}

async fn scan_floors(store: &Store, probes: &[(Arc<Watch>, Probe)]) -> sqlx::Result<()> {
    let lanes = probes.iter().map(|(watch, probe)| (&watch.lane, probe.floor.unwrap_or_default()));
    let found = store.scan_from(&lanes.collect::<Vec<_>>()).await?;
    for ((watch, probe), first) in probes.iter().zip(found.firsts) {
        watch.scanned(*probe, first, found.now, Duration::ZERO);
    }
    Ok(())
}
