//! The RabbitMQ bridge, against a real broker and a real database. `scripts/test` starts both.

mod binary;
mod custody;
mod dead_letters;
mod example;
mod identity;
mod inbound;
mod later_schema;
#[cfg(feature = "cli")]
mod operator;
mod order;
mod outages;
mod outbound;
mod receipts;
mod restores;
mod stored_format;
mod support;
#[cfg(feature = "rabbitmq-tls")]
mod tls;
mod trouble;

// Compiled in, so that the processes which the tests start are never of an older build.
#[allow(dead_code)]
#[path = "../../examples/orders/main.rs"]
mod orders_example;
