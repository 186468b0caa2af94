//! The topics that this instance has sent to, so that a mistyped one is noticed soon after its first send.

use dashmap::DashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// Further topics are left to the periodic check.
const MOST_REMEMBERED: usize = 1000;

#[derive(Debug, Default)]
pub(crate) struct SentTopics {
    seen: DashSet<String>,
    new: Mutex<Vec<String>>,
    pub(crate) added: Notify,
}

impl SentTopics {
    pub(super) fn note(&self, topic: &str) {
        if !self.seen.contains(topic)
            && self.seen.len() < MOST_REMEMBERED
            && self.seen.insert(topic.to_owned())
        {
            self.new.lock().push(topic.to_owned());
            self.added.notify_one();
        }
    }

    /// Those that had their first send since the last call.
    pub(crate) fn take_new(&self) -> Vec<String> {
        std::mem::take(&mut self.new.lock())
    }
}
