//! What is known of one lane: when it next has work, and from where. These are the timing rules, with
//! no clock, lock or I/O of their own.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::{Position, Progress};
use crate::time::Micros;

/// How often a lane with traffic is scanned.
const FAST: Duration = Duration::from_millis(5);
/// The same while the lane has brief claims, whose rows look like pending work to the scan.
const CROWDED: Duration = Duration::from_millis(40);
/// After traffic the pace stays fast this long, and then eases.
const STAYS_FAST: Duration = Duration::from_millis(250);
/// How far behind the database's clock the floor stays, for transactions that commit late.
const SLACK: Duration = Duration::from_millis(50);
/// How often a slow lane is offered to the scan again.
const RETRY_SCAN: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Cursor {
    /// How often the lane is scanned when it is quiet.
    idle: Duration,
    /// False for a lane that is sorted by key, in which a time is no position.
    by_time: bool,
    /// Where the work that is due now begins.
    due: Option<Position>,
    /// The earliest work that is due later. The scan finds the next when this has passed.
    timer: Option<(Position, Instant)>,
    /// Nothing is known to be pending before this.
    floor: Micros,
    /// Counts the starts and the ends of passes, so it is odd while one runs.
    turn: u64,
    /// Where the latest pass began.
    began: Position,
    /// When it last had work, or news of some.
    traffic: Option<Instant>,
    /// It has brief claims.
    crowded: bool,
    /// `None` if the next scan must ask about the lane.
    scanned: Option<Instant>,
    known: bool,
    slow: Option<Slow>,
}

/// The lane's head took too long to find, so the scan leaves it out. Its own loop polls it from the
/// floor instead, and from the head now and then. That holds up no other lane.
#[derive(Clone, Copy, Debug)]
struct Slow {
    next_poll: Instant,
    next_head: Instant,
    next_scan: Instant,
}

/// A lane's part in one scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Probe {
    /// It was slow, so it is asked about by itself.
    pub(super) alone: bool,
    turn: u64,
}

impl Cursor {
    pub(super) fn new(idle: Duration, by_time: bool) -> Self {
        Self {
            idle,
            by_time,
            due: None,
            timer: None,
            floor: Micros::EARLIEST,
            turn: 0,
            began: Position::HEAD,
            traffic: None,
            crowded: false,
            scanned: None,
            known: false,
            slow: None,
        }
    }

    /// A scan has answered at least once.
    pub(super) fn is_known(&self) -> bool {
        self.known
    }

    pub(super) fn due_from(&mut self, now: Instant) -> Option<Position> {
        if let Some((from, _)) = self.timer.take_if(|(_, due)| *due <= now) {
            self.mark_due(from);
        }
        self.due
    }

    pub(super) fn timer(&self) -> Option<Instant> {
        self.timer.map(|(_, due)| due)
    }

    /// Notes a row at `at` that falls due at `due`.
    pub(super) fn expect(&mut self, at: Micros, due: Instant, now: Instant) {
        let from = Position::at(at);
        self.due_from(now);
        if due <= now {
            self.mark_due(from);
        } else if self.timer.is_none_or(|(earliest, _)| from < earliest) {
            self.timer = Some((from, due));
        }
    }

    /// Notes a row that was written `age` ago and has just been committed.
    pub(super) fn nudge(&mut self, age: Duration, now: Instant) {
        self.expect(self.floor.minus(age).max(Micros::EARLIEST), now, now);
    }

    fn in_pass(&self) -> bool {
        self.turn % 2 == 1
    }

    fn mark_due(&mut self, from: Position) {
        let from = if self.by_time { from } else { Position::HEAD };
        self.due = Some(self.due.map_or(from, |due| due.min(from)));
    }

    /// Notes traffic. Returns whether that has quickened the pace.
    pub(super) fn hurry(&mut self, now: Instant) -> bool {
        let before = self.pace(now);
        self.traffic = Some(now);
        self.pace(now) < before
    }

