//! What a run's function and its driver share, and the few moves from which every call of a run is made.

mod dropped;
mod history;
mod rejoin;
mod turns;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use parking_lot::{Mutex, MutexGuard};

use super::engine::{Clock, Engine};
use super::{HISTORY_BYTES, MOST_STEPS};
use crate::records::{StepKind, StepStatus};
use crate::stopping::Stop;
use crate::store::TxClaim;
use crate::store::workflow::{Delivery, Record, RunKey, Then, Write};
use crate::throttle::Throttle;
use crate::time::Micros;
use crate::{Failure, Retry};
use history::History;
use rejoin::{Dropped, Rejoin};
use turns::Turns;
pub(super) use turns::Want;

/// A step starts only this soon after the database has shown that the run is ours and not cancelled.
const FRESH: Duration = Duration::from_millis(200);

/// What a step gets unless it has options of its own.
#[derive(Debug)]
pub(super) struct Defaults {
    pub(super) retry: Retry,
    pub(super) max_retries: u32,
    pub(super) timeout: Duration,
    /// A delivery starts no step after it has run this long, so twice this bounds it. A step with a
    /// longer timeout gets the difference as overtime.
    pub(super) longest: Duration,
    pub(super) failure_log: Throttle,
}

/// One run in this instance's memory. It may outlast a claim, and is then brought up to date.
pub(super) struct Execution {
    pub(super) engine: Arc<Engine>,
    pub(super) defaults: Arc<Defaults>,
    pub(super) run: RunKey,
    pub(super) id: u64,
    /// The run's message, as it was first delivered here.
    pub(super) delivery: crate::Delivery,
    pub(super) state: Mutex<State>,
    /// For a change that comes from outside a poll of the function.
    pub(super) driver: AtomicWaker,
}

/// A registered undo. It returns once it has succeeded, and stops the run if it cannot succeed.
pub(super) type Compensation = Box<dyn FnOnce(Arc<Execution>) -> BoxFuture<'static, ()> + Send>;

pub(super) struct State {
    pub(super) claim: TxClaim,
    /// Of the delivery that has the claim.
    pub(super) stop: Arc<Stop>,
    pub(super) clock: Clock,
    pub(super) history: History,
    pub(super) turns: Turns,
    /// The names of the signals that may be waiting for the run.
    pub(super) inbox: HashSet<String>,
    /// How often the function has waited for each signal, and the ids of those that it was given.
    pub(super) waits: HashMap<&'static str, u32>,
    pub(super) given: HashSet<u64>,
    pub(super) compensations: Vec<Compensation>,
    pub(super) phase: Phase,
    /// The `seq` of the record that the function was last answered with.
    pub(super) answered: u32,
    /// The plain steps whose work is running.
    pub(super) attempting: HashSet<String>,
    /// The run was cancelled after a delivery had died, so its next steps may have begun.
    pub(super) cut_short: bool,
    pub(super) dropped: Vec<Dropped>,
    /// Why this delivery cannot go on.
    pub(super) halt: Option<Failure>,
    pub(super) unwritten: Unwritten,
    /// How many changes have been made, and how many of those are written.
    pub(super) changes: u64,
    pub(super) written: u64,
}

/// What the driver polls. A run that is undone goes through all of these in turn.
pub(super) enum Phase {
    Function,
    /// Its children and fan-outs are cancelled.
    WindDown,
    /// The function again, for the code behind some calls that it has dropped.
    Rejoin(Rejoin),
    Compensations,
}

#[derive(Default)]
pub(super) struct Unwritten {
    pub(super) records: Vec<Record>,
    pub(super) progress: Option<Record>,
    pub(super) taken: Vec<(String, u64)>,
    pub(super) deliveries: Vec<Delivery>,
}

impl State {
    pub(super) fn new(claim: TxClaim, stop: Arc<Stop>, clock: Clock) -> Self {
        Self {
            claim,
            stop,
            clock,
            history: History::default(),
            turns: Turns::default(),
            inbox: HashSet::new(),
            waits: HashMap::new(),
            given: HashSet::new(),
            compensations: Vec::new(),
            phase: Phase::Function,
            answered: 0,
            attempting: HashSet::new(),
            cut_short: false,
            dropped: Vec::new(),
            halt: None,
            unwritten: Unwritten::default(),
            changes: 0,
            written: 0,
        }
    }

    /// For adding something to the next write.
    pub(super) fn change(&mut self) -> &mut Unwritten {
        self.changes += 1;
        &mut self.unwritten
    }

    /// Records a step. The function may go on at once, because no later step starts before it is written.
    pub(super) fn record(&mut self, mut record: Record) {
        self.number(&mut record);
        self.note(&mut record);
        self.change().records.push(record);
    }

    pub(super) fn number(&mut self, record: &mut Record) {
        record.updated_at = self.clock.now();
        self.history.number(record);
    }

    /// Adds a record to the history, which has no use for a result that the function has been given.
    pub(super) fn note(&mut self, record: &mut Record) {
        if record.is_answer() {
            self.answered = record.seq;
        }
        let given = record.is_finished().then(|| std::mem::take(&mut record.result));
        self.history.add(record.clone(), given.as_ref().map_or(0, Vec::len));
        given.into_iter().for_each(|result| record.result = result);
    }

