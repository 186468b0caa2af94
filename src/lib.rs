//! A durable message queue inside the MySQL you already have.

mod budget;
mod config;
mod consume;
mod error;
mod failure;
mod finish;
mod limits;
mod message;
mod payload;
mod pulse;
mod queue;
mod retry;
mod send;
mod store;
mod time;
mod topic;
mod upkeep;
mod watch;

/// For implementing [`Handler`] and [`DeadLetterHandler`].
pub use async_trait::async_trait;
pub use config::Config;
pub use consume::{DeadLetterHandler, Handler, SubscribeBuilder};
pub use error::Error;
pub use failure::Failure;
pub use message::{DeadLetter, Message};
pub use payload::{Decode, Encode, Headers, Raw};
pub use queue::Queue;
pub use retry::{Exponential, Fixed, Retry, Steps};
pub use send::{InTransaction, Outgoing, SendBuilder, Sent, Tx};
pub use store::migrate;
pub use topic::{DEFAULT_GROUP, Topic};
