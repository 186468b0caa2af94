//! Taking returned messages out of the broker's stream before lapin reads it.
//!
//! lapin would log a warning for each, keep its body, and attach it to the next confirm, which may be
//! another message's. A return comes before its own confirm, so it is here once that confirm is seen.

use std::collections::HashMap;
use std::sync::Arc;

use lapin::protocol::basic::{AMQPMethod, Return, parse_properties};
use lapin::protocol::{AMQPClass, parse_class};
use lapin::types::{ChannelId, ShortString};
use parking_lot::Mutex;

/// The class and method ids of `basic.return`.
const RETURN: [u8; 4] = [0, 60, 0, 50];

/// A message that the broker could not route.
pub(crate) struct Returned {
    pub(crate) method: Return,
    /// `None` if it has none, or its properties cannot be read.
    pub(crate) message_id: Option<ShortString>,
}

/// The returns of one connection.
#[derive(Default)]
pub(crate) struct Returns(Mutex<HashMap<ChannelId, Vec<Returned>>>);

impl Returns {
    pub(crate) fn take(&self, channel: ChannelId) -> Vec<Returned> {
        self.0.lock().remove(&channel).unwrap_or_default()
    }
}

/// Looks at each frame, and says whether it belongs to a return. Channels may interleave.
#[derive(Default)]
pub(super) struct ReturnFilter {
    pub(super) returns: Arc<Returns>,
    awaiting_header: HashMap<ChannelId, Return>,
    /// Each of these channels is in a return's body until its next method.
    in_body: Vec<ChannelId>,
}

impl ReturnFilter {
    pub(super) fn takes_method(&mut self, channel: ChannelId, payload: &[u8]) -> bool {
        self.in_body.retain(|each| *each != channel);
        let method = payload.starts_with(&RETURN).then(|| parse_class(payload));
        let Some(Ok((_, AMQPClass::Basic(AMQPMethod::Return(method))))) = method else {
            return false;
        };
        self.awaiting_header.insert(channel, method);
        true
    }

    pub(super) fn takes_header(&mut self, channel: ChannelId, payload: &[u8]) -> bool {
        let Some(method) = self.awaiting_header.remove(&channel) else { return false };
        // The class, the weight and the body's size come before the properties.
        let properties = payload.get(12..).and_then(|rest| parse_properties(rest).ok());
        let message_id = properties.and_then(|(_, properties)| properties.message_id().clone());
        self.returns.0.lock().entry(channel).or_default().push(Returned { method, message_id });
        self.in_body.push(channel);
        true
    }

    pub(super) fn takes_body(&self, channel: ChannelId) -> bool {
        self.in_body.contains(&channel)
    }
}
