//! A durable message queue inside the MySQL you already have, with no broker.
//!
//! A message exists if, and only if, the transaction that sent it committed. Each group of consumers
//! then handles it at least once, or it stays visible as a dead letter with the reason.
//!
//! ```no_run
//! use reliable_mq::{Error, Queue, Topic};
//!
//! const ORDER_CREATED: Topic<u64> = Topic::new("order.created");
//!
//! async fn run(pool: sqlx::MySqlPool) -> Result<(), Error> {
//!     reliable_mq::migrate(&pool).await?;
//!     let queue = Queue::new(pool).await?;
//!
//!     queue.subscribe(&ORDER_CREATED).handle(|message| async move {
//!         println!("shipping order {}", message.payload);
//!         Ok(())
//!     }).await?;
//!
//!     let mut tx = queue.begin().await?;
//!     sqlx::query("INSERT INTO orders (id) VALUES (42)").execute(&mut *tx).await?;
//!     queue.send(&mut tx, &ORDER_CREATED, &42).await?;
//!     tx.commit().await
//! }
//! ```
//!
//! Everything starts from a [`Queue`]. The [guide] has a [tutorial](guide::tutorial), a page for each
//! task, and the list of [Cargo features](guide::setup#cargo-features).

#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod admin;
mod budget;
mod chunks;
mod config;
mod consume;
#[cfg(feature = "cron")]
mod cron;
#[cfg(feature = "dashboard")]
pub mod dashboard;
mod delivery;
mod error;
mod failure;
mod finish;
#[cfg(doc)]
pub mod guide;
mod headers;
mod health;
mod history;
mod hooks;
mod instance;
mod layer;
mod limits;
mod message;
mod payload;
mod priority;
#[cfg(feature = "push")]
pub mod push;
mod queue;
mod queues;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq;
mod records;
mod retry;
mod route;
mod runner;
mod send;
mod stopping;
mod store;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod throttle;
mod time;
mod topic;
mod upkeep;
mod wake;
mod wildcard;
#[cfg(feature = "workflow")]
pub mod workflow;

/// For implementing [`Handler`], [`DeadLetterHandler`] and [`Layer`].
pub use async_trait::async_trait;
pub use config::Config;
pub use consume::{DeadLetterHandler, Handler, SubscribeBuilder};
#[cfg(feature = "cron")]
pub use cron::{CatchUp, ScheduleBuilder};
pub use delivery::Delivery;
pub use error::{Error, Invalid};
pub use failure::{Failure, FailureKind};
pub use headers::Headers;
pub use health::Health;
pub use hooks::Sending;
pub use layer::{Layer, Next, Outcomes};
pub use message::{DeadLetter, Message};
pub use payload::{CodecError, Decode, Encode, Raw};
pub use priority::Priority;
pub use queue::{Queue, QueueBuilder, ShuttingDown};
pub use queues::{Queues, QueuesBuilder};
pub use retry::{Exponential, Fixed, Retry, Steps};
pub use runner::LoopHealth;
pub use send::{
    InTransaction, Outgoing, PublishBuilder, RescheduleBuilder, SendBuilder, Tx, Until,
};
pub use stopping::{StopReason, Stopping};
pub use store::{
    Amended, INIT_SQL, Sent, Statement, UpgradeProgress, Which, migrate, migrate_with_progress,
    upgrade_sql,
};
#[cfg(feature = "metrics")]
pub use telemetry::HISTOGRAM_BUCKETS;
pub use topic::{DEFAULT_GROUP, Topic};
pub use wildcard::check_pattern;