    /// The time between two scans of the lane.
    pub(super) fn pace(&self, now: Instant) -> Duration {
        let Some(traffic) = self.traffic else { return self.idle };
        let fastest = if self.crowded { CROWDED } else { FAST };
        ((now - traffic).saturating_sub(STAYS_FAST) / 8).max(fastest).min(self.idle)
    }

    /// Whether the next scan asks about this lane. Scans are `tick` apart. `along` says that the scan asks
    /// about another priority of the same messages anyway.
    pub(super) fn probe(&mut self, now: Instant, tick: Duration, along: bool) -> Option<Probe> {
        let in_pass = self.in_pass();
        let busy = self.due_from(now).is_some() || in_pass;
        // A busy lane is asked only for late commits behind its position.
        let pace = if busy { self.idle } else { self.pace(now) };
        let its_turn = self.scanned.is_none_or(|at| now - at + tick / 2 >= pace);
        if !(its_turn || (along && !busy)) {
            return None;
        }
        self.scanned = Some(now);
        let Some(slow) = &mut self.slow else {
            return Some(Probe { alone: false, turn: self.turn });
        };
        if slow.next_scan <= now {
            slow.next_scan = now + RETRY_SCAN;
            return Some(Probe { alone: true, turn: self.turn });
        }
        if !in_pass && slow.next_poll <= now {
            let from = if slow.next_head <= now { Micros::EARLIEST } else { self.floor };
            self.mark_due(Position::at(from));
        }
        None
    }

    /// Takes a scan's answer, at which the database's clock read `db_now`.
    pub(super) fn scanned(
        &mut self,
        probe: Probe,
        first: Option<Micros>,
        db_now: Micros,
        now: Instant,
    ) {
        (self.known, self.slow) = (true, None);
        let overlapped = self.turn != probe.turn || probe.turn % 2 == 1;
        if !overlapped {
            self.crowded &= first.is_some_and(|at| at <= db_now);
            self.floor = first.unwrap_or(db_now).min(db_now.minus(SLACK));
        }
        // A pass that ran beside the scan has most likely taken what it saw.
        let covered = |at: &Micros| overlapped && (self.began.at..=db_now).contains(at);
        if let Some(at) = first.filter(|at| !covered(at)) {
            self.expect(at, due_at(at, db_now, now), now);
        }
    }

    pub(super) fn scan_failed(&mut self) {
        self.scanned = None;
    }

    pub(super) fn scan_timed_out(&mut self, db_now: Micros, now: Instant) {
        if !std::mem::replace(&mut self.known, true) {
            self.floor = db_now.minus(SLACK);
        }
        self.slow.get_or_insert(Slow {
            next_poll: now,
            next_head: now,
            next_scan: now + RETRY_SCAN,
        });
    }

    /// Returns where a pass should begin, if the lane has due work.
    pub(super) fn begin_pass(&mut self, now: Instant) -> Option<Position> {
        self.due_from(now);
        // If another pass runs and misses this work, the scan finds it again.
        self.began = self.due.take().filter(|_| !self.in_pass())?;
        self.turn += 1;
        Some(self.began)
    }

    /// Ends the pass, which `took` so long. Without `progress`, the same work is due again if `retry`.
    pub(super) fn end_pass(
        &mut self,
        progress: Option<&Progress>,
        retry: bool,
        took: Duration,
        now: Instant,
    ) {
        self.turn += 1;
        let from_head = self.began == Position::HEAD;
        if let Some(slow) = &mut self.slow {
            // Walking over dead entries gets a bounded share of the time.
            if from_head {
                slow.next_head = now + (took * 10).min(LONGEST_REST);
            }
            if progress.is_none_or(|progress| progress.rows == 0) && !(from_head && self.by_time) {
                slow.next_poll = now + took * 3;
            }
        }
        match progress {
            Some(progress) => {
                let reached = progress.more.map_or(progress.now.minus(SLACK), |more| more.at);
                self.floor = progress.avoided.map_or(reached, |avoided| avoided.min(reached));
                self.crowded = progress.crowded;
                progress.more.into_iter().for_each(|more| self.mark_due(more));
            }
            // From a slow head it may never succeed, so that lane goes on from its floor.
            None if retry && !(from_head && self.slow.is_some()) => self.mark_due(self.began),
            None => {}
        }
    }
}

