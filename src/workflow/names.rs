//! The typed names of workflows and signals, and a step's name with its options.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use crate::limits::{self, check_bytes};
use crate::store::workflow::{RUNS, RunKey, SIGNALS};
use crate::{Error, Retry, Topic};

/// So that the names of both topics fit.
const WORKFLOW_BYTES: usize = 100;

type Invariant<T> = PhantomData<fn(T) -> T>;

/// A workflow's name, tied to the types of its input and its result.
///
/// A name has 1 to 100 bytes and no control characters. A bad one is refused when it is used.
pub struct Workflow<I, O = ()> {
    name: &'static str,
    types: Invariant<(I, O)>,
}

/// A signal's name, tied to the type of its payload.
///
/// A name has 1 to 128 bytes and no control characters, and does not begin with `mq:`.
pub struct Signal<T = ()> {
    name: &'static str,
    types: PhantomData<fn(T) -> T>,
}

// Written out because a derive would ask the same of the types.
macro_rules! typed_name {
    ($name:ident<$($type:ident),*>) => {
        impl<$($type),*> $name<$($type),*> {
            /// For a constant.
            pub const fn new(name: &'static str) -> Self {
                Self { name, types: PhantomData }
            }

            /// The name.
            pub const fn name(&self) -> &'static str {
                self.name
            }
        }

        impl<$($type),*> Clone for $name<$($type),*> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<$($type),*> Copy for $name<$($type),*> {}

        impl<$($type),*> fmt::Debug for $name<$($type),*> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.name).finish()
            }
        }
    };
}
typed_name!(Workflow<I, O>);
typed_name!(Signal<T>);

/// A step's name, with options. Any string converts into one that has the workflow's options.
///
/// A name has 1 to 128 bytes and no control characters, does not begin with `mq:`, and is used once in a run.
#[derive(Clone, Debug)]
#[must_use]
pub struct Step {
    pub(super) name: String,
    pub(super) retry: Option<Retry>,
    pub(super) max_retries: Option<u32>,
    pub(super) timeout: Option<Duration>,
}

impl Step {
    /// A step with the workflow's options.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), retry: None, max_retries: None, timeout: None }
    }

    /// The wait after each failure, during which the run holds no slot.
    pub fn retry(self, policy: impl Into<Retry>) -> Self {
        Self { retry: Some(policy.into()), ..self }
    }

    /// How often it runs again after its first failure, before it has failed for good.
    pub fn max_retries(self, retries: u32) -> Self {
        Self { max_retries: Some(retries), ..self }
    }

    /// Cancels an attempt that runs longer, which is a failure.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl<S: Into<String>> From<S> for Step {
    fn from(name: S) -> Self {
        Self::new(name)
    }
}

/// For the name of a step or of a signal.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    limits::check_name(what, name)?;
    match name.starts_with("mq:") {
        true => Err(Error::invalid(format!("the {what} {name:?} begins with \"mq:\""))),
        false => Ok(()),
    }
}

fn check_workflow(workflow: &str) -> Result<(), Error> {
    check_bytes("workflow name", workflow.len(), 1..=WORKFLOW_BYTES)?;
    limits::check_name("workflow name", workflow)
}

pub(super) fn run_key(workflow: &str, key: &str) -> Result<RunKey, Error> {
    check_workflow(workflow)?;
    check_bytes("key of the run", key.len(), 1..=limits::KEY_BYTES)?;
    Ok(RunKey::new(workflow, key))
}

pub(super) fn runs_topic<T>(workflow: &str) -> Result<Topic<T>, Error> {
    check_workflow(workflow).and_then(|()| Topic::parse(format!("{RUNS}{workflow}")))
}

pub(super) fn signals_topic<T>(workflow: &str) -> Result<Topic<T>, Error> {
    check_workflow(workflow).and_then(|()| Topic::parse(format!("{SIGNALS}{workflow}")))
}
