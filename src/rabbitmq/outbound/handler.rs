//! What the forwarding subscription does with a batch.

use std::collections::HashMap;
use std::sync::Arc;

use lapin::types::FieldTable;

use super::batch::{BatchPublisher, postpone};
use super::wire::{self, Publication, short};
use crate::rabbitmq::Receipts;
use crate::rabbitmq::receipts::receipt;
use crate::rabbitmq::shared::Shared;
use crate::store::bridge::{ForwardPlan, Forwarded, TopicGroup};
use crate::{Failure, Message, Raw};

pub(super) type Derive<T> = Box<dyn Fn(&Message<Raw>) -> Result<T, Failure> + Send + Sync>;

pub(super) enum RoutingKey {
    Fixed(String),
    Derived(Derive<String>),
}

pub(super) struct Forward {
    pub(super) shared: Arc<Shared>,
    pub(super) topic_group: TopicGroup,
    pub(super) exchange: String,
    pub(super) routing_key: RoutingKey,
    pub(super) body: Option<Derive<Vec<u8>>>,
    pub(super) content_type: String,
    pub(super) receipts: Option<Receipts>,
}

/// The handler of the forwarding subscription.
pub(super) struct Forwarding {
    pub(super) forward: Arc<Forward>,
    pub(super) batches: BatchPublisher,
    /// `None` without receipts.
    pub(super) plan: Option<ForwardPlan>,
}

impl Forwarding {
    pub(super) async fn handle(&self, messages: Vec<Message<Raw>>) -> Vec<Result<(), Failure>> {
        let count = messages.len();
        self.try_handle(messages).await.unwrap_or_else(|failure| vec![Err(failure); count])
    }

    async fn try_handle(
        &self,
        messages: Vec<Message<Raw>>,
    ) -> Result<Vec<Result<(), Failure>>, Failure> {
        let Self { forward, batches, plan } = self;
        let store = &forward.shared.store;
        let session =
            batches.session(messages.iter().map(|each| each.payload.len()).collect()).await?;
        let unnamed = |error| postpone(format!("the database's origin cannot be read: {error}"));
        let database = store.origin().await.map_err(unnamed)?;
        let origin = format!("{database}/{}", forward.topic_group.topic);
        let unrecorded = |error| postpone(format!("the journey cannot be recorded: {error}"));
        let ids: Vec<u64> = messages.iter().map(|message| message.id).collect();
        let mut records = HashMap::new();
        if let Some(plan) = plan {
            let found = store.record_forwarded(plan, &ids).await.map_err(unrecorded)?;
            records.extend(found.into_iter().map(|record| (record.id, record)));
        }

        let prepare =
            |message: Message<Raw>| forward.prepare(&origin, records.get(&message.id), message);
        let prepared: Vec<_> = messages.into_iter().map(prepare).collect();
        let outcomes = batches.publish(&session, &prepared).await;

        if let Some(receipts) = &forward.receipts {
            let sent = ids.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
            let sent: Vec<&Forwarded> = sent.filter_map(|(id, _)| records.get(id)).collect();
            store.confirm(&sent, receipts.timeout).await.map_err(unrecorded)?;
        }
        Ok(outcomes)
    }
}

impl Forward {
    fn prepare(
        &self,
        origin: &str,
        record: Option<&Forwarded>,
        message: Message<Raw>,
    ) -> Result<Publication, Failure> {
        let body = self.body.as_ref().map(|derive| derive(&message)).transpose()?;
        let mut headers = FieldTable::default();
        if let (Some(receipts), Some(record)) = (&self.receipts, record) {
            receipt::request(
                &mut headers,
                &receipts.queue,
                record,
                body.as_ref().unwrap_or(&message.payload.0),
            );
        }
        Ok(Publication {
            exchange: short("exchange name", &self.exchange)?,
            routing_key: match &self.routing_key {
                RoutingKey::Fixed(key) => short("routing key", key)?,
                RoutingKey::Derived(derive) => short("routing key", &derive(&message)?)?,
            },
            properties: wire::properties(&message, origin, &self.content_type, headers)?,
            body: body.unwrap_or(message.payload.0),
        })
    }
}
