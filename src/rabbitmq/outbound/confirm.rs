//! Publishing a batch, and finding out what became of each message.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use lapin::options::BasicPublishOptions;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ErrorKind};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::wire::{Publication, encode};
use crate::rabbitmq::connection::broker::{PATIENCE, ask};
use crate::rabbitmq::connection::returns::{Returned, Returns};

/// The bytes of a header frame besides the properties.
const FRAME_OVERHEAD: usize = 20;
/// The most that properties take besides the headers: ten short strings and a few numbers.
const MOST_BESIDES_HEADERS: usize = 10 * 256 + 16;
/// Leaves room within the handler's timeout, which would use up a retry.
const LONGEST_SEARCH: Duration = Duration::from_secs(60);
const NACKED: &str = "the broker refused it with a nack: a queue is full or has failed";

/// One connection, and its channels that no batch is using.
pub(crate) struct Session {
    pub(crate) connection: Connection,
    returns: Arc<Returns>,
    idle: Mutex<Vec<Channel>>,
}

impl Session {
    pub(crate) fn new(connection: Connection, returns: Arc<Returns>) -> Self {
        Self { connection, returns, idle: Mutex::default() }
    }

    /// A batch has its channel to itself, so every return and every error on it is the batch's own.
    async fn channel(&self) -> Result<Channel, String> {
        let idle =
            std::iter::from_fn(|| self.idle.lock().pop()).find(|idle| idle.status().connected());
        if let Some(channel) = idle {
            return Ok(channel);
        }
        let open = async {
            let channel = self.connection.create_channel().await?;
            channel.confirm_select(Default::default()).await.map(|()| channel)
        };
        ask("cannot open a channel", open).await
    }

