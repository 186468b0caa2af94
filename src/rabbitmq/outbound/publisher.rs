//! The connection that publishes. It consumes nothing, because an alarm stops all its writes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::{Connection, Event};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::confirm::{self, Fate, Session};
use super::wire::Publication;
use crate::Failure;
use crate::rabbitmq::connection::broker::{self, Broker};
use crate::rabbitmq::link::Link;

/// How long a message waits before it meets an absent broker again.
const POSTPONEMENT: Duration = Duration::from_secs(1);
const NACKED: &str = "the broker refused it with a nack: a queue is full or has failed";
/// In an outage a batch is held this long for each of its messages. That keeps a large backlog from
/// going round and round in the database, and leaves a small one pending, where it can be closed.
const HOLD: Duration = Duration::from_millis(10);
/// And as long again for each of these, since the binary log repeats the payload in every round.
const HOLD_BYTES: usize = 256;
const LONGEST_HOLD: Duration = Duration::from_secs(45);
/// How long a batch waits for the first attempt to connect.
const FIRST_HOLD: Duration = Duration::from_secs(5);
/// lapin has no event for some of the ways in which a connection ends.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Publisher {
    pub(crate) link: Arc<Link>,
    session: Mutex<Option<Arc<Session>>>,
}

impl Publisher {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self { link, session: Mutex::default() }
    }

    /// Keeps a connection open until `hang_up`.
    pub(crate) async fn run(&self, broker: &Broker, origin: &str, hang_up: &CancellationToken) {
        let name = format!("{origin} publisher");
        let stay_connected = async {
            loop {
                let problem = match broker.connect(&name).await {
                    Ok(connection) => self.watch(connection).await,
                    Err(problem) => problem,
                };
                *self.session.lock() = None;
                self.link.back_off(problem).await;
            }
        };
        hang_up.run_until_cancelled(stay_connected).await;
        let session = self.session.lock().take();
        if let Some(session) = session {
            broker::close(&session.connection).await;
        }
    }

    /// Offers the connection to batches until it is lost, and returns why it was.
    async fn watch(&self, connection: Connection) -> String {
        let mut events = Box::pin(connection.events_listener());
        let session = Arc::new(Session::new(connection));
        *self.session.lock() = Some(session.clone());
        let status = session.connection.status();
        let (mut alarm, mut cause) = (String::new(), String::new());
        while status.connected() {
            match status.blocked() {
                true => self.link.down(format!("the broker blocks publishers{alarm}")),
                false => self.link.up(),
            }
            match tokio::time::timeout(WATCH_INTERVAL, events.next()).await {
                Ok(Some(Event::ConnectionBlocked(reason))) => alarm = format!(": {reason}"),
                Ok(Some(Event::Error(error))) if !error.is_amqp_soft_error() => {
                    cause = format!(": {error}")
                }
                Ok(None) => break,
                _ => {}
            }
        }
        format!("the connection to the broker was lost{cause}")
    }

    /// The session, or why there is none for a batch of messages of these sizes.
    pub(crate) async fn session(&self, sizes: Vec<usize>) -> Result<Arc<Session>, Failure> {
        let weight: usize = sizes.iter().map(|bytes| 1 + bytes / HOLD_BYTES).sum();
        let hold = (HOLD * u32::try_from(weight).unwrap_or(u32::MAX)).min(LONGEST_HOLD);
        self.link.recovery(if self.link.is_starting() { FIRST_HOLD } else { hold }).await;
        match (self.link.problem(), self.session.lock().clone()) {
            (None, Some(session)) => Ok(session),
            (problem, _) => Err(postpone(problem.unwrap_or("the broker is not connected".into()))),
        }
    }

    /// Publishes those that could be prepared, and gives each its outcome.
    pub(crate) async fn publish(
        &self,
        session: &Session,
        prepared: Vec<Result<Publication, Failure>>,
    ) -> Vec<Result<(), Failure>> {
        let publications: Vec<&Publication> = prepared.iter().flatten().collect();
        let mut fates = confirm::publish(session, &publications).await.into_iter();
        let outcome =
            |prepared: Result<Publication, Failure>| match prepared.map(|_| fates.next())? {
                Some(Fate::Sent) => Ok(()),
                Some(Fate::Nacked) => Err(NACKED.into()),
                Some(Fate::Refused(reason)) => Err(reason.into()),
                Some(Fate::Unknown(reason)) => Err(postpone(self.link.problem().unwrap_or(reason))),
                None => Err(postpone("the broker gave no confirm".into())),
            };
        prepared.into_iter().map(outcome).collect()
    }

    /// Whether the broker answers a publish. A refusal is an answer too.
    pub(crate) async fn is_answered(&self, probe: &Publication) -> bool {
        let session = self.session.lock().clone().filter(|_| self.link.problem().is_none());
        let Some(session) = session else { return false };
        !matches!(confirm::publish(&session, &[probe]).await[..], [Fate::Unknown(_)])
    }

    /// For messages that need nothing done between the connection's check and their publish.
    pub(crate) async fn send(
        &self,
        prepared: Vec<Result<Publication, Failure>>,
    ) -> Vec<Result<(), Failure>> {
        let sizes = prepared.iter().map(|each| each.as_ref().map_or(0, |each| each.body.len()));
        match self.session(sizes.collect()).await {
            Ok(session) => self.publish(&session, prepared).await,
            Err(failure) => vec![Err(failure); prepared.len()],
        }
    }
}

/// For a fault that is not the message's, so it uses no retry.
pub(crate) fn postpone(reason: String) -> Failure {
    Failure::held_up(POSTPONEMENT, reason)
}
