#![doc = include_str!("../guide/links.md")]
#![doc = include_str!("../../docs/rabbitmq.md")]
#![doc = include_str!("../../docs/receipts.md")]

mod bridge;
mod connection;
mod inbound;
mod link;
mod outbound;
mod poll;
mod problems;
mod receipts;
mod shared;

pub use bridge::{Bridge, BridgeBuilder};
pub use connection::topology::{BrokerQueue, Exchange, Topology};
pub use inbound::feed::FeedBuilder;
pub use link::{BridgeHealth, LinkHealth};
pub use outbound::forward::ForwardBuilder;
pub use receipts::journey::{Forwarder, Journey, JourneyStatus};
pub use receipts::track::{Announcement, Receipts};