    /// Only for a channel with no confirm outstanding.
    fn give_back(&self, channel: Channel) {
        self.idle.lock().push(channel);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Confirmed, and not returned.
    Sent,
    /// No queue is bound for it.
    Returned(String),
    NoExchange(String),
    /// A queue is full or has failed, or the account may not write. Any message would fare the same.
    Blocked(String),
    /// The broker would not take this message.
    Refused(String),
    /// The broker may or may not have it.
    Unknown(String),
}

/// Properties that do not fit in one frame would close the connection.
fn fit(properties: &BasicProperties, frame: usize) -> bool {
    let room = frame.saturating_sub(FRAME_OVERHEAD);
    let entry = |(name, value): (&ShortString, &AMQPValue)| match value {
        AMQPValue::LongString(text) => Some(name.as_str().len() + 6 + text.as_bytes().len()),
        AMQPValue::LongLongInt(_) => Some(name.as_str().len() + 10),
        _ => None,
    };
    let headers: Option<usize> =
        properties.headers().iter().flat_map(FieldTable::inner).map(entry).sum();
    // Nearly all are too small to be worth encoding.
    headers.is_some_and(|bytes| bytes + MOST_BESIDES_HEADERS <= room)
        || encode(properties).is_some_and(|bytes| bytes.len() <= room)
}

pub(crate) async fn publish(session: &Session, all: &[&Publication]) -> Vec<Fate> {
    let frame = session.connection.configuration().frame_max() as usize;
    let unsent = |each: &&Publication| match fit(&each.properties, frame) {
        true => Fate::Unknown(String::new()),
        false => Fate::Refused(format!("the headers do not fit in a frame of {frame} bytes")),
    };
    let mut fates: Vec<Fate> = all.iter().map(unsent).collect();
    let (places, batch): (Vec<&mut Fate>, Vec<&Publication>) =
        fates.iter_mut().zip(all).filter(|(fate, _)| matches!(fate, Fate::Unknown(_))).unzip();
    let (mut found, closed) = attempt(session, &batch).await;
    if closed.is_some() {
        find_culprits(session, &batch, &mut found).await;
    }
    for (place, fate) in places.into_iter().zip(found) {
        *place = fate;
    }
    fates
}

/// One message closed the channel and so failed its neighbours. Each now goes alone.
async fn find_culprits(session: &Session, batch: &[&Publication], fates: &mut [Fate]) {
    let began = Instant::now();
    // By exchange, or by exchange and key, since a permission can be for some keys only.
    let mut known: HashMap<(&str, Option<&str>), Fate> = HashMap::new();
    for (publication, fate) in batch.iter().zip(fates) {
        if !matches!(fate, Fate::Unknown(_)) {
            continue;
        }
        let (exchange, key) = (publication.exchange.as_str(), publication.routing_key.as_str());
        if let Some(same) = known.get(&(exchange, None)).or(known.get(&(exchange, Some(key)))) {
            *fate = same.clone();
            continue;
        }
        let (mut alone, closed) = attempt(session, &[publication]).await;
        let closed = closed.map(|(kind, text)| (kind, format!("the broker refused it: {text}")));
        *fate = match closed {
            Some((AMQPSoftError::NOTFOUND, reason)) => {
                known.entry((exchange, None)).or_insert(Fate::NoExchange(reason)).clone()
            }
            Some((AMQPSoftError::ACCESSREFUSED, reason)) => {
                known.entry((exchange, Some(key))).or_insert(Fate::Blocked(reason)).clone()
            }
            Some((_, reason)) => Fate::Refused(reason),
            None => alone.pop().unwrap_or(fate.clone()),
        };
        if matches!(fate, Fate::Unknown(_)) || began.elapsed() > LONGEST_SEARCH {
            return;
        }
    }
}

/// Publishes all at once. Also returns the error with which the broker closed the channel, if it did.
async fn attempt(
    session: &Session,
    batch: &[&Publication],
) -> (Vec<Fate>, Option<(AMQPSoftError, String)>) {
    let channel = match session.channel().await {
        Ok(channel) => channel,
        Err(reason) => return (vec![Fate::Unknown(reason); batch.len()], None),
    };
    // A channel that was given up may have left some under the same id.
    session.returns.take(channel.id());
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let confirms = batch.iter().map(|Publication { exchange, routing_key, properties, body }| {
        let publish = channel.basic_publish(
            exchange.clone(),
            routing_key.clone(),
            options,
            body,
            properties.clone(),
        );
        async { publish.await?.await }
    });
    let confirms = gather(confirms).await;

    let (mut fates, mut closed) = (Vec::new(), None);
    for confirm in confirms {
        fates.push(match confirm {
            Some(Ok(Confirmation::Ack(_))) => Fate::Sent,
            Some(Ok(_)) => Fate::Blocked(NACKED.into()),
            Some(Err(error)) => {
                if let ErrorKind::ProtocolError(error) = error.kind()
                    && let AMQPErrorKind::Soft(kind) = error.kind()
                {
                    closed = Some((kind.clone(), error.get_message().to_string()));
                }
                Fate::Unknown(format!("the broker gave no confirm: {error}"))
            }
            None => Fate::Unknown(format!("the broker gave no confirm in {PATIENCE:?}")),
        });
    }
    let returns = session.returns.take(channel.id());
    if !fates.iter().any(|fate| matches!(fate, Fate::Unknown(_))) {
        session.give_back(channel);
    }
    mark_returned(batch, &returns, &mut fates);
    (fates, closed)
}

/// Starts each in order, and returns the results of those that end in time.
///
/// It waits for the last first. `join_all` would have lapin's thread wake this task twice for each.
async fn gather<F: Future>(all: impl Iterator<Item = F>) -> Vec<Option<F::Output>> {
    let mut all: Vec<_> = all.map(|each| Box::pin(maybe_done(each))).collect();
    for each in &mut all {
        each.now_or_never();
    }
    let wait = async {
        for each in all.iter_mut().rev() {
            each.await;
        }
    };
    let _ = timeout(PATIENCE, wait).await;
    all.iter_mut()
        .map(|each| each.now_or_never().and_then(|()| each.as_mut().take_output()))
        .collect()
}

/// A return with no id counts against every message of its route, which loses none.
fn mark_returned(batch: &[&Publication], returns: &[Returned], fates: &mut [Fate]) {
    let returns: HashMap<_, _> = returns
        .iter()
        .map(|Returned { method, message_id }| {
            ((&method.exchange, &method.routing_key, message_id), method)
        })
        .collect();
    for (Publication { exchange, routing_key, properties, .. }, fate) in batch.iter().zip(fates) {
        let find = |id| returns.get(&(exchange, routing_key, id));
        if let Some(method) = find(properties.message_id()).or(find(&None)) {
            *fate = Fate::Returned(format!(
                "the broker returned it: {} {} (exchange {:?}, routing key {:?})",
                method.reply_code,
                method.reply_text,
                exchange.as_str(),
                routing_key.as_str(),
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use lapin::protocol::basic::Return;

    use super::*;

    #[test]
    fn properties_fit_exactly_when_their_encoding_does() {
        let full = || ShortString::from("s".repeat(255));
        let mut headers = FieldTable::default();
        headers.insert(full(), AMQPValue::LongString("text".into()));
        headers.insert("number".into(), AMQPValue::LongLongInt(1));
        let properties = BasicProperties::default()
            .with_content_type(full())
            .with_content_encoding(full())
            .with_headers(headers)
            .with_delivery_mode(2)
            .with_priority(1)
            .with_correlation_id(full())
            .with_reply_to(full())
            .with_expiration(full())
            .with_message_id(full())
            .with_timestamp(1)
            .with_type(full())
            .with_user_id(full())
            .with_app_id(full())
            .with_cluster_id(full());
        let frame = encode(&properties).unwrap().len() + FRAME_OVERHEAD;
        assert!(fit(&properties, frame) && !fit(&properties, frame - 1));
    }

    #[test]
    fn a_return_counts_against_its_own_message_or_with_no_id_against_its_route() {
        let batch = [("a", "1"), ("a", "2"), ("b", "3")].map(|(key, id)| Publication {
            exchange: "x".into(),
            routing_key: key.into(),
            properties: BasicProperties::default().with_message_id(id.into()),
            body: Vec::new(),
        });
        for (id, expected) in [(Some("2"), [false, true, false]), (None, [true, true, false])] {
            let method =
                Return { exchange: "x".into(), routing_key: "a".into(), ..Return::default() };
            let mut fates = [Fate::Sent, Fate::Sent, Fate::Sent];
            mark_returned(
                &batch.each_ref(),
                &[Returned { method, message_id: id.map(Into::into) }],
                &mut fates,
            );
            assert_eq!(fates.map(|fate| fate != Fate::Sent), expected);
        }
    }
}