/// When a row at `at` falls due by this machine's clock, which read `now` when the database's read `db_now`.
pub(super) fn due_at(at: Micros, db_now: Micros, now: Instant) -> Instant {
    now + at.since(db_now).min(Duration::from_secs(86_400))
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Duration = Duration::from_millis(100);
    const DB: Micros = Micros(1 << 50);

    fn scanned(first: Option<Micros>, now: Instant) -> Cursor {
        let mut cursor = Cursor::new(IDLE, true);
        let probe = cursor.probe(now, IDLE, false).unwrap();
        cursor.scanned(probe, first, DB, now);
        cursor
    }

    #[test]
    fn work_is_due_when_the_databases_clock_says_so_and_a_pass_goes_on_where_it_stopped() {
        let (now, at) = (Instant::now(), DB.plus(IDLE));
        let mut cursor = scanned(Some(at), now);
        assert_eq!((cursor.begin_pass(now + IDLE / 2), cursor.timer()), (None, Some(now + IDLE)));
        assert_eq!(cursor.begin_pass(now + IDLE), Some(Position::at(at)));
        let more = Some(Position { at, id: 7 });
        cursor.end_pass(Some(&Progress { more, ..Progress::default() }), false, FAST, now + IDLE);
        assert_eq!(cursor.begin_pass(now + IDLE), more);
        cursor.end_pass(None, true, FAST, now + IDLE);
        assert_eq!(cursor.due_from(now + IDLE), more);
    }

    #[test]
    fn a_scan_beside_a_pass_reports_only_what_lies_behind_it() {
        for (first, due) in [(DB, false), (DB.minus(IDLE), true)] {
            let now = Instant::now();
            let mut cursor = scanned(Some(DB), now);
            cursor.begin_pass(now).unwrap();
            let probe = cursor.probe(now + IDLE, IDLE, false).unwrap();
            cursor.end_pass(Some(&Progress::default()), false, FAST, now + IDLE);
            cursor.scanned(probe, Some(first), DB, now + IDLE);
            assert_eq!(cursor.due_from(now + IDLE).is_some(), due);
        }
    }

    #[test]
    fn the_pace_is_fast_after_traffic_and_eases_to_idle() {
        let now = Instant::now();
        let mut cursor = scanned(None, now);
        assert!(cursor.hurry(now) && !cursor.hurry(now));
        let paces = [0, 250, 650, 5000].map(|ms| cursor.pace(now + Duration::from_millis(ms)));
        assert_eq!(paces, [FAST, FAST, IDLE / 2, IDLE]);
    }

    #[test]
    fn a_slow_lane_whose_head_fails_is_polled_from_its_floor_and_returns_to_the_scan() {
        let (mut cursor, now) = (Cursor::new(IDLE, true), Instant::now());
        cursor.scan_timed_out(DB, now);
        assert_eq!(cursor.probe(now, IDLE, false), None);
        assert_eq!(cursor.begin_pass(now), Some(Position::HEAD));
        cursor.end_pass(None, true, Duration::from_secs(7), now);
        assert_eq!((cursor.due_from(now), cursor.probe(now + IDLE, IDLE, false)), (None, None));
        assert_eq!(cursor.due_from(now + IDLE), Some(Position::at(DB.minus(SLACK))));

        let probe = cursor.probe(now + RETRY_SCAN, IDLE, false).unwrap();
        cursor.scanned(probe, None, DB, now + RETRY_SCAN);
        assert!(probe.alone && !cursor.probe(now + RETRY_SCAN * 2, IDLE, false).unwrap().alone);
    }
}
