//! The calls of a [`Queue`] that start runs, signal them and wait for them.

use futures_util::future::BoxFuture;

use super::names::{check_name, run_key, runs_topic, signals_topic};
use super::results::Waiter;
use super::{
    RESULT_BYTES, RunInfo, Signal, SignalBuilder, StartBuilder, Workflow, WorkflowBuilder,
};
use crate::limits::check_bytes;
use crate::payload::unencodable;
use crate::store::workflow::{CANCEL, SIGNAL_HEADER};
use crate::{Decode, Encode, Error, InTransaction, Queue, Raw};

/// The payload of a signal, if it and its name are within the limits.
pub(super) fn check_signal(name: &str, payload: &impl Encode) -> Result<Raw, Error> {
    check_name("signal name", name)?;
    let payload = payload.to_payload().map_err(unencodable)?;
    check_bytes("signal", payload.len(), 0..=RESULT_BYTES).map(|()| Raw(payload))
}

impl Queue {
    /// Begins to register a workflow. This instance executes its runs from the moment that `handle` has
    /// been awaited.
    pub fn workflow<I: Decode, O: Encode>(
        &self,
        workflow: &Workflow<I, O>,
    ) -> WorkflowBuilder<I, O> {
        WorkflowBuilder::new(self, *workflow)
    }

    /// Starts a run inside `tx`. It exists if, and only if, `tx` commits.
    ///
    /// The key, of 1 to 255 bytes, names the run until it is purged, and starting it again is a
    /// [`duplicate`](crate::Sent::duplicate).
    pub fn start<'a, I: Encode, O>(
        &'a self,
        tx: &'a mut impl InTransaction,
        workflow: &Workflow<I, O>,
        key: impl AsRef<str>,
        input: &I,
    ) -> StartBuilder<'a> {
        let (name, key) = (workflow.name(), key.as_ref());
        let topic = run_key(name, key).and_then(|_| runs_topic(name));
        StartBuilder(topic.map(|topic| self.send(tx, &topic, input).dedup_key(key)))
    }

    /// Sends a signal of up to 256 KiB to a run, inside `tx`. The run need not have been started yet.
    ///
    /// A run gets its signals in the order in which they were sent. With a `dedup_key`, a webhook that
    /// is delivered twice makes one signal.
    pub fn signal<'a, I, O, T: Encode>(
        &'a self,
        tx: &'a mut impl InTransaction,
        workflow: &Workflow<I, O>,
        key: impl AsRef<str>,
        signal: &Signal<T>,
        payload: &T,
    ) -> SignalBuilder<'a> {
        let payload = check_signal(signal.name(), payload);
        self.send_signal(tx, workflow.name(), key.as_ref(), signal.name(), payload)
    }

    /// Cancels a run, if `tx` commits. Steps that are under way finish, no other starts, and its
    /// compensations run. It changes nothing for a run that has finished.
    pub fn cancel_run<'a, I, O>(
        &'a self,
        tx: &'a mut impl InTransaction,
        workflow: &Workflow<I, O>,
        key: impl AsRef<str>,
    ) -> SignalBuilder<'a> {
        self.send_signal(tx, workflow.name(), key.as_ref(), CANCEL, Ok(Raw::default()))
    }

    fn send_signal<'a>(
        &'a self,
        tx: &'a mut impl InTransaction,
        workflow: &str,
        key: &str,
        name: &str,
        payload: Result<Raw, Error>,
    ) -> SignalBuilder<'a> {
        SignalBuilder(run_key(workflow, key).and_then(|_| {
            let send = self.send(tx, &signals_topic(workflow)?, &payload?);
            Ok(send.ordering_key(key).header(SIGNAL_HEADER, name))
        }))
    }

    /// Waits for a run's result, whichever instance executes it. Wrap it in a timeout, because it also
    /// waits for a run that has not been started.
    ///
    /// # Errors
    ///
    /// [`Error::Run`] if the run has failed, was cancelled or is stuck, and [`Error::InvalidInput`] if its
    /// result is not an `O`.
    pub async fn result<I, O: Decode>(
        &self,
        workflow: &Workflow<I, O>,
        key: impl AsRef<str>,
    ) -> Result<O, Error> {
        let waiter = Waiter::new(&self.workflows, run_key(workflow.name(), key.as_ref())?);
        decode(waiter.result(false).await?)
    }

    /// Starts a run with no transaction at hand, as [`publish`](Self::publish) sends a message, and waits
    /// for its [`result`](Self::result). If the key has a run already, it waits for that one.
    pub fn run<'a, I: Encode, O: Decode>(
        &'a self,
        workflow: &Workflow<I, O>,
        key: impl AsRef<str>,
        input: &I,
    ) -> BoxFuture<'a, Result<O, Error>> {
        let start = run_key(workflow.name(), key.as_ref()).and_then(|run| {
            Ok((self.publish(&runs_topic(&run.workflow)?, input).dedup_key(&*run.key), run))
        });
        Box::pin(async move {
            let (start, run) = start?;
            let waiter = Waiter::new(&self.workflows, run);
            let is_new = !start.await?.duplicate;
            decode(waiter.result(is_new).await?)
        })
    }

    /// Where a run stands, with its progress and what it waits for. `None` if it is unknown or purged.
    pub async fn status<I, O>(
        &self,
        workflow: &Workflow<I, O>,
        key: impl AsRef<str>,
    ) -> Result<Option<RunInfo>, Error> {
        self.admin().run(workflow.name(), key.as_ref()).await
    }
}

fn decode<O: Decode>(result: Vec<u8>) -> Result<O, Error> {
    O::from_payload(result)
        .map_err(|error| Error::invalid(format!("the run's result cannot be decoded: {error}")))
}
