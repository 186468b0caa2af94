//! Child runs. A child's end reaches its parent as a signal, whose name is the child's key.
//!
//! The child writes that signal with its end. If its message is closed by hand, the router sends an empty one.

use super::waits::Found;
use crate::payload::unencodable;
use crate::records::{StepKind, StepStatus};
use crate::store::Marks;
use crate::store::workflow::{Delivery, PARENT_HEADER, Record, RunKey};
use crate::workflow::execution::{Execution, Next, Want};
use crate::workflow::names::runs_topic;
use crate::{CodecError, Decode, Error, Failure, Headers, Outgoing, Raw};

/// The signal for the parent of a run that has ended: its status, and then its result or its error.
pub(crate) fn tell_parent(child: &RunKey, headers: &Headers, end: &Record) -> Option<Delivery> {
    let (workflow, key): (String, String) =
        serde_json::from_str(headers.get(PARENT_HEADER)?).ok()?;
    let rest = end.error.as_ref().map_or(&end.result[..], String::as_bytes);
    let payload = [&[end.status as u8], rest].concat();
    Some(Delivery {
        run: RunKey::new(&workflow, &key),
        name: child.key.to_string(),
        id: 0,
        payload,
    })
}

impl Execution {
    pub(crate) async fn child<O: Decode>(
        &self,
        name: String,
        workflow: &'static str,
        input: Result<Vec<u8>, CodecError>,
    ) -> Result<O, Failure> {
        let _call = self.enter(&name, StepKind::Child).await;
        let mut input = Some(input.map(Raw).map_err(unencodable));
        loop {
            match self.next(&name, StepKind::Child, None).await {
                Next::Finished(record) => return self.answer(record).await,
                Next::Begin(active, record) => {
                    let input = input.take().unwrap_or(Err(Error::TransactionLost(None)));
                    match self.start_child(record.clone(), workflow, input).await {
                        Ok(()) => {}
                        Err(error @ Error::InvalidInput(_)) => {
                            return self.fail(active, record, error.into()).await;
                        }
                        Err(error) => self.halt(error).await,
                    }
                }
                Next::Resume(active, record) => {
                    let Some((signal, ended)) = self.end_of_child(record).await else { continue };
                    drop(active);
                    if ended.status != StepStatus::Done {
                        self.turn(Want::Fail).await;
                    }
                    self.use_up(signal, ended.clone());
                    return self.answer(ended).await;
                }
            }
        }
    }

    /// Cancels a child that has not ended, and waits until it has.
    pub(super) async fn cancel_child(&self, Record { name, target, result, .. }: Record) {
        let child = RunKey::new(&String::from_utf8_lossy(&result), &target.unwrap_or_default());
        self.lock().change().deliveries.push(Delivery::cancel(child));
        while let Next::Resume(_active, record) = self.next(&name, StepKind::Child, None).await {
            if let Some((signal, ended)) = self.end_of_child(record).await {
                return self.use_up(signal, ended);
            }
        }
    }

    async fn start_child(
        &self,
        record: Record,
        workflow: &str,
        input: Result<Raw, Error>,
    ) -> Result<(), Error> {
        let (topic, input, mut tx) = (runs_topic(workflow)?, input?, self.begin().await?);
        // With the `seq`, a retry of the parent starts a new child.
        let key = format!("mq:{}.{}:{}", self.id, self.lock().history.next_seq(), record.name);
        let parent = serde_json::json!([&*self.run.workflow, &*self.run.key]).to_string();
        let start = vec![Outgoing::new(&input).dedup_key(&key).header(PARENT_HEADER, parent)];
        self.engine.instance.outbox.send_marked(&mut tx, &topic, start, Marks::FAN_OUT).await?;
        // With its workflow on record, the child can be cancelled even if the code no longer starts it.
        let record = Record { target: Some(key), result: workflow.into(), ..record };
        self.commit(tx, record, String::new()).await
    }

    /// If the child has ended: the id of the signal that says so, and the step's last record.
    async fn end_of_child(&self, record: Record) -> Option<(u64, Record)> {
        let key = record.target.as_deref().unwrap_or_default();
        let Found::Signal(id, payload) = self.look_for(key, None).await else { return None };
        let closed = (&(StepStatus::Cancelled as u8), &b"the message of its run was closed"[..]);
        let (status, rest) = payload.split_first().unwrap_or(closed);
        let status = *StepStatus::ALL.get(usize::from(*status))?;
        let (result, error) = match status {
            StepStatus::Done => (rest.into(), None),
            _ => (Vec::new(), Some(String::from_utf8_lossy(rest).into())),
        };
        Some((id, Record { status, result, error, ..record }))
    }
}
