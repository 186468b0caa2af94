//! What all sends of one queue share.

use std::sync::Arc;

use dashmap::DashMap;

use super::outgoing::Options;
use super::publish::Publishing;
use super::topics::SentTopics;
use crate::budget::Budget;
use crate::hooks::Hooks;
use crate::store::{Draft, Store};
use crate::wake::TopicLanes;
use crate::{Config, Error, Priority, Sending};

#[derive(Debug)]
pub(crate) struct Outbox {
    pub(crate) store: Arc<Store>,
    /// For the topics that this instance subscribes to.
    pub(crate) subscribed: DashMap<Arc<str>, Arc<TopicLanes>>,
    pub(crate) topics: SentTopics,
    hooks: Arc<Hooks>,
    max_payload_bytes: usize,
    pub(super) budget: Arc<Budget>,
    pub(super) publishing: Publishing,
}

impl Outbox {
    pub(crate) fn new(store: Arc<Store>, config: &Config, hooks: Arc<Hooks>) -> Self {
        Self {
            max_payload_bytes: config.max_payload_bytes.min(store.max_payload_bytes()),
            subscribed: DashMap::new(),
            topics: SentTopics::default(),
            budget: Budget::new(config.channel_bytes),
            publishing: Publishing::new(),
            store,
            hooks,
        }
    }

    /// Every way of sending goes through here, in the sender's task.
    pub(crate) fn draft(&self, topic: &str, mut options: Options) -> Result<Draft, Error> {
        let Options { headers, tenant, .. } = &mut options;
        self.hooks.sending(Sending { topic, headers, tenant });
        let one_row = self.store.spans_shards();
        if one_row && options.shard_key.is_none() {
            return Err(Error::invalid(
                "on a sharded keyspace a message needs a `shard_key`: give it that of its business rows",
            ));
        }
        Ok(Draft { one_row, ..options.check(self.max_payload_bytes)? })
    }

    /// Takes note of messages that were committed.
    pub(crate) fn note_sent(&self, topic: &str, messages: usize) {
        crate::telemetry::sent(topic, messages);
        self.topics.note(topic);
    }

    /// Has the scan look soon for a message of this topic that was stored or moved.
    pub(crate) fn hurry(&self, topic: &str) {
        if let Some(lanes) = self.subscribed.get(topic) {
            lanes.new[Priority::Normal].hurry();
        }
    }
}
