//! What this instance knows about one lane: when it next has work, and from where.
//!
//! The scan, commits and settles write here, and the loop that serves the lane waits here. All of it
//! is hints: the database decides what is due, and the scan repairs whatever is missed.

mod pass;
mod priorities;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::store::{Kind, Lane, Position};
use crate::time::Micros;
pub(crate) use priorities::ByPriority;

/// The pace of the scan for a lane with traffic.
const FAST: Duration = Duration::from_millis(5);
/// The same while the lane has brief claims, which the scan takes for work.
const CROWDED: Duration = Duration::from_millis(40);
/// After traffic the pace stays fast this long, and then eases.
const STAYS_FAST: Duration = Duration::from_millis(250);
/// How far back a scan from the floor looks for transactions that committed late.
const SLACK: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct Watch {
    pub(crate) lane: Lane,
    /// The pace of the scan when the lane is quiet.
    idle: Duration,
    state: Mutex<State>,
    changed: Notify,
    scan: Arc<Notify>,
}

#[derive(Debug)]
struct State {
    /// Where work that is due now begins.
    ready: Option<Position>,
    /// The earliest work that is due later. The scan finds the next one when this has passed.
    timer: Option<(Position, Instant)>,
    /// Nothing is known to be pending before this.
    floor: Micros,
    /// Odd while a pass over the lane runs.
    turn: u64,
    /// Where the latest pass began.
    began: Position,
    traffic: Option<Instant>,
    crowded: bool,
    /// `None` if the next scan must ask about it.
    scanned: Option<Instant>,
    /// A scan has answered at least once.
    known: bool,
    /// The head is not scanned again before this, if it was slow.
    rest_head_until: Instant,
}

/// A lane's part in one scan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Probe {
    /// `None` asks from the head.
    pub(crate) floor: Option<Micros>,
    turn: u64,
}

impl State {
    fn due_from(&mut self, now: Instant) -> Option<Position> {
        if let Some((from, _)) = self.timer.take_if(|(_, due)| *due <= now) {
            self.ready = Some(self.ready.map_or(from, |ready| ready.min(from)));
        }
        self.ready
    }

    fn pace(&self, idle: Duration, now: Instant) -> Duration {
        let fastest = if self.crowded { CROWDED } else { FAST };
        match self.traffic {
            Some(traffic) => {
                ((now - traffic).saturating_sub(STAYS_FAST) / 8).max(fastest).min(idle)
            }
            None => idle,
        }
    }
}

impl Watch {
    /// `scan` wakes the instance's scan.
    pub(crate) fn new(lane: Lane, idle: Duration, scan: Arc<Notify>) -> Self {
        let now = Instant::now();
        let state = State {
            ready: None,
            timer: None,
            floor: Micros::EARLIEST,
            turn: 0,
            began: Position::HEAD,
            traffic: None,
            crowded: false,
            scanned: None,
            known: false,
            rest_head_until: now,
        };
        Self { lane, idle, state: Mutex::new(state), changed: Notify::new(), scan }
    }

    /// Notes that a row at `at` falls due, where the database's clock now reads `now`.
    pub(crate) fn expect(&self, at: Micros, now: Micros) {
        let wait = at.since(now).min(Duration::from_secs(86_400));
        self.merge(Position::at(at), Instant::now() + wait);
    }

    /// Notes that a row has just arrived. The scan finds it if it lies before the floor.
    pub(crate) fn nudge(&self) {
        self.nudge_for(Duration::ZERO);
    }

    /// The same for a row that was written `age` ago, and has only now been committed.
    pub(crate) fn nudge_for(&self, age: Duration) {
        let floor = self.state.lock().floor.minus(age).max(Micros::EARLIEST);
        self.merge(Position::at(floor), Instant::now());
        self.hurry();
    }

    /// Puts the scan into its fast pace.
    pub(crate) fn hurry(&self) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let before = state.pace(self.idle, now);
        state.traffic = Some(now);
        if state.pace(self.idle, now) < before {
            self.scan.notify_one();
        }
    }

    fn merge(&self, from: Position, due: Instant) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let ready = state.due_from(now);
        if due <= now {
            state.ready = Some(ready.map_or(from, |ready| ready.min(from)));
        } else if state.timer.is_none_or(|(earliest, _)| from < earliest) {
            state.timer = Some((from, due));
        } else {
            return;
        }
        if ready.is_none() {
            self.changed.notify_waiters();
        }
    }

    /// Where the lane's due work begins, if it has any.
    pub(crate) fn due_from(&self) -> Option<Position> {
        self.state.lock().due_from(Instant::now())
    }

    /// Waits until the lane has due work. This is the timer of delays and retries.
    pub(crate) async fn due(&self) {
        loop {
            let changed = self.changed.notified();
            let timer = {
                let mut state = self.state.lock();
                if state.due_from(Instant::now()).is_some() {
                    return;
                }
                state.timer
            };
            match timer {
                Some((_, due)) => {
                    tokio::select! { () = sleep_until(due) => {}, () = changed => {} }
                }
                None => changed.await,
            }
        }
    }

    /// Waits for the first scan of the lane.
    async fn known(&self) {
        loop {
            let changed = self.changed.notified();
            if self.state.lock().known {
                return;
            }
            changed.await;
        }
    }

    /// The lane's pace, which is also the longest that the scan may now sleep.
    pub(crate) fn pace(&self, now: Instant) -> Duration {
        self.state.lock().pace(self.idle, now)
    }

    /// Joins a scan that comes round every `tick`, if it is this lane's turn or it comes `along`.
    pub(crate) fn probe(&self, now: Instant, tick: Duration, along: bool) -> Option<Probe> {
        let mut state = self.state.lock();
        let from_head = now >= state.rest_head_until;
        let busy = state.due_from(now).is_some() || state.turn % 2 == 1;
        // A busy lane is asked only for late commits behind its position.
        let pace = if busy { self.idle } else { state.pace(self.idle, now) };
        let its_turn = !state.known || state.scanned.is_none_or(|at| now - at + tick / 2 >= pace);
        if !(its_turn || (along && !busy)) || (busy && !from_head) {
            return None;
        }
        state.scanned = Some(now);
        // That lane is sorted by id, so a time is no place in it.
        let floor = if self.lane.kind == Kind::Unsorted { Micros::EARLIEST } else { state.floor };
        Some(Probe { floor: (!from_head).then_some(floor), turn: state.turn })
    }

    pub(crate) fn scan_failed(&self) {
        self.state.lock().scanned = None;
    }

    /// Takes a scan's answer. `rest` is how long the head should be left alone.
    pub(crate) fn scanned(&self, probe: Probe, first: Option<Micros>, now: Micros, rest: Duration) {
        let mut state = self.state.lock();
        let overlapped = state.turn != probe.turn || probe.turn % 2 == 1;
        if probe.floor.is_none() {
            // A lane that is being drained has work anyway, so its head matters less.
            let longer =
                if overlapped { (rest * 3).min(Duration::from_secs(1)) } else { Duration::ZERO };
            state.rest_head_until = Instant::now() + rest.max(longer);
        }
        if !overlapped {
            state.crowded &= first.is_some_and(|at| at <= now);
            state.floor = first.unwrap_or(now).min(now.minus(SLACK));
        }
        // A pass that ran beside the scan has most likely taken what it saw.
        let covered = |at: Micros| overlapped && (state.began.at..=now).contains(&at);
        let first = first.filter(|at| !covered(*at));
        drop(state);
        if let Some(at) = first {
            self.expect(at, now);
        }
        if !std::mem::replace(&mut self.state.lock().known, true) {
            self.changed.notify_waiters();
        }
    }
}
