//! Publishing a batch, and finding out what became of each message.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use lapin::options::BasicPublishOptions;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError, basic};
use lapin::types::ShortString;
use lapin::{BasicProperties, Confirmation, ErrorKind};
use tokio::time::{Instant, timeout_at};

use super::broker::PATIENCE;
use super::publisher::Session;

/// The bytes of a header frame besides the properties.
const FRAME_OVERHEAD: usize = 20;
/// Leaves room within the handler's timeout, which would use up a retry.
const LONGEST_SEARCH: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Publication {
    pub(super) exchange: ShortString,
    pub(super) routing_key: ShortString,
    pub(super) properties: BasicProperties,
    pub(super) body: Vec<u8>,
}

#[derive(Clone, Debug)]
pub(super) enum Fate {
    /// Confirmed, and not returned.
    Sent,
    /// The broker would not take this message.
    Refused(String),
    /// The broker may or may not have it.
    Unknown(String),
}

/// The properties as they go on the wire.
pub(super) fn encode(properties: &BasicProperties) -> Option<Vec<u8>> {
    Some(basic::gen_properties(properties)(Vec::new().into()).ok()?.write)
}

pub(super) async fn publish(session: &Session, all: &[&Publication]) -> Vec<Fate> {
    // Properties that do not fit in one frame would close the connection.
    let frame = session.connection.configuration().frame_max() as usize;
    let fits = |publication: &&Publication| {
        encode(&publication.properties).is_some_and(|bytes| bytes.len() + FRAME_OVERHEAD <= frame)
    };
    let mut fates =
        vec![
            Fate::Refused(format!("the headers do not fit in a frame of {frame} bytes"));
            all.len()
        ];
    let (places, batch): (Vec<usize>, Vec<&Publication>) =
        all.iter().copied().enumerate().filter(|(_, publication)| fits(publication)).unzip();

    let (mut found, closed) = attempt(session, &batch).await;
    if closed.is_some() {
        find_culprits(session, &batch, &mut found).await;
    }
    for (place, fate) in places.into_iter().zip(found) {
        fates[place] = fate;
    }
    fates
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
    let deadline = Instant::now() + PATIENCE;
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let confirms = batch.iter().map(|Publication { exchange, routing_key, properties, body }| {
        let publish = channel.basic_publish(
            exchange.clone(),
            routing_key.clone(),
            options,
            body,
            properties.clone(),
        );
        timeout_at(deadline, async { publish.await?.await })
    });
    let confirms: Vec<_> = confirms.collect();

    let (mut answers, mut returns, mut closed) = (Vec::new(), HashMap::new(), None);
    for confirm in join_all(confirms).await {
        answers.push(match confirm {
            Ok(Ok(confirmation)) => {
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
                    returns.insert(
                        name(&returned.exchange, &returned.routing_key, &returned.properties),
                        reason,
                    );
                }
                answer
            }
            Ok(Err(error)) => {
                if let ErrorKind::ProtocolError(error) = error.kind()
                    && let AMQPErrorKind::Soft(kind) = error.kind()
                {
                    closed = Some((kind.clone(), error.get_message().to_string()));
                }
                Answer::None(format!("the broker gave no confirm: {error}"))
            }
            Err(_) => Answer::None(format!("the broker gave no confirm in {PATIENCE:?}")),
        });
    }
    if answers.iter().all(Answer::is_confirm) {
        session.give_back(channel);
    }
    let names = batch.iter().map(|each| name(&each.exchange, &each.routing_key, &each.properties));
    (judge(names, &answers, &returns), closed)
}

/// What a return is matched by. Messages that share it share the return, which loses none.
type Name = (ShortString, ShortString, Option<ShortString>);

fn name(exchange: &ShortString, routing_key: &ShortString, properties: &BasicProperties) -> Name {
    (exchange.clone(), routing_key.clone(), properties.message_id().clone())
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

fn judge(
    names: impl Iterator<Item = Name>,
    answers: &[Answer],
    returns: &HashMap<Name, String>,
) -> Vec<Fate> {
    let complete = answers.iter().all(Answer::is_confirm);
    let fate = |(name, answer): (Name, &Answer)| match (returns.get(&name), answer) {
        (Some(reason), _) => Fate::Refused(reason.clone()),
        (None, Answer::None(reason)) => Fate::Unknown(reason.clone()),
        (None, Answer::Confirm { acknowledged: false, .. }) => {
            Fate::Refused("the broker refused it with a nack: a queue is full or has failed".into())
        }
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

    fn named(id: &str) -> Name {
        ("x".into(), "key".into(), Some(id.into()))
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
