//! The one loop that asks the database which lanes have work.

use std::collections::HashSet;
use std::mem::{Discriminant, discriminant};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::Watch;
use super::cursor::Probe;
use crate::runner::Task;
use crate::store::{self, GroupId, Heads, Lane, State, Store};

const LANES_PER_STATEMENT: usize = 2000;
/// With more lanes than this, a topic that had nothing unfinished is asked about as a whole.
const MANY_LANES: usize = 64;
/// If asking about whole topics is too slow, each lane is asked about for this long instead.
const SIFT_AGAIN_AFTER: Duration = Duration::from_secs(10);
const LONGEST_BREATHER: Duration = Duration::from_millis(30);

type Asked = (Arc<Watch>, Probe);

#[derive(Debug, Default)]
pub(crate) struct Scan {
    watches: Mutex<Vec<Weak<Watch>>>,
    wake: Arc<Notify>,
}

impl Scan {
    /// Scans the lane, at least every `idle`, for as long as the watch is kept.
    pub(super) fn watch(&self, lane: Lane, idle: Duration, readers: &[&Arc<Notify>]) -> Arc<Watch> {
        let readers = readers.iter().copied().cloned().collect();
        let watch = Arc::new(Watch::new(lane, idle, readers, self.wake.clone()));
        self.watches.lock().push(Arc::downgrade(&watch));
        self.wake.notify_one();
        watch
    }

    pub(crate) fn watches(&self) -> Vec<Arc<Watch>> {
        let mut watches = self.watches.lock();
        watches.retain(|watch| watch.strong_count() > 0);
        watches.iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn task<'a>(&'a self, store: &'a Store) -> impl Task {
        let now = Instant::now();
        Scanner {
            scan: self,
            store,
            began: now,
            tick: Duration::ZERO,
            occupied: HashSet::new(),
            sift_from: now,
        }
    }
}

struct Scanner<'a> {
    scan: &'a Scan,
    store: &'a Store,
    /// When the last round began, and the time from then to the next.
    began: Instant,
    tick: Duration,
    /// The topics that had something unfinished.
    occupied: HashSet<Arc<str>>,
    sift_from: Instant,
}

impl Task for Scanner<'_> {
    type Error = store::Error;

    async fn run_once(&mut self) -> store::Result<()> {
        self.began = Instant::now();
        let (mut alone, together): (Vec<Asked>, Vec<Asked>) =
            self.probes().into_iter().partition(|(_, it)| it.alone);
        let mut result = Ok(());
        for part in together.chunks(LANES_PER_STATEMENT) {
            if let Err(error) = self.sift(part).await {
                // Otherwise the next round would have nothing to ask, and would count as a success.
                part.iter().for_each(|(watch, _)| watch.update(|cursor, _| cursor.scan_failed()));
                result = Err(error);
            }
        }
        result?;
        // However many lanes are slow, a round spends its time limit on only one of them.
        fastrand::shuffle(&mut alone);
        for asked in &alone {
            let Some(heads) = self.store.scan(&lanes(&[asked]), &[]).await? else { break };
            tell(&[asked], &heads);
        }
        Ok(())
    }

    async fn wait(&mut self) {
        // Slow answers mean a busy server, which scans back to back would make busier.
        let took = self.began.elapsed();
        if took > Duration::from_millis(1) {
            sleep((took * 3).min(LONGEST_BREATHER)).await;
        }
        let _ = timeout_at(self.began + self.tick, self.scan.wake.notified()).await;
    }
}

impl Scanner<'_> {
    /// The lanes to ask about in this round. Also sets the time to the next.
    fn probes(&mut self) -> Vec<Asked> {
        let watches = self.scan.watches();
        let paces = watches.iter().map(|watch| watch.update(|cursor, now| cursor.pace(now)));
        self.tick = paces.min().unwrap_or(Duration::from_secs(3600));
        if self.occupied.len() > watches.len() {
            self.occupied.clear();
        }
        let probe =
            |watch: &Watch, along| watch.update(|cursor, now| cursor.probe(now, self.tick, along));
        let probes: Vec<Option<Probe>> = watches.iter().map(|watch| probe(watch, false)).collect();
        // A topic's priorities are seen in one snapshot, so that none is claimed ahead of a higher.
        fn family(Watch { lane, .. }: &Watch) -> Option<(&str, GroupId, Discriminant<State>)> {
            matches!(lane.state, State::New(_) | State::Ready(_) | State::Queued(_)).then_some((
                &lane.topic,
                lane.group,
                discriminant(&lane.state),
            ))
        }
        let asked = watches.iter().zip(&probes).filter(|(_, probe)| probe.is_some());
        let asked: HashSet<_> = asked.filter_map(|(watch, _)| family(watch)).collect();
        let complete = |(watch, own): (&Arc<Watch>, Option<Probe>)| {
            let along =
                || family(watch).filter(|it| asked.contains(it)).and_then(|_| probe(watch, true));
            Some((watch.clone(), own.or_else(along)?))
        };
        watches.iter().zip(probes).filter_map(complete).collect()
    }

    /// Among many lanes, asks only once about each topic that had nothing unfinished.
    async fn sift(&mut self, probes: &[Asked]) -> store::Result<()> {
        if probes.len() <= MANY_LANES || self.began < self.sift_from {
            return self.ask(probes.iter().collect()).await;
        }
        let topics: HashSet<&Arc<str>> =
            probes.iter().map(|(watch, _)| &watch.lane.topic).collect();
        let (busy, quiet): (Vec<&Asked>, Vec<&Asked>) =
            probes.iter().partition(|(watch, _)| self.occupied.contains(&watch.lane.topic));
        let names: Vec<&str> = topics.iter().map(|topic| &***topic).collect();
        let Some(heads) = self.store.scan(&lanes(&busy), &names).await? else {
            self.sift_from = Instant::now() + SIFT_AGAIN_AFTER;
            return self.ask(probes.iter().collect()).await;
        };
        tell(&busy, &heads);
        for (topic, first) in topics.into_iter().zip(&heads.firsts[busy.len()..]) {
            match first {
                Some(_) => self.occupied.insert(topic.clone()),
                None => self.occupied.remove(topic),
            };
        }
        let (woken, empty): (Vec<_>, Vec<_>) =
            quiet.into_iter().partition(|(watch, _)| self.occupied.contains(&watch.lane.topic));
        tell(&empty, &Heads { firsts: vec![None; empty.len()], ..heads });
        self.ask(woken).await
    }

    /// If the lanes take too long together, halves them until the slow ones are found.
    async fn ask(&self, probes: Vec<&Asked>) -> store::Result<()> {
        let mut parts = vec![&probes[..]];
        while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
            match (self.store.scan(&lanes(part), &[]).await?, part) {
                (Some(heads), _) => tell(part, &heads),
                (None, [(watch, _)]) => {
                    let db_now = self.store.now().await?;
                    watch.update(|cursor, now| cursor.scan_timed_out(db_now, now));
                }
                (None, _) => parts.extend(part.chunks(part.len().div_ceil(2)).rev()),
            }
        }
        Ok(())
    }
}

fn lanes<'a>(probes: &[&'a Asked]) -> Vec<&'a Lane> {
    probes.iter().map(|(watch, _)| &watch.lane).collect()
}

fn tell(probes: &[&Asked], heads: &Heads) {
    for ((watch, probe), first) in probes.iter().zip(&heads.firsts) {
        watch.update(|cursor, now| cursor.scanned(*probe, *first, heads.now, now));
    }
}
