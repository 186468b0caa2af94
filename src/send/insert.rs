//! Step 1 of a message's path: it is inserted in the sender's transaction.
//!
//! The statements are in `store::send::insert`.

use super::inherit::Inherited;
use super::tx::Target;
use super::{InTransaction, Outbox, Outgoing};
use crate::store::{Draft, Guard};
use crate::wake::Handoff;
use crate::{Error, Invalid, Sent, Statement, Topic, telemetry};

impl Outbox {
    /// Inserts messages that [`draft`](Self::draft) has checked. Every send in a transaction ends here.
    pub(super) async fn insert(
        &self,
        target: Target<'_>,
        topic: &str,
        mut drafts: Vec<Draft>,
    ) -> Result<Vec<Sent>, Error> {
        // A transaction belongs to the database of the queue that began it.
        let (outbox, sees_commit) = match &target {
            Target::Ours(tx) => (&*tx.outbox, true),
            Target::Plain(_) => (self, false),
        };
        let shard_keys = drafts.iter().filter_map(|draft| draft.content.shard_key.as_ref());
        let shard_keys = Vec::from_iter(shard_keys);
        if !shard_keys.is_empty() {
            Box::pin(outbox.store.check_shard_keys(shard_keys)).await?;
        }

        // If this instance consumes the topic, the commit hands the messages to it. That is step 2.
        let lanes = outbox.subscribed.get(topic).map(|lanes| lanes.clone());
        let mut handoff = lanes.map(|lanes| Handoff::new(lanes, drafts.len(), sees_commit));
        let (nonce, budget) = (handoff.as_ref().and_then(|it| it.nonce), outbox.budget.clone());

        let (sent, tx) = match target {
            Target::Ours(tx) => {
                Inherited::apply(tx, &mut drafts);
                let guard = Guard::OwnTx { alive: tx.is_alive() };
                let (store, conn) = tx.start_write()?;
                let sent = store.insert(conn, guard, topic, &drafts, nonce).await;
                (tx.finish_write(sent)?, Some(tx))
            }
            Target::Plain(conn) => {
                Inherited::apply(conn, &mut drafts);
                (self.store.insert(conn, Guard::Savepoint, topic, &drafts, nonce).await?, None)
            }
        };

        let count = sent.iter().filter(|sent| !sent.duplicate).count();
        if let Some(handoff) = &mut handoff {
            let stored = sent.iter().zip(drafts).filter(|(sent, _)| !sent.duplicate);
            stored.for_each(|(sent, draft)| handoff.add(sent.id, draft, &budget));
        }
        match tx {
            Some(tx) => {
                tx.handoffs.extend(handoff);
                *tx.sent.entry(topic.to_owned()).or_default() += count;
            }
            // We never see the commit of a transaction that is not ours.
            None => {
                handoff.into_iter().for_each(Handoff::expect_commit);
                self.note_sent(topic, count);
            }
        }
        Ok(sent)
    }

    /// Checks every message at once, so that the future holds nothing of the caller's.
    pub(crate) fn send_all<'a, T>(
        &'a self,
        tx: &'a mut impl InTransaction,
        topic: &Topic<T>,
        messages: impl IntoIterator<Item = Outgoing<T>>,
    ) -> futures_util::future::BoxFuture<'a, Result<Vec<Sent>, Error>> {
        let span = telemetry::producer("send", topic.name());
        let check = |(index, message): (usize, Outgoing<T>)| {
            let draft = self.draft(topic.name(), message.options);
            draft.map_err(|error| Error::InvalidInput(Invalid::at_index(index, &error)))
        };
        let drafts: Result<Vec<Draft>, Error> =
            span.in_scope(|| messages.into_iter().enumerate().map(check).collect());
        let (topic, target) = (topic.checked(), tx.target());
        let send = async move { self.insert(target, &topic?, drafts?).await };
        Box::pin(telemetry::sending(span, Vec::as_slice, send))
    }

    /// Sends messages with marks, by which a workflow learns when they have ended.
    #[cfg(feature = "workflow")]
    pub(crate) async fn send_marked<T>(
        &self,
        tx: &mut super::Tx,
        topic: &Topic<T>,
        messages: Vec<Outgoing<T>>,
        marks: crate::store::Marks,
    ) -> Result<Vec<Sent>, Error> {
        let drafts = messages.into_iter().map(|message| self.draft(topic.name(), message.options));
        let mut drafts = drafts.collect::<Result<Vec<Draft>, Error>>()?;
        drafts.iter_mut().for_each(|draft| draft.content.marks = marks);
        self.insert(Target::Ours(tx), topic.name(), drafts).await
    }

    /// The same insert as text, for another driver to run.
    pub(crate) fn statement<T>(
        &self,
        topic: &Topic<T>,
        message: Outgoing<T>,
    ) -> Result<Statement, Error> {
        let _span = telemetry::producer("create", topic.name()).entered();
        Ok(Statement::new(&topic.checked()?, self.draft(topic.name(), message.options)?))
    }
}
