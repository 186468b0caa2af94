//! The handlers of a workflow's two topics. One delivery of a run's message executes the run until it
//! ends or has to wait.

mod drive;
mod parked;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::calls::{compensate, tell_parent};
use super::execution::{Defaults, Execution, Phase, State};
use super::{Engine, RESULT_BYTES, Run};
use crate::failure::Kind;
use crate::records::StepStatus;
use crate::send::HandlerTx;
use crate::store::workflow::{
    CANCEL, Delivery, Load, Mark, Record, RunKey, SIGNAL_HEADER, Then, Write,
};
use crate::{Decode, Error, Failure, Message, Raw, limits};
use drive::{Program, Stopped};
use parked::{Cache, Parked, discard};

/// A run that waits only for a child or a fan-out is told when they end. It also looks for that news
/// this often.
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

/// Enough for the key of a child run, which names the signal of its end.
const SIGNAL_NAME_BYTES: usize = 200;

type Function = BoxFuture<'static, Result<Vec<u8>, Failure>>;

/// One workflow, within one instance.
pub(super) struct Runner {
    pub(super) engine: Arc<Engine>,
    pub(super) workflow: Arc<str>,
    pub(super) defaults: Arc<Defaults>,
    pub(super) cache: Mutex<Cache>,
}

impl Runner {
    fn run_key(&self, key: Option<&str>, column: &str) -> Result<RunKey, Failure> {
        let key =
            key.ok_or_else(|| Failure::permanent(format!("it needs its run's key in {column}")))?;
        Ok(RunKey { workflow: self.workflow.clone(), key: key.into() })
    }

    /// Stores a signal for its run and wakes that, in the transaction that marks the signal done.
    pub(super) async fn deliver(&self, message: Message<Raw>) -> Result<(), Failure> {
        let run = self.run_key(message.ordering_key.as_deref(), "ordering_key")?;
        let name = message.headers.get(SIGNAL_HEADER).cloned().unwrap_or_default();
        limits::check_bytes("header \"signal\"", name.len(), 1..=SIGNAL_NAME_BYTES)
            .and_then(|()| limits::check_bytes("signal", message.payload.len(), 0..=RESULT_BYTES))
            .map_err(Failure::permanent)?;
        let (fence, id) = (self.engine.claim(&message.handler_tx).await?.fence, message.id);
        let deliveries = vec![Delivery { run: run.clone(), name, id, payload: message.payload.0 }];
        let (records, taken, awaited) = (Vec::new(), Vec::new(), HashSet::new());
        let write = Write { fence, run, records, taken, deliveries, awaited, then: Then::Done };
        self.engine.write(write).await?;
        settled(&message.handler_tx)
    }

    pub(super) async fn execute<I: Decode>(
        &self,
        mut message: Message<Raw>,
        function: impl FnOnce(Run<I>) -> Function + Clone,
    ) -> Result<(), Failure> {
        let (began, stop) = (Instant::now(), message.stop.clone());
        let (handler_tx, input) =
            (message.handler_tx.clone(), std::mem::take(&mut message.payload));
        let input_bytes = input.len();
        let call = move |execution: &Arc<Execution>| {
            let input = I::from_payload(input.0).map_err(Failure::undecodable)?;
            Ok(function(Run::new(input, execution.clone())))
        };
        let mut parked = self.resume(message, input_bytes, call.clone()).await?;
        let execution = parked.execution.clone();
        execution.check_if_cut_short().await?;
        let must_yield = || stop.is_ending() || began.elapsed() > self.defaults.longest;
        let end = loop {
            if let Some(end) = execution.lock().history.end.clone() {
                break end;
            }
            let stopped = match parked.program.drive(&execution, must_yield).await {
                Ok(Stopped::Returned(Err(failure)))
                    if matches!(failure.kind, Kind::Postpone { .. }) =>
                {
                    Err(failure)
                }
                stopped => stopped,
            };
            if let Ok(Stopped::Returned(Err(failure))) = &stopped
                && execution.lock().history.undo.is_none()
            {
                execution.report_end(failure);
            }
            match stopped.and_then(|stopped| execution.conclude(stopped)) {
                Err(failure) => return execution.write(Then::Hold).await.and(Err(failure)),
                Ok(Then::Hold) => {
                    parked.program.clear();
                    parked.program = Program::new(execution.next_phase(call.clone()).await?);
                }
                Ok(then @ Then::Suspend(_)) => {
                    execution.write(then).await?;
                    let evicted = self.cache.lock().put(parked);
                    discard(evicted);
                    return settled(&handler_tx);
                }
                // The settle of the subscription marks it done, with many others and after the result is out.
                Ok(Then::Done) => execution.write(Then::Hold).await?,
                Ok(then @ Then::Close(_)) => {
                    execution.write(then).await?;
                    self.engine.waiters.tell(&execution.run, &execution.lock().history.end);
                    return settled(&handler_tx);
                }
            }
        };
        self.engine.waiters.tell(&execution.run, &Some(end.clone()));
        if end.status == StepStatus::Done {
            return Ok(());
        }
        // Its message was resent, which does not undo the run's end.
        execution.write(Then::Close(end.error.unwrap_or_default())).await?;
        settled(&handler_tx)
    }

