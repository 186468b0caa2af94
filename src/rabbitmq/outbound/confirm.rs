//! Publishing a batch, and finding out what became of each message.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::maybe_done;
use lapin::options::BasicPublishOptions;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ErrorKind};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::wire::{Publication, encode};
use crate::rabbitmq::connection::broker::{PATIENCE, ask};

/// The bytes of a header frame besides the properties.
const FRAME_OVERHEAD: usize = 20;
/// The most that properties take besides the headers: ten short strings and a few numbers.
const MOST_BESIDES_HEADERS: usize = 10 * 256 + 16;
/// Leaves room within the handler's timeout, which would use up a retry.
const LONGEST_SEARCH: Duration = Duration::from_secs(60);
/// A quorum queue nacks while it starts or elects a leader, which takes less than this.
const SECOND_TRY_AFTER: Duration = Duration::from_secs(1);

/// One connection, and its channels that no batch is using.
pub(crate) struct Session {
    pub(crate) connection: Connection,
    idle: Mutex<Vec<Channel>>,
}

impl Session {
    pub(crate) fn new(connection: Connection) -> Self {
        Self { connection, idle: Mutex::default() }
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
    /// A queue would not take it, which may pass in a moment.
    Nacked,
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
    publish_those(session, all, &mut fates, |fate| matches!(fate, Fate::Unknown(_))).await;
    if fates.contains(&Fate::Nacked) {
        sleep(SECOND_TRY_AFTER).await;
        publish_those(session, all, &mut fates, |fate| *fate == Fate::Nacked).await;
    }
    fates
}

/// Publishes those whose fate so far is `chosen`, and replaces that fate.
async fn publish_those(
    session: &Session,
    all: &[&Publication],
    fates: &mut [Fate],
    chosen: fn(&Fate) -> bool,
) {
    let (places, batch): (Vec<&mut Fate>, Vec<&Publication>) =
        fates.iter_mut().zip(all).filter(|(fate, _)| chosen(fate)).unzip();
    let (mut found, closed) = attempt(session, &batch).await;
    if closed.is_some() {
        find_culprits(session, &batch, &mut found).await;
    }
    for (place, fate) in places.into_iter().zip(found) {
        *place = fate;
    }
}

/// One message closed the channel and so failed its neighbours. Each now goes alone.
async fn find_culprits(session: &Session, batch: &[&Publication], fates: &mut [Fate]) {
    let began = Instant::now();
    let mut missing: HashMap<&str, Fate> = HashMap::new();
    for (publication, fate) in batch.iter().zip(fates) {
        if !matches!(fate, Fate::Unknown(_)) {
            continue;
        }
        if let Some(refusal) = missing.get(publication.exchange.as_str()) {
            *fate = refusal.clone();
            continue;
        }
        match attempt(session, &[publication]).await {
            (_, Some((kind, reason))) => {
                *fate = Fate::Refused(format!("the broker refused it: {reason}"));
                if kind == AMQPSoftError::NOTFOUND {
                    missing.insert(publication.exchange.as_str(), fate.clone());
                }
            }
            (mut alone, None) => *fate = alone.pop().unwrap_or(fate.clone()),
        }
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

    let (mut answers, mut returned_with, mut closed) = (Vec::new(), Vec::new(), None);
    for confirm in confirms {
        answers.push(match confirm {
            Some(Ok(confirmation)) => {
                let acknowledged = matches!(confirmation, Confirmation::Ack(_));
                let returned = confirmation.take_message();
                let answer = Answer::Confirm { acknowledged, with_return: returned.is_some() };
                if let Some(returned) = returned {
                    let reason = format!(
                        "the broker returned it: {} {} (exchange {:?}, routing key {:?})",
                        returned.reply_code,
                        returned.reply_text,
                        returned.exchange.as_str(),
                        returned.routing_key.as_str(),
                    );
                    returned_with.push((returned, reason));
                }
                answer
            }
            Some(Err(error)) => {
                if let ErrorKind::ProtocolError(error) = error.kind()
                    && let AMQPErrorKind::Soft(kind) = error.kind()
                {
                    closed = Some((kind.clone(), error.get_message().to_string()));
                }
                Answer::None(format!("the broker gave no confirm: {error}"))
            }
            None => Answer::None(format!("the broker gave no confirm in {PATIENCE:?}")),
        });
    }
    if answers.iter().all(Answer::is_confirm) {
        session.give_back(channel);
    }
    let returns = returned_with.iter().map(|(each, reason)| {
        (name(&each.exchange, &each.routing_key, &each.properties), reason.clone())
    });
    let names = batch.iter().map(|each| name(&each.exchange, &each.routing_key, &each.properties));
    (judge(names, &answers, &returns.collect()), closed)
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

/// What a return is matched by. Messages that share it share the return, which loses none.
type Name<'a> = (&'a str, &'a str, Option<&'a str>);

fn name<'a>(
    exchange: &'a ShortString,
    key: &'a ShortString,
    properties: &'a BasicProperties,
) -> Name<'a> {
    (exchange.as_str(), key.as_str(), properties.message_id().as_ref().map(ShortString::as_str))
}

enum Answer {
    /// lapin attaches each return to the next confirm, which may be another message's.
    Confirm {
        acknowledged: bool,
        with_return: bool,
    },
    None(String),
}

impl Answer {
    fn is_confirm(&self) -> bool {
        matches!(self, Self::Confirm { .. })
    }
}

fn judge<'a>(
    names: impl Iterator<Item = Name<'a>>,
    answers: &[Answer],
    returns: &HashMap<Name<'a>, String>,
) -> Vec<Fate> {
    let complete = answers.iter().all(Answer::is_confirm);
    let fate = |(name, answer): (Name<'a>, &Answer)| match (returns.get(&name), answer) {
        (Some(reason), _) => Fate::Refused(reason.clone()),
        (None, Answer::None(reason)) => Fate::Unknown(reason.clone()),
        (None, Answer::Confirm { acknowledged: false, .. }) => Fate::Nacked,
        // Its own return may have been waiting for a confirm that never came.
        (None, Answer::Confirm { with_return: true, .. }) if !complete => {
            Fate::Unknown("the channel ended before every return was known".into())
        }
        (None, Answer::Confirm { .. }) => Fate::Sent,
    };
    names.zip(answers).map(fate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(id: &str) -> Name<'_> {
        ("x", "key", Some(id))
    }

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
    fn a_return_counts_against_its_own_message_whichever_confirm_carries_it() {
        let ack = |with_return| Answer::Confirm { acknowledged: true, with_return };
        let returns = HashMap::from([(named("b"), "no route".to_owned())]);
        let names = || ["a", "b", "c"].map(named).into_iter();

        let fates = judge(names(), &[ack(true), ack(false), ack(false)], &returns);
        assert!(matches!(fates[..], [Fate::Sent, Fate::Refused(_), Fate::Sent]));

        let fates = judge(names(), &[ack(true), Answer::None("lost".into()), ack(false)], &returns);
        assert!(matches!(fates[..], [Fate::Unknown(_), Fate::Refused(_), Fate::Sent]));
    }
}
