//! Storing checked messages, and telling this instance's consumers of them.

use std::sync::Arc;

use dashmap::DashMap;

use super::channel::Offers;
use super::topics::SentTopics;
use super::tx::Target;
use super::{Channel, InTransaction, Outgoing};
use crate::budget::Budget;
use crate::store::{BRIEF_CLAIM_ROWS, Draft, Guard, Store};
use crate::{Config, Error, Invalid, Topic};

/// What a send stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sent {
    /// The message's id, which every group's delivery shows.
    pub id: u64,
    /// The deduplication key was taken, so nothing was stored and `id` is the first message's.
    pub duplicate: bool,
}

#[derive(Debug)]
pub(crate) struct Outbox {
    pub(crate) store: Arc<Store>,
    /// For the topics that this instance subscribes to.
    pub(crate) channels: DashMap<Arc<str>, Arc<Channel>>,
    pub(crate) topics: SentTopics,
    pub(super) max_payload_bytes: usize,
    budget: Arc<Budget>,
}

impl Outbox {
    pub(crate) fn new(store: Arc<Store>, config: &Config) -> Self {
        Self {
            max_payload_bytes: config.max_payload_bytes.min(store.max_payload_bytes()),
            channels: DashMap::new(),
            topics: SentTopics::default(),
            budget: Budget::new(config.channel_bytes),
            store,
        }
    }

    /// Takes note of messages that were committed.
    pub(crate) fn count(&self, topic: &str, messages: usize) {
        crate::telemetry::sent(topic, messages);
        self.topics.note(topic);
    }

    /// Checks every message at once, so that the future holds nothing of the caller's.
    pub(crate) fn send_all<'a, T>(
        &'a self,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        messages: impl IntoIterator<Item = Outgoing<T>>,
    ) -> futures_util::future::BoxFuture<'a, Result<Vec<Sent>, Error>> {
        let check = |(index, message): (usize, Outgoing<T>)| {
            let draft = message.options.check(self.max_payload_bytes);
            draft.map_err(|error| Error::InvalidInput(Invalid::at_index(index, &error)))
        };
        let drafts: Result<Vec<Draft>, Error> =
            messages.into_iter().enumerate().map(check).collect();
        let (topic, target) = (topic.checked(), tx.target());
        Box::pin(async move { self.store_drafts(target, &topic?, drafts?).await })
    }

    pub(super) async fn store_drafts(
        &self,
        target: Target<'_>,
        topic: &str,
        drafts: Vec<Draft>,
    ) -> Result<Vec<Sent>, Error> {
        // Only a message that may be handed off needs one. A large batch is cheaper to claim briefly.
        let hands_off = match &target {
            Target::Ours(tx) => {
                tx.outbox.channels.get(topic).is_some_and(|channel| channel.wants_offers())
            }
            Target::Plain(_) => false,
        };
        let nonce = (hands_off && drafts.len() < BRIEF_CLAIM_ROWS)
            .then(|| uuid::Uuid::new_v4().as_u64_pair().1);
        let began = std::time::Instant::now();
        let (stored, mut tx) = match target {
            Target::Ours(tx) => {
                let guard = Guard::Caller { alive: tx.is_alive() };
                let (store, conn) = tx.start_write()?;
                let stored = store.insert(conn, guard, topic, &drafts, nonce).await;
                (tx.finish_write(stored)?, Some(tx))
            }
            Target::Plain(conn) => {
                let stored = self.store.insert(conn, Guard::Savepoint, topic, &drafts, nonce);
                (stored.await?, None)
            }
        };
        let count = stored.iter().filter(|(_, duplicate)| !duplicate).count();
        match &mut tx {
            Some(tx) => *tx.sent.entry(topic.to_owned()).or_default() += count,
            // We never see the commit of a transaction that is not ours.
            None => self.count(topic, count),
        }
        // A transaction belongs to the database of the queue that began it.
        let outbox = tx.as_ref().map_or(self, |tx| &tx.outbox);
        if let Some(channel) = outbox.channels.get(topic).map(|channel| channel.clone()) {
            let new = stored.iter().zip(drafts).filter(|((_, duplicate), _)| !duplicate);
            let new = new.map(|((id, _), draft)| (*id, draft));
            match tx {
                Some(tx) => {
                    let offers = Offers::pack(channel, new, (nonce, began), &tx.outbox.budget);
                    tx.offers.push(offers);
                }
                None => channel.expect_commit(new.map(|(_, draft)| draft)),
            }
        }
        Ok(stored.into_iter().map(|(id, duplicate)| Sent { id, duplicate }).collect())
    }
}
