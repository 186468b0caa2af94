//! Polling a run's function, giving its calls their turns, and writing what they record.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use tokio::time::{Instant, sleep_until};

use crate::Failure;
use crate::store::workflow::{CANCEL, Then};
use crate::time::Micros;
use crate::workflow::execution::{Execution, Phase, State};

/// A long replay lets other tasks run after this many polls.
const POLLS_AT_ONCE: usize = 256;

/// A run's function, or its compensations.
pub(super) struct Program {
    future: BoxFuture<'static, Result<Vec<u8>, Failure>>,
    woken: Arc<Woken>,
}

/// The function's own waker, which tells whether it can go on by itself.
struct Woken {
    is_set: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, SeqCst);
        self.task.wake();
    }
}

pub(super) enum Stopped {
    Returned(Result<Vec<u8>, Failure>),
    /// Nothing is under way. It can go on at this time, or when a signal comes.
    Blocked(Option<Micros>),
}

impl Program {
    pub(super) fn new(future: BoxFuture<'static, Result<Vec<u8>, Failure>>) -> Self {
        let woken = Woken { is_set: AtomicBool::new(true), task: AtomicWaker::new() };
        Self { future, woken: Arc::new(woken) }
    }

    /// Drops the function, and with it the calls that it still waits for.
    pub(super) fn clear(&mut self) {
        self.future = Box::pin(std::future::pending());
    }

    /// Goes on until it returns or is blocked. No step starts once `must_yield` holds.
    ///
    /// What has been recorded since the last write is left for the caller's, which ends or suspends the run.
    pub(super) async fn drive(
        &mut self,
        execution: &Execution,
        must_yield: impl Fn() -> bool,
    ) -> Result<Stopped, Failure> {
        let waker = Waker::from(self.woken.clone());
        let mut writing: Option<BoxFuture<'_, Result<(), Failure>>> = None;
        let mut timer = pin!(sleep_until(Instant::now()));
        let stopped = poll_fn(|context| {
            for _ in 0..POLLS_AT_ONCE {
                // Unregistered while the function is polled, which would otherwise wake this very task.
                let _ = (self.woken.task.take(), execution.driver.take());
                if self.woken.is_set.swap(false, SeqCst) {
                    // A panic is caught here, so that the steps before it are still recorded.
                    let poll = || self.future.as_mut().poll(&mut Context::from_waker(&waker));
                    return Poll::Ready(match catch_unwind(AssertUnwindSafe(poll)) {
                        Ok(Poll::Pending) => continue,
                        Ok(Poll::Ready(output)) => Ok(Stopped::Returned(output)),
                        Err(panic) => Err(Failure::from_panic(&*panic)),
                    });
                }
                if let Some(Poll::Ready(written)) =
                    writing.as_mut().map(|it| it.as_mut().poll(context))
                {
                    writing = None;
                    written?;
                }
                let mut state = execution.lock();
                if let Some(failure) = state.halt.take() {
                    return Poll::Ready(Err(failure));
                }
                let (now, written) = (state.clock.now(), state.written);
                let is_open = !must_yield() && !state.must_undo();
                let State { turns, inbox, .. } = &mut *state;
                if turns.let_return() || (is_open && turns.let_start(written, now, inbox)) {
                    continue;
                }
                let (starts, waits) = turns.waiting();
                let due = if starts && !is_open { Some(now) } else { turns.next_due() };
                if writing.is_none() {
                    if turns.active == 0 && (if starts { !is_open } else { waits }) {
                        return Poll::Ready(Ok(Stopped::Blocked(due)));
                    }
                    if state.changes > written {
                        writing = Some(Box::pin(execution.write(Then::Hold)));
                        continue;
                    }
                }
                if let Some(due) = due.filter(|due| is_open && *due > now) {
                    timer.as_mut().reset(Instant::now() + due.since(now));
                    if timer.as_mut().poll(context).is_ready() {
                        continue;
                    }
                }
                execution.driver.register(context.waker());
                self.woken.task.register(context.waker());
                if !self.woken.is_set.load(SeqCst) {
                    return Poll::Pending;
                }
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        if let Some(writing) = writing {
            writing.await?;
        }
        stopped
    }
}

impl State {
    /// Whether the function may take no further step, because the run has failed or is cancelled.
    ///
    /// A step that new code has put before a registered compensation must still run, or the function
    /// would never come to that compensation.
    pub(super) fn must_undo(&self) -> bool {
        let history = &self.history;
        matches!(self.phase, Phase::Function)
            && (history.undo.is_some() || self.inbox.contains(CANCEL))
            && !(history.is_replaying() && history.missing_compensation().is_some())
    }
}

impl Execution {
    /// Writes every change so far.
    pub(super) async fn write(&self, then: Then) -> Result<(), Failure> {
        let (write, changes) = {
            let mut state = self.lock();
            let mut write = state.next_write(&self.run, then);
            if matches!(write.then, Then::Suspend(_)) && matches!(state.phase, Phase::Function) {
                write.awaited.insert(CANCEL.into());
            }
            (write, state.changes)
        };
        let (clock, inbox) = self.engine.write(write).await?;
        let mut state = self.lock();
        (state.clock, state.written) = (clock, changes);
        state.inbox.extend(inbox);
        Ok(())
    }
}
