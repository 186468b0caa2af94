//! Sending many ordinary messages, and waiting until all have ended.
//!
//! While it sends, the step's record is due at once and holds how many have been sent. After that it
//! waits for the signal that the router of their topic sends when it has counted the last.

use std::borrow::Borrow;
use std::iter::Peekable;
use std::time::Duration;

use super::steps::finish;
use super::waits::Found;
use crate::records::{FanOut, StepKind, StepStatus};
use crate::store::Marks;
use crate::store::workflow::{FAN_OUT_HEADER, Part, Record};
use crate::workflow::execution::{Execution, Next};
use crate::{Encode, Error, Failure, Outgoing, Raw, Topic};

const MOST_MESSAGES: usize = 1_000_000;
/// What one transaction sends.
const PART_MESSAGES: usize = 1000;
const PART_BYTES: usize = 4 << 20;
/// How often a run that is being undone looks whether the last handlers of its fan-out have ended.
const CANCEL_INTERVAL: Duration = Duration::from_millis(500);

fn set_of(record: &Record) -> Option<Part> {
    Part::of_signal(record.target.as_deref()?)
}

impl Execution {
    pub(crate) async fn fan_out<T: Encode>(
        &self,
        name: String,
        topic: Topic<T>,
        payloads: impl Iterator<Item: Borrow<T>>,
    ) -> Result<FanOut, Failure> {
        let _call = self.enter(&name, StepKind::FanOut).await;
        let too_many = format!("fan-out {name:?} has more than {MOST_MESSAGES} messages");
        let least = payloads.size_hint().0;
        let mut payloads = Encoded::<T, _>(payloads, std::marker::PhantomData).peekable();
        let mut taken = 0;
        loop {
            let (active, record) = match self.next(&name, StepKind::FanOut, None).await {
                Next::Finished(record) => return self.answer(record).await,
                Next::Begin(active, record) if least > MOST_MESSAGES => {
                    return self.fail(active, record, too_many.into()).await;
                }
                Next::Begin(active, record) => {
                    let set = Part { run: self.id, set: self.lock().history.next_seq(), first: 0 };
                    let due = Some(record.started_at);
                    (active, Record { target: Some(set.signal()), due, ..record })
                }
                Next::Resume(active, record) => (active, record),
            };
            let Some(set) = set_of(&record) else {
                return self.stop(format!("the record of fan-out {name:?} is damaged")).await;
            };
            let mut signal = None;
            if record.due.is_some() {
                let sent = serde_json::from_slice::<usize>(&record.result).unwrap_or(0);
                taken += payloads.by_ref().take(sent.saturating_sub(taken)).count();
                match (sent, payloads.peek()) {
                    (0, None) => {}
                    (_, None) => {
                        let reason =
                            format!("fan-out {name:?} was given fewer payloads than before");
                        return self.stop(reason).await;
                    }
                    (MOST_MESSAGES.., _) => return self.stop(too_many).await,
                    _ => {
                        let part = Part { first: sent as u32, ..set };
                        match self.send_part(record, part, topic.name(), &mut payloads).await {
                            Ok(count) => taken += count,
                            Err(error @ Error::InvalidInput(_)) => {
                                self.stop(format!(
                                    "fan-out {name:?}, after {sent} messages: {error}"
                                ))
                                .await
                            }
                            Err(error) => self.halt(error).await,
                        }
                        continue;
                    }
                }
            } else if let Found::Signal(id, _) = self.look_for(&set.signal(), None).await {
                // It only says that the tally is worth reading.
                signal = Some((set.signal(), id));
            }
            // In the write that records the end, or a crash in between would leave nothing to wake the run.
            let use_up = || signal.into_iter().for_each(|it| self.lock().change().taken.push(it));
            match self.engine.instance.store.tally(set).await {
                Ok(tally) if tally.unfinished == 0 => {
                    self.turn_to_return().await;
                    let (record, tally) = finish(record, tally)?;
                    self.lock().record(record);
                    use_up();
                    return Ok(tally);
                }
                Ok(_) => {
                    use_up();
                    drop(active);
                }
                Err(error) => self.halt(error).await,
            }
        }
    }

    /// Returns how many messages it sent.
    async fn send_part(
        &self,
        record: Record,
        part: Part,
        topic: &str,
        payloads: &mut Peekable<impl Iterator<Item = Result<Vec<u8>, crate::CodecError>>>,
    ) -> Result<usize, Error> {
        let (mut messages, mut bytes) = (Vec::new(), 0);
        let most = PART_MESSAGES.min(MOST_MESSAGES - part.first as usize);
        while messages.len() < most && bytes < PART_BYTES {
            let Some(payload) = payloads.next() else { break };
            let payload = Raw(payload.map_err(crate::payload::unencodable)?);
            bytes += payload.len();
            messages
                .push(Outgoing::new(&payload).header(FAN_OUT_HEADER, part.header(messages.len())));
        }
        let (topic, mut tx) = (Topic::parse(topic)?, self.begin().await?);
        let outbox = &self.engine.instance.outbox;
        let sent = outbox.send_marked(&mut tx, &topic, messages, Marks::FAN_OUT).await?;
        let is_last = payloads.peek().is_none();
        let result = (part.first as usize + sent.len()).to_string().into_bytes();
        let record = Record { result, due: record.due.filter(|_| !is_last), ..record };
        self.commit(tx, record, part.insert(sent.iter().map(|it| it.id), is_last)).await?;
        Ok(sent.len())
    }
}

/// Payloads as bytes. A `map` with a closure would keep the future from being `Send` for borrowed items.
struct Encoded<T, I>(I, std::marker::PhantomData<fn(T)>);

impl<T: Encode, I: Iterator<Item: Borrow<T>>> Iterator for Encoded<T, I> {
    type Item = Result<Vec<u8>, crate::CodecError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|payload| payload.borrow().to_payload())
    }
}

/// Closes the pending messages until none is left or running. One that fails is pending again.
pub(super) async fn cancel(execution: &Execution, record: Record) {
    let Some(set) = set_of(&record) else { return };
    // Due at once, and deaf to its signal, which would cut every pause short.
    let (name, due) = (record.name.clone(), Some(record.started_at));
    let mut snooze = None;
    if record.due != due {
        execution.lock().record(Record { due, ..record });
    }
    while let Next::Resume(_active, record) = execution.next(&name, StepKind::FanOut, snooze).await
    {
        execution.lock().inbox.remove(&set.signal());
        match execution.engine.instance.store.cancel_set(set).await {
            Ok(true) => {
                return execution.lock().record(Record { status: StepStatus::Cancelled, ..record });
            }
            Ok(false) => snooze = Some(execution.lock().clock.after(CANCEL_INTERVAL)),
            Err(error) => execution.halt(error).await,
        }
    }
}