    /// Finds the run in memory or starts its function afresh, and brings its history up to date.
    async fn resume(
        &self,
        message: Message<Raw>,
        input_bytes: usize,
        call: impl FnOnce(&Arc<Execution>) -> Result<Function, Failure>,
    ) -> Result<Parked, Failure> {
        let run = self.run_key(message.dedup_key.as_deref(), "dedup_key")?;
        let (claim, id, created_at) =
            (self.engine.claim(&message.handler_tx).await?, message.id, message.created_at);
        let kept = self.cache.lock().take(id);
        if let Some(parked) = kept.filter(|it| it.execution.is(&run, created_at)) {
            let after = parked.execution.lock().history.seq;
            let (loaded, clock) = self.engine.load(Load { run: run.clone(), id, after }).await?;
            let was_retried = |it: &Record| it.kind.is_none() && it.seq < Mark::Undo as u32;
            if !loaded.records.iter().any(was_retried) {
                let mut state = parked.execution.lock();
                (state.claim, state.stop, state.clock, state.inbox) =
                    (claim, message.stop.clone(), clock, loaded.inbox.into_iter().collect());
                if !loaded.records.is_empty() {
                    state.history.load(loaded.records);
                    state.turns.start_over();
                }
                drop(state);
                return Ok(parked);
            }
        }
        let (loaded, clock) = self.engine.load(Load { run: run.clone(), id, after: 0 }).await?;
        let delivery = crate::Delivery::from(&message);
        let mut state = State::new(claim, message.stop.clone(), clock);
        state.history.load(loaded.records);
        state.inbox.extend(loaded.inbox);
        let execution = Arc::new(Execution {
            engine: self.engine.clone(),
            defaults: self.defaults.clone(),
            delivery,
            state: Mutex::new(state),
            driver: AtomicWaker::new(),
            run,
            id,
        });
        let program = Program::new(call(&execution)?);
        Ok(Parked { execution, program, input_bytes })
    }
}

/// Tells the subscription that our own write has ended the claim.
fn settled(handler_tx: &Option<Arc<HandlerTx>>) -> Result<(), Failure> {
    handler_tx.iter().for_each(|handler_tx| handler_tx.settled());
    Ok(())
}

impl Execution {
    /// An id can come again after a restore, and the test helpers move a run's times.
    fn is(&self, run: &RunKey, created_at: SystemTime) -> bool {
        self.run == *run && self.delivery.created_at == created_at
    }

    fn report_end(&self, failure: &Failure) {
        let (workflow, key, reason) = (&*self.run.workflow, &*self.run.key, &failure.reason);
        tracing::warn!(workflow, ?key, id = self.id, ?reason, "a run has failed");
        let failure = failure.clone().with_kind(Kind::Permanent);
        self.engine.instance.hooks.failed(&self.delivery, &failure);
    }

