//! Sending. A builder gathers a message's options, `outbox` checks them, `insert` writes the message, and
//! `tx` commits it. `publish` does all that for a caller who has no transaction.

mod amend;
mod builder;
mod handler_tx;
mod inherit;
mod insert;
mod keys;
mod outbox;
mod outgoing;
mod publish;
mod run_position;
mod settling;
mod topics;
mod tx;
pub(crate) mod when;

pub use amend::RescheduleBuilder;
pub use builder::SendBuilder;
pub(crate) use handler_tx::{HandlerTx, TxOutcome};
pub use keys::Until;
pub(crate) use outbox::Outbox;
pub use outgoing::Outgoing;
pub use publish::PublishBuilder;
pub(crate) use run_position::RunPosition;
#[cfg(any(feature = "testing", feature = "workflow"))]
pub(crate) use tx::Target;
pub use tx::{InTransaction, Tx};
