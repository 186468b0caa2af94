#![doc = include_str!("../guide/links.md")]
#![doc = include_str!("../../docs/rabbitmq.md")]
#![doc = include_str!("../../docs/receipts.md")]

mod bridge;
mod broker;
mod collect;
mod confirm;
mod dead_letters;
mod dial;
mod feed;
mod forward;
mod inbound;
mod journey;
mod link;
mod listen;
mod outbound;
mod publisher;
mod receipt;
mod repair;
mod report;
mod resend;
mod shared;
mod stream;
mod topology;
mod track;

pub use bridge::{Bridge, BridgeBuilder};
pub use feed::FeedBuilder;
pub use forward::ForwardBuilder;
pub use journey::{Forwarder, Journey, JourneyStatus};
pub use link::{BridgeHealth, LinkHealth};
pub use topology::{BrokerQueue, Exchange, Topology};
pub use track::{Announcement, Receipts};
