//! Group commit: publishes that arrive while others are being written share the next transaction.
//!
//! Nothing waits for a batch to fill. If a shared transaction is rolled back, each of its callers
//! sends its message alone, and so learns its own error.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::waiting::{BACKLOG_BYTES, Caller, Reply};
use crate::chunks::fitting;
use crate::send::Outbox;
use crate::store::{Address, Draft, PUBLISHERS, Unpublished};
use crate::wake::Handoff;

const BATCH_BYTES: usize = 1 << 20;
const BATCH_ROWS: usize = 1024;
/// A second writer starts only when this many wait. With fewer, it would just halve the batches.
const SECOND_WRITER_FROM: usize = 32;

impl Outbox {
    pub(super) async fn share_commit(
        self: &Arc<Self>,
        topic: Cow<'static, str>,
        draft: Draft,
    ) -> Reply {
        let index = usize::from(draft.content.dedup_key.is_some());
        let backlog = &self.publishing.backlogs[index];
        let bytes = draft.content.bytes().min(BACKLOG_BYTES as usize) as u32;
        let _room = backlog.room.clone().acquire_many_owned(bytes).await.ok();
        let (reply, replied) = oneshot::channel();
        let starts_writer = {
            let mut state = backlog.state.lock();
            state.waiting.push_back((draft, Caller { topic, reply, _room }));
            let may_help = state.writers < PUBLISHERS / self.publishing.backlogs.len();
            let starts_writer =
                state.writers == 0 || (may_help && state.waiting.len() >= SECOND_WRITER_FROM);
            state.writers += usize::from(starts_writer);
            starts_writer
        };
        if starts_writer {
            tokio::spawn(Writer { outbox: self.clone(), index, finished: false }.run());
        }
        replied.await.unwrap_or_else(|_| Reply::Unknown(sqlx::Error::WorkerCrashed))
    }
}

/// A task that commits batches until its backlog is empty. It is no caller's, so no caller can drop it.
struct Writer {
    outbox: Arc<Outbox>,
    index: usize,
    finished: bool,
}

impl Writer {
    async fn run(mut self) {
        while let Some(batch) = self.next_batch() {
            let batch = self.without_contested(batch).await;
            if !batch.is_empty() {
                self.commit(batch).await;
            }
        }
    }

    fn next_batch(&mut self) -> Option<Vec<(Draft, Caller)>> {
        let mut state = self.outbox.publishing.backlogs[self.index].state.lock();
        if state.waiting.is_empty() {
            (self.finished, state.writers) = (true, state.writers - 1);
            return None;
        }
        let sizes = state.waiting.iter().take(BATCH_ROWS).map(|(draft, _)| draft.content.bytes());
        let count = fitting(sizes, BATCH_BYTES);
        Some(state.waiting.drain(..count).filter(|(_, it)| !it.reply.is_closed()).collect())
    }

    /// Sends back the callers whose deduplication key an open transaction holds. Each then waits for that
    /// lock by itself, and not with the whole batch.
    async fn without_contested(&self, mut batch: Vec<(Draft, Caller)>) -> Vec<(Draft, Caller)> {
        fn key((draft, caller): &(Draft, Caller)) -> Option<(&str, &[u8])> {
            Some((&caller.topic, draft.key_to_take()?))
        }
        let keys: Vec<_> = batch.iter().filter_map(key).collect();
        if keys.is_empty() {
            return batch;
        }
        // After an error the batch goes ahead. If it fails too, each caller sends by itself.
        let contested = self.outbox.store.contested_keys(&keys).await.unwrap_or_default();
        let waits = |it: &mut _| {
            key(it).is_some_and(|(topic, key)| contested.contains(&(topic.into(), key.into())))
        };
        batch.extract_if(.., waits).for_each(|(draft, caller)| caller.send_alone(draft));
        batch
    }

    async fn commit(&self, batch: Vec<(Draft, Caller)>) {
        let (outbox, (drafts, callers)): (_, (Vec<_>, Vec<_>)) =
            (&self.outbox, batch.into_iter().unzip());
        let mut counts: HashMap<&str, usize> = HashMap::new();
        callers.iter().for_each(|caller| *counts.entry(&caller.topic).or_default() += 1);
        let handoff = |(topic, count): (&&str, &usize)| {
            let lanes = outbox.subscribed.get(*topic)?.clone();
            Some((topic.to_string(), Handoff::new(lanes, *count, true)))
        };
        let mut handoffs: HashMap<String, Handoff> = counts.iter().filter_map(handoff).collect();
        let nonce = |topic: &str| handoffs.get(topic).and_then(|handoff| handoff.nonce);
        let addresses: Vec<_> = callers
            .iter()
            .map(|it| Address { topic: &it.topic, nonce: nonce(&it.topic) })
            .collect();

        match outbox.store.publish(&addresses, &drafts).await {
            Ok(stored) => {
                for ((draft, caller), sent) in drafts.into_iter().zip(&callers).zip(&stored) {
                    match handoffs.get_mut(&*caller.topic) {
                        _ if sent.duplicate => *counts.entry(&caller.topic).or_insert(1) -= 1,
                        Some(handoff) => handoff.add(sent.id, draft, &outbox.budget),
                        None => {}
                    }
                }
                counts.into_iter().for_each(|(topic, count)| outbox.note_sent(topic, count));
                Handoff::deliver(handoffs.into_values().collect());
                for (caller, sent) in callers.into_iter().zip(stored) {
                    let _ = caller.reply.send(Reply::Sent(sent));
                }
            }
            Err(Unpublished::RolledBack) => {
                callers
                    .into_iter()
                    .zip(drafts)
                    .for_each(|(caller, draft)| caller.send_alone(draft));
            }
            Err(Unpublished::Unknown(error)) => {
                let error = Arc::new(error);
                for caller in callers {
                    let _ = caller
                        .reply
                        .send(Reply::Unknown(std::io::Error::other(error.clone()).into()));
                }
            }
        }
    }
}

/// If the writer's runtime shuts down, the callers that wait on other runtimes send by themselves.
impl Drop for Writer {
    fn drop(&mut self) {
        if !self.finished {
            let mut state = self.outbox.publishing.backlogs[self.index].state.lock();
            state.writers -= 1;
            state.waiting.drain(..).for_each(|(draft, caller)| caller.send_alone(draft));
        }
    }
}
