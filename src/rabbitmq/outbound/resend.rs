//! Publishing one of the broker's dead letters again.
//!
//! They are born dead, so their subscription runs only for one that an operator has resent.

use std::sync::Arc;

use lapin::protocol::basic::parse_properties;

use super::batch::{BatchPublisher, Routes, postpone};
use super::dead_letters::DIED_IN;
use super::wire::{Publication, short};
use crate::rabbitmq::inbound::delivery::{EXCHANGE, ROUTING_KEY};
use crate::rabbitmq::receipts::receipt;
use crate::rabbitmq::shared::{HANDLER_TIMEOUT, Shared};
use crate::{Error, Failure, Message, Raw};

/// Subscribes, unless the bridge has already.
pub(crate) async fn start(shared: &Arc<Shared>) -> Result<(), Error> {
    let subscribe = || async {
        let (topic_group, bridge) = (shared.dead_letters(), shared.clone());
        let name = "resender of dead letters".to_owned();
        let batches = Arc::new(BatchPublisher::new(shared, name, Routes::Many, HANDLER_TIMEOUT));
        let publisher = batches.clone();
        let handler = move |message| async move {
            let publication = prepare(&bridge, message).await;
            publisher.send(vec![publication]).await.into_iter().collect()
        };
        shared.subscribe(&topic_group)?.handle(handler).await?;
        shared.adopt(topic_group, &batches.link).await
    };
    shared.resending.get_or_try_init(subscribe).await.copied()
}

async fn prepare(shared: &Shared, message: Message<Raw>) -> Result<Publication, Failure> {
    let envelope = shared.store.envelope(message.id).await;
    let envelope =
        envelope.map_err(|error| postpone(format!("its properties cannot be read: {error}")))?;
    let foreign =
        || Failure::permanent("the bridge did not store this message, so it has no route");
    let (properties, overflow) = envelope.ok_or_else(foreign)?;
    let (_, properties) = parse_properties(&properties[..]).map_err(|_| foreign())?;
    let header = |name| message.headers.get(name).map(String::as_str);
    // Through the exchange, every other bound queue would get it a second time.
    let (exchange, routing_key) = match header(DIED_IN) {
        Some(queue) => ("", queue),
        None => header(EXCHANGE).zip(header(ROUTING_KEY)).ok_or_else(foreign)?,
    };
    Ok(Publication {
        exchange: short("exchange name", exchange)?,
        routing_key: short("routing key", routing_key)?,
        properties: receipt::raise_resend(properties),
        body: if overflow.is_empty() { message.payload.0 } else { overflow },
    })
}