    /// After a crash the steps that were under way run again, and a cancel must not skip that.
    async fn check_if_cut_short(&self) -> Result<(), Error> {
        let cancelled = {
            let State { inbox, history, claim, .. } = &*self.lock();
            (inbox.contains(CANCEL) && history.undo.is_none()).then_some(claim.fence)
        };
        if let Some(fence) = cancelled {
            let cut_short = self.engine.instance.store.was_cut_short(fence).await?;
            self.lock().cut_short = cut_short;
        }
        Ok(())
    }

    /// Moves a run that is being undone on, once the program of its present phase has been dropped.
    async fn next_phase(
        self: &Arc<Self>,
        call: impl FnOnce(&Arc<Self>) -> Result<Function, Failure>,
    ) -> Result<Function, Failure> {
        if matches!(self.lock().phase, Phase::Function) {
            self.lock().phase = Phase::WindDown;
            return Ok(Box::pin(compensate::wind_down(self.clone())));
        }
        self.write(Then::Hold).await?;
        let rejoin = self.lock().next_rejoin();
        let Some(rejoin) = rejoin else {
            let mut state = self.lock();
            if let Some(name) = state.history.missing_compensation() {
                return Err(Failure::permanent(format!(
                    "the run owes the compensation {name:?}, which the code does not register any more"
                )));
            }
            state.phase = Phase::Compensations;
            return Ok(Box::pin(compensate::all(self.clone())));
        };
        // Read again, because the first pass was given the results.
        let (run, id) = (self.run.clone(), self.id);
        let (loaded, _) = self.engine.load(Load { run, id, after: 0 }).await?;
        {
            let mut state = self.lock();
            state.history.rewind(loaded.records);
            state.waits.clear();
            (state.phase, state.answered) = (Phase::Rejoin(rejoin), 0);
        }
        call(self)
    }

    /// Records what it means that the program has stopped, and says what becomes of the run's message.
    /// [`Then::Hold`] means that the run is being undone, and its next phase follows.
    fn conclude(&self, stopped: Stopped) -> Result<Then, Failure> {
        let mut state = self.lock();
        let now = state.clock.now();
        let mark = |mark: Mark, name| Record { seq: mark as u32, ..Record::new(name, None, now) };
        let (end, undo) = (mark(Mark::End, "mq:end"), mark(Mark::Undo, "mq:undo"));
        let (must_undo, answered) = (state.must_undo(), state.answered);
        let end = match (stopped, &state.phase, state.history.undo.clone()) {
            (Stopped::Blocked(None) | Stopped::Returned(_), Phase::Rejoin(_), _)
            | (Stopped::Returned(_), Phase::WindDown, _) => return Ok(Then::Hold),
            (Stopped::Blocked(due), ..) if !must_undo => {
                return Ok(Then::Suspend(due.unwrap_or(now.plus(LONGEST_WAIT))));
            }
            (Stopped::Returned(Ok(result)), _, None) => {
                Record { status: StepStatus::Done, result, ..end }
            }
            (_, Phase::Compensations, Some(Record { status, error, .. })) => {
                Record { status, error, ..end }
            }
            (stopped, _, recorded) => {
                let (status, error) = match stopped {
                    Stopped::Returned(Err(failure)) => (StepStatus::Failed, failure.reason),
                    _ => (StepStatus::Cancelled, "the run was cancelled".into()),
                };
                if recorded.is_none() {
                    let result = answered.to_string().into_bytes();
                    let undo = Record { status, error: Some(error), result, ..undo };
                    state.history.undo = Some(undo.clone());
                    state.change().records.push(undo);
                }
                // The calls that it still waits for are dropped after every answer so far.
                state.answered = state.history.seq + 1;
                return Ok(Then::Hold);
            }
        };
        let then = end.error.clone().map_or(Then::Done, Then::Close);
        state.change().deliveries.extend(tell_parent(&self.run, &self.delivery.headers, &end));
        state.change().records.push(end.clone());
        state.history.end = Some(end);
        Ok(then)
    }
}
