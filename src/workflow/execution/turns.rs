//! Deciding which call of a run goes next.
//!
//! Every call waits for a turn, and turns are given only while the function cannot go on by itself. So
//! recorded steps are answered in the order in which they finished, also under `join` and `select!`, and
//! the driver knows when a run has nothing left to do but wait.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;

use futures_util::task::AtomicWaker;

use crate::time::Micros;

/// The due time of a wait that has none.
const NEVER: Micros = Micros(i64::MAX);

/// What a call waits for.
#[derive(Debug)]
pub(crate) enum Want {
    /// To be answered from the record with this `seq`.
    Replay(u32),
    /// To return, which must wait for a commit beside it, because that has its `seq` already.
    Return,
    /// To fail for good, which must not cancel a step that is under way beside it.
    Fail,
    /// To do something new, once so many changes have been written.
    Start(u64),
    /// This time, or a signal of this name.
    Wake(Option<Micros>, Option<String>),
}

/// Not one of tokio's channels, whose budget could make a call that has its turn look blocked.
#[derive(Debug, Default)]
pub(crate) struct Ticket {
    granted: OnceLock<bool>,
    waker: AtomicWaker,
}

impl Ticket {
    /// False means that the run's history has changed meanwhile, so the call must look at it again.
    pub(crate) async fn granted(self: Arc<Self>) -> bool {
        poll_fn(|context| {
            self.waker.register(context.waker());
            self.granted.get().map_or(Poll::Pending, |granted| Poll::Ready(*granted))
        })
        .await
    }
}

/// Returns false if the call has been dropped.
fn answer(ticket: &Weak<Ticket>, granted: bool) -> bool {
    let Some(ticket) = ticket.upgrade() else { return false };
    let _ = ticket.granted.set(granted);
    ticket.waker.wake();
    true
}

#[derive(Debug)]
struct Wait {
    signal: Option<String>,
    ticket: Weak<Ticket>,
}

#[derive(Debug, Default)]
pub(crate) struct Turns {
    replays: BTreeMap<u32, Weak<Ticket>>,
    returns: VecDeque<Weak<Ticket>>,
    failures: VecDeque<Weak<Ticket>>,
    starts: Vec<(u64, Weak<Ticket>)>,
    /// By due time, and then by the number of the wait.
    waits: BTreeMap<(Micros, u64), Wait>,
    waited: u64,
    /// How many calls are doing something.
    pub(crate) active: usize,
    /// How many calls have been woken to look for a signal, and have yet to do so.
    pub(crate) looking: usize,
    pub(crate) committing: bool,
}

impl Turns {
    pub(crate) fn ask(&mut self, want: Want) -> Arc<Ticket> {
        let asked = Arc::default();
        let ticket = Arc::downgrade(&asked);
        match want {
            Want::Replay(seq) => drop(self.replays.insert(seq, ticket)),
            Want::Return => self.returns.push_back(ticket),
            Want::Fail => self.failures.push_back(ticket),
            Want::Start(changes) => self.starts.push((changes, ticket)),
            Want::Wake(due, signal) => {
                self.waited += 1;
                self.waits.insert((due.unwrap_or(NEVER), self.waited), Wait { signal, ticket });
            }
        }
        asked
    }

    /// Gives a turn to one call that has only to return, if there is one.
    pub(crate) fn let_return(&mut self) -> bool {
        let replays = std::iter::from_fn(|| self.replays.pop_first().map(|(_, ticket)| ticket));
        let returns = std::iter::from_fn(|| self.returns.pop_front());
        let failures = std::iter::from_fn(|| self.failures.pop_front_if(|_| self.active == 0));
        !self.committing && replays.chain(returns).chain(failures).any(|it| answer(&it, true))
    }

    /// Gives a turn to the calls that can start, or else to those whose wait is over.
    pub(crate) fn let_start(&mut self, written: u64, now: Micros, inbox: &HashSet<String>) -> bool {
        if !self.failures.is_empty() {
            return false;
        }
        let starts = self.starts.extract_if(.., |(changes, _)| *changes <= written);
        if starts.filter(|(_, ticket)| answer(ticket, true)).count() > 0 {
            return true;
        }
        if !inbox.is_empty() {
            let has_signal =
                |wait: &Wait| wait.signal.as_ref().is_some_and(|it| inbox.contains(it));
            let signalled = self.waits.extract_if(.., |_, wait| has_signal(wait));
            if signalled.filter(|(_, wait)| answer(&wait.ticket, true)).count() > 0 {
                return true;
            }
        }
        // One at a time and after the signals, so that a late resume does not change who wins a `select!`.
        let mut overdue = self.waits.extract_if(..=(now, u64::MAX), |_, _| true);
        self.looking == 0 && overdue.any(|(_, wait)| answer(&wait.ticket, true))
    }

    /// Has every call look at the history again.
    pub(crate) fn start_over(&mut self) {
        let waits = std::mem::take(&mut self.waits).into_values().map(|wait| wait.ticket);
        let all = self.starts.drain(..).map(|(_, ticket)| ticket).chain(waits);
        all.for_each(|ticket| _ = answer(&ticket, false));
    }

    /// Whether any call wants to start, and whether any waits for a time or a signal.
    pub(crate) fn waiting(&mut self) -> (bool, bool) {
        self.starts.retain(|(_, ticket)| ticket.strong_count() > 0);
        self.waits.retain(|_, wait| wait.ticket.strong_count() > 0);
        (!self.starts.is_empty(), !self.waits.is_empty())
    }

    pub(crate) fn next_due(&self) -> Option<Micros> {
        self.waits.keys().next().map(|(due, _)| *due).filter(|due| *due != NEVER)
    }

    pub(crate) fn awaited(&self) -> HashSet<String> {
        self.waits.values().filter_map(|wait| wait.signal.clone()).collect()
    }
}
