//! Waiting for a time, and for a signal.

use std::time::Duration;

use crate::records::{StepKind, StepStatus};
use crate::store::workflow::{Record, undecodable_signal};
use crate::time::Micros;
use crate::workflow::execution::{Execution, Next};
use crate::workflow::names::check_name;
use crate::{Decode, Failure};

/// How long a timeout is put off while a signal is on its way. Its delivery wakes the run sooner.
const SNOOZE: Duration = Duration::from_secs(1);

/// What a look for a signal has found.
pub(super) enum Found {
    /// Its id and its payload.
    Signal(u64, Vec<u8>),
    /// One that was sent in time has yet to be delivered.
    InFlight,
    Nothing,
}

impl Execution {
    pub(crate) async fn sleep(&self, name: String, duration: Duration) -> Result<(), Failure> {
        let _call = self.enter(&name, StepKind::Sleep).await;
        loop {
            match self.next(&name, StepKind::Sleep, None).await {
                Next::Finished(_) => return Ok(()),
                Next::Begin(_active, record) => self.begin_wait(record, duration),
                Next::Resume(_active, record) => {
                    self.turn_to_return().await;
                    self.lock().record(Record { status: StepStatus::Done, ..record });
                    return Ok(());
                }
            }
        }
    }

    fn begin_wait(&self, record: Record, duration: Duration) {
        let mut state = self.lock();
        let due = Some(state.clock.after(duration));
        state.record(Record { due, ..record });
    }

    pub(crate) async fn wait_for<T: Decode>(
        &self,
        signal: &'static str,
        number: u32,
        timeout: Duration,
    ) -> Result<Option<T>, Failure> {
        if let Err(error) = check_name("signal name", signal) {
            return self.stop(error.to_string()).await;
        }
        let name = match number {
            1 => format!("signal:{signal}"),
            n => format!("signal:{signal}:{n}"),
        };
        let _call = self.reach(&name, StepKind::Signal).await;
        let mut snooze = None;
        loop {
            let (_active, record) = match self.next(&name, StepKind::Signal, snooze).await {
                Next::Finished(record) if record.status == StepStatus::TimedOut => return Ok(None),
                Next::Finished(record) => return self.answer(record).await.map(Some),
                Next::Begin(_active, record) => {
                    self.begin_wait(Record { target: Some(signal.into()), ..record }, timeout);
                    continue;
                }
                Next::Resume(active, record) => (active, record),
            };
            let passed = record.due.filter(|due| *due <= self.lock().clock.now());
            match self.look_for(signal, passed).await {
                // One that cannot be decoded is left where it is, for mended code or for an operator.
                Found::Signal(id, result) => {
                    let decoded = T::from_payload(result.clone());
                    let value =
                        match decoded.map_err(|it| format!("{}{it}", undecodable_signal(signal))) {
                            Ok(value) => value,
                            Err(reason) => return self.stop(reason).await,
                        };
                    self.use_up(id, Record { status: StepStatus::Done, result, ..record });
                    return Ok(Some(value));
                }
                Found::InFlight => snooze = Some(self.lock().clock.after(SNOOZE)),
                Found::Nothing if passed.is_some() => {
                    self.lock().record(Record { status: StepStatus::TimedOut, ..record });
                    return Ok(None);
                }
                Found::Nothing => {}
            }
        }
    }

    /// Records a step, and deletes the signal that it waited for in the same write.
    pub(super) fn use_up(&self, signal: u64, record: Record) {
        let mut state = self.lock();
        state.given.insert(signal);
        state.change().taken.push((record.target.clone().unwrap_or_default(), signal));
        state.record(record);
    }

    /// Finds the run's oldest signal of this name, and waits for the turn to return. `deadline` is that
    /// of a wait that is about to time out.
    pub(super) async fn look_for(&self, name: &str, deadline: Option<Micros>) -> Found {
        let found = self.engine.instance.store.next_signal(&self.run, name, deadline).await;
        let (signal, in_flight) = match found {
            Ok(found) => found,
            Err(error) => self.halt(error).await,
        };
        self.turn_to_return().await;
        let mut state = self.lock();
        match signal {
            Some((id, payload)) if id == 0 || !state.given.contains(&id) => {
                Found::Signal(id, payload)
            }
            // A wait beside this one has taken it, and another may be behind it.
            Some(_) => Found::InFlight,
            None => {
                state.inbox.remove(name);
                if in_flight { Found::InFlight } else { Found::Nothing }
            }
        }
    }
}