    pub(super) fn next_write(&mut self, run: &RunKey, then: Then) -> Write {
        let Unwritten { mut records, progress, taken, deliveries } =
            std::mem::take(&mut self.unwritten);
        records.extend(progress);
        let (fence, run, awaited) = (self.claim.fence, run.clone(), self.turns.awaited());
        Write { fence, run, records, taken, deliveries, awaited, then }
    }
}

/// Counts a call among the [`Turns`] until it is dropped.
pub(super) struct Counted<'a>(&'a Execution, fn(&mut Turns));

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.1(&mut self.0.lock().turns);
    }
}

/// Counts a call as doing something, so that the run is neither suspended nor undone meanwhile.
pub(super) struct Active<'a> {
    _active: Counted<'a>,
    _looking: Option<Counted<'a>>,
}

/// What a call is to do when its turn has come.
pub(super) enum Next<'a> {
    /// Return what is recorded.
    Finished(Record),
    /// Begin, with a blank record.
    Begin(Active<'a>, Record),
    /// Go on from this record, because its time or its signal may have come.
    Resume(Active<'a>, Record),
}

impl Execution {
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Ends this delivery with a failure. The function is dropped where it stands.
    pub(super) async fn halt<T>(&self, failure: impl Into<Failure>) -> T {
        self.lock().halt.get_or_insert(failure.into());
        self.driver.wake();
        std::future::pending().await
    }

    /// Leaves the run stuck, for an operator.
    pub(super) async fn stop<T>(&self, reason: impl Into<String>) -> T {
        self.halt(Failure::permanent(reason.into())).await
    }

    pub(super) async fn turn(&self, want: Want) -> bool {
        let ticket = self.lock().turns.ask(want);
        self.driver.wake();
        ticket.granted().await
    }

    /// Waits until a call that is active may record its outcome. It must then do so, and return, before
    /// any `await`: a replay answers calls in the order of their records.
    pub(super) async fn turn_to_return(&self) {
        while self.lock().turns.committing {
            self.turn(Want::Return).await;
        }
    }

    /// Keeps every other call from returning, which could drop this one in the middle of its commit.
    pub(super) async fn turn_to_commit(&self) -> Counted<'_> {
        self.turn_to_return().await;
        self.lock().turns.committing = true;
        Counted(self, |turns| turns.committing = false)
    }

    /// Waits until the step has something to do, and at least until `snooze` unless its signal comes.
    pub(super) async fn next(
        &self,
        name: &str,
        kind: StepKind,
        snooze: Option<Micros>,
    ) -> Next<'_> {
        loop {
            self.hold_back(name).await;
            let (record, mut looking) = (self.lock().history.take(name), None);
            match &record {
                Some(it) if it.is_finished() => {
                    self.turn(Want::Replay(it.seq)).await;
                    self.lock().answered = it.seq;
                }
                Some(it) if it.status == StepStatus::Waiting => {
                    if !self.turn(Want::Wake(it.due.max(snooze), it.target.clone())).await {
                        continue;
                    }
                    if matches!(kind, StepKind::Signal | StepKind::Child) {
                        self.lock().turns.looking += 1;
                        looking = Some(Counted(self, |turns| turns.looking -= 1));
                    }
                }
                _ => {}
            }
            let record = match record {
                Some(record) if record.is_finished() => return Next::Finished(record),
                record => record.filter(|it| it.status == StepStatus::Waiting),
            };
            // To begin a wait has no effect, so it need not wait for the steps before it to be written.
            let only_waits =
                kind == StepKind::Sleep || (kind == StepKind::Signal && record.is_none());
            let changes = if only_waits { 0 } else { self.changes_to_await() };
            if !self.turn(Want::Start(changes)).await {
                continue;
            }
            if let Some(reason) = self.excess(name) {
                return self.stop(reason).await;
            }
            self.lock().turns.active += 1;
            let active =
                Active { _active: Counted(self, |turns| turns.active -= 1), _looking: looking };
            return match record {
                Some(record) => Next::Resume(active, record),
                None => Next::Begin(active, Record::new(name, Some(kind), self.lock().clock.now())),
            };
        }
    }

    /// Never returns for a call that has no part in the present [`Rejoin`].
    async fn hold_back(&self, name: &str) {
        let is_held = || match &*self.lock() {
            State { phase: Phase::Rejoin(rejoin), history, .. } => rejoin.excludes(history, name),
            _ => false,
        };
        while is_held() {
            self.turn(Want::Wake(None, None)).await;
        }
    }

    fn changes_to_await(&self) -> u64 {
        let mut state = self.lock();
        if state.changes == state.written && state.clock.age() > FRESH {
            state.change();
        }
        state.changes
    }

    /// Why the run may not have this as a further step.
    fn excess(&self, name: &str) -> Option<String> {
        let State { history, turns, .. } = &*self.lock();
        let (steps, mebibytes) = (history.len() + turns.active, HISTORY_BYTES >> 20);
        let excess = match history.get(name) {
            None if steps >= MOST_STEPS => format!("{MOST_STEPS} steps"),
            None if history.bytes > HISTORY_BYTES => format!("{mebibytes} MiB of results"),
            _ => return None,
        };
        Some(format!("a run may have at most {excess}: move some of its work to child runs"))
    }
}
