#![doc = include_str!("../README.md")]

pub mod admin;
mod budget;
mod config;
mod consume;
#[cfg(feature = "cron")]
mod cron;
#[cfg(feature = "dashboard")]
pub mod dashboard;
mod error;
mod failure;
mod finish;
mod limits;
mod message;
mod payload;
mod priority;
mod pulse;
mod queue;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq;
mod records;
mod retry;
mod send;
mod store;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod time;
mod topic;
mod upkeep;
mod watch;

/// For implementing [`Handler`] and [`DeadLetterHandler`].
pub use async_trait::async_trait;
pub use config::Config;
pub use consume::{DeadLetterHandler, Handler, SubscribeBuilder};
#[cfg(feature = "cron")]
pub use cron::{CatchUp, ScheduleBuilder};
pub use error::Error;
pub use failure::Failure;
pub use message::{DeadLetter, Message};
pub use payload::{Decode, Encode, Headers, Raw};
pub use priority::Priority;
pub use pulse::{Health, LoopHealth};
pub use queue::Queue;
pub use retry::{Exponential, Fixed, Retry, Steps};
pub use send::{InTransaction, Outgoing, Reschedule, SendBuilder, Sent, Tx};
pub use store::{Amended, INIT_SQL, Which, migrate};
pub use topic::{DEFAULT_GROUP, Topic};

/// Compiles the examples in the guides.
#[cfg(doctest)]
mod guides {
    macro_rules! guides {
        ($($name:ident: $file:literal,)*) => {$(
            #[doc = include_str!(concat!("../docs/", $file))]
            mod $name {}
        )*};
    }

    guides! {
        batches: "batches.md",
        consuming: "consuming.md",
        deduplication: "deduplication.md",
        exactly_once: "exactly-once.md",
        groups: "groups.md",
        ordering: "ordering.md",
        sending: "sending.md",
    }
    #[cfg(feature = "cron")]
    guides! {
        scheduling: "scheduling.md",
    }
}
