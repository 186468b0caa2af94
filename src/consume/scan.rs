//! The one loop that asks the database which lanes have work.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::runner::Task;
use crate::store::{self, GroupId, Lane, Store};
use crate::time::Micros;
use crate::watch::{ByPriority, Probe, Watch};

const HEADS_PER_STATEMENT: usize = 2000;
/// With more lanes than this, a topic that had nothing unfinished is asked about as a whole.
const MANY_LANES: usize = 64;
const FLOORS_PER_STATEMENT: usize = 200;
/// What a scan of the heads may cost. Any more is dead index entries, as an old snapshot leaves.
const STATEMENT_COST: Duration = Duration::from_millis(1);
const LANE_COST: Duration = Duration::from_micros(40);
/// Walking over those gets about a tenth of the time.
const REST_FACTOR: u32 = 10;
const LONGEST_BREATHER: Duration = Duration::from_millis(30);
const LONGEST_REST: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Scan {
    watches: Mutex<Vec<Weak<Watch>>>,
    wake: Arc<Notify>,
}

impl Scan {
    /// Scans the lane, at least every `idle`, for as long as the watch is kept.
    pub(super) fn watch(&self, lane: Lane, idle: Duration) -> Arc<Watch> {
        let watch = Arc::new(Watch::new(lane, idle, self.wake.clone()));
        self.watches.lock().push(Arc::downgrade(&watch));
        self.wake.notify_one();
        watch
    }

    pub(super) fn watch_priorities(&self, lane: Lane, idle: Duration) -> ByPriority {
        ByPriority::new(|priority| self.watch(Lane { priority, ..lane.clone() }, idle))
    }

    pub(super) fn task<'a>(&'a self, store: &'a Store) -> impl Task {
        Scanner {
            scan: self,
            store,
            heads: Heads::default(),
            began: Instant::now(),
            tick: Duration::ZERO,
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

struct Scanner<'a> {
    scan: &'a Scan,
    store: &'a Store,
    heads: Heads,
    /// When the last round began, and the time from then to the next.
    began: Instant,
    tick: Duration,
}

impl Task for Scanner<'_> {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        self.began = Instant::now();
        let (tick, probes) = self.scan.probes(self.began);
        self.tick = tick;
        let (heads, floors): (Vec<_>, Vec<_>) =
            probes.into_iter().partition(|(_, probe)| probe.floor.is_none());
        let mut result = Ok(());
        for probes in heads.chunks(HEADS_PER_STATEMENT) {
            result = result.and(self.heads.scan(self.store, probes).await);
        }
        for probes in floors.chunks(FLOORS_PER_STATEMENT) {
            result = result.and(scan_floors(self.store, probes).await);
        }
        if result.is_err() {
            // Or the next round would have nothing to ask, and pass for a success.
            heads.iter().chain(&floors).for_each(|(watch, _)| watch.scan_failed());
        }
        result
    }

    async fn wait(&mut self) {
        // Slow answers mean a busy server, which scans back to back would make busier.
        let breather = (self.began.elapsed() * 3).min(LONGEST_BREATHER);
        if breather > STATEMENT_COST * 3 {
            sleep(breather).await;
        }
        tokio::select! {
            () = sleep_until(self.began + self.tick) => {}
            () = self.scan.wake.notified() => {}
        }
    }
}

/// What scans of the heads remember.
#[derive(Debug, Default)]
struct Heads {
    last_excess: Duration,
    /// The topics that had something unfinished.
    occupied: HashSet<Arc<str>>,
}

impl Heads {
    async fn scan(&mut self, store: &Store, probes: &[(Arc<Watch>, Probe)]) -> store::Result<()> {
        let sifts = probes.len() > MANY_LANES;
        let topics = probes.iter().filter(|_| sifts).map(|(watch, _)| &watch.lane.topic);
        let topics: Vec<&Arc<str>> = topics.collect::<HashSet<_>>().into_iter().collect();
        let (asked, quiet): (Vec<_>, Vec<_>) = probes
            .iter()
            .partition(|(watch, _)| !sifts || self.occupied.contains(&watch.lane.topic));
        let (now, rest) = self.ask(store, &asked, &topics).await?;

        let (woken, empty): (Vec<_>, Vec<_>) =
            quiet.into_iter().partition(|(watch, _)| self.occupied.contains(&watch.lane.topic));
        empty.into_iter().for_each(|(watch, probe)| watch.scanned(*probe, None, now, rest));
        if !woken.is_empty() {
            self.ask(store, &woken, &[]).await?;
        }
        Ok(())
    }

    /// Returns the database's time, and how long the heads should be left alone.
    async fn ask(
        &mut self,
        store: &Store,
        probes: &[&(Arc<Watch>, Probe)],
        topics: &[&Arc<str>],
    ) -> store::Result<(Micros, Duration)> {
        let lanes: Vec<&Lane> = probes.iter().map(|(watch, _)| &watch.lane).collect();
        let names: Vec<&str> = topics.iter().map(|topic| &***topic).collect();
        let found = store.scan_heads(&lanes, &names).await?;
        let excess =
            found.took.saturating_sub(STATEMENT_COST + LANE_COST * found.firsts.len() as u32);
        // The lesser of two costs in a row, because one slow answer is more often a busy machine.
        let rest = (excess.min(std::mem::replace(&mut self.last_excess, excess)) * REST_FACTOR)
            .min(LONGEST_REST);
        let mut firsts = found.firsts.into_iter();
        for ((watch, probe), first) in probes.iter().zip(&mut firsts) {
            watch.scanned(*probe, first, found.now, rest);
        }
        for (&topic, first) in topics.iter().zip(firsts) {
            if first.is_some() {
                self.occupied.insert(topic.clone())
            } else {
                self.occupied.remove(topic)
            };
        }
        Ok((found.now, rest))
    }
}

async fn scan_floors(store: &Store, probes: &[(Arc<Watch>, Probe)]) -> store::Result<()> {
    let lanes = probes.iter().map(|(watch, probe)| (&watch.lane, probe.floor.unwrap_or_default()));
    let found = store.scan_from(&lanes.collect::<Vec<_>>()).await?;
    for ((watch, probe), first) in probes.iter().zip(found.firsts) {
        watch.scanned(*probe, first, found.now, Duration::ZERO);
    }
    Ok(())
}
