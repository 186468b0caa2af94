//! Consuming. A message goes through `claim`, `run` and `settle`, in that order.
//!
//! Between those steps it is first `Buffered`, and then `Unsettled`. A `Consumer` holds the buffer of one
//! `Subscription`, whose handler and options are its `Plan`. A *call* is one invocation of a handler,
//! with one message or a batch.
//!
//! `rules` decides what to claim, how much, and what becomes of a message. `subscribe` starts and ends
//! subscriptions.

mod buffer;
mod callback;
mod calls;
mod claim;
mod claimed;
mod consumer;
mod handler;
mod layered;
mod ordered_runs;
mod pacing;
mod plan;
mod rules;
mod run;
mod settle;
mod slots;
mod subscribe;
mod subscription;
mod successors;
mod suspects;
mod unpack;
mod unsettled;

pub(crate) use consumer::Consumer;
#[cfg(feature = "workflow")]
pub(crate) use handler::guarded;
pub use handler::{DeadLetterHandler, Handler};
pub(crate) use rules::policy::{CRASHES_TO_ISOLATE, release};
#[cfg(feature = "testing")]
pub(crate) use run::{UNFINISHED, after_notice};
pub use subscribe::builder::SubscribeBuilder;
pub(crate) use subscribe::registry::Subscriptions;
