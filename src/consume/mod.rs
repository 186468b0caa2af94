//! Consuming. A message goes through `claim`, `run` and `settle`, in that order.

mod builder;
mod calls;
mod claim;
mod dead_letter;
mod death_log;
mod feed;
mod handler;
mod hold;
mod instance;
mod intake;
mod meter;
mod pacing;
mod plan;
mod rejoin;
mod route;
mod run;
mod scan;
mod settle;
mod sizer;
mod subscription;
mod subscriptions;
#[cfg(feature = "testing")]
mod testing;
mod unpack;
mod verdict;
mod waiting;

pub use builder::SubscribeBuilder;
pub use handler::{DeadLetterHandler, Handler};
pub(crate) use hold::Hold;
pub(crate) use instance::Instance;
#[cfg(feature = "testing")]
pub(crate) use run::UNFINISHED;
pub(crate) use subscriptions::Subscriptions;
pub(crate) use verdict::Verdict;
