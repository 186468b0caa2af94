//! Beginning the transaction that settles a handler's messages.

use std::sync::Arc;

use super::{HandlerTx, RunPosition, Tx, TxOutcome};
use crate::Error;

/// What a commit's statement needs for each message, at most.
const BYTES_PER_MESSAGE: usize = 24;

impl Tx {
    /// Begins a transaction whose commit settles these messages.
    pub(crate) async fn settling(messages: Option<Vec<Arc<HandlerTx>>>) -> Result<Self, Error> {
        let made_up = "this made-up message has no database: make it with `testing::message_in`";
        let mut messages = messages.ok_or_else(|| Error::invalid(made_up))?;
        messages.sort_unstable_by_key(Arc::as_ptr);
        messages.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let first =
            messages.first().ok_or_else(|| Error::invalid("there is no message to settle"))?;
        let outbox = first.outbox.clone();
        if messages.iter().any(|it| it.outcome() == TxOutcome::Committed) {
            return Err(Error::AlreadySettled);
        }
        if !messages.iter().all(|it| Arc::ptr_eq(&it.outbox, &outbox)) {
            return Err(Error::invalid("the messages of one transaction must be from one queue"));
        }
        let most = outbox.store.max_payload_bytes() / BYTES_PER_MESSAGE;
        if messages.len() > most {
            return Err(Error::invalid(format!(
                "the server's max_allowed_packet lets one transaction settle only {most} messages"
            )));
        }
        if !RunPosition::are_next(messages.iter().filter_map(|it| it.position.as_ref())) {
            return Err(Error::invalid(
                "an earlier message of its ordering key is not committed: begin with that one too",
            ));
        }
        Self::begin(outbox, messages).await
    }
}
