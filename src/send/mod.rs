//! Sending: transactions, the send builders and the after-commit hook.

mod amend;
mod builder;
mod channel;
mod outbox;
mod outgoing;
mod topics;
mod tx;

pub use amend::RescheduleBuilder;
pub use builder::SendBuilder;
pub(crate) use channel::Channel;
pub(crate) use outbox::Outbox;
pub use outbox::Sent;
pub use outgoing::Outgoing;
#[cfg(feature = "testing")]
pub(crate) use tx::Target;
pub(crate) use tx::{Ending, Settlement};
pub use tx::{InTransaction, Tx};
