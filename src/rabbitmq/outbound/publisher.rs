//! The connection that publishes. It consumes nothing, because an alarm stops all its writes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::Event;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::confirm::{self, Fate, Session};
use super::wire::Publication;
use crate::rabbitmq::connection::broker::{self, Broker};
use crate::rabbitmq::connection::returns::Returns;
use crate::rabbitmq::link::Link;
use crate::runner::{Runner, Task};

/// How long a batch waits for the first attempt to connect.
const FIRST_HOLD: Duration = Duration::from_secs(5);
/// lapin has no event for some of the ways in which a connection ends.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// Keeps a stream of unroutable messages from becoming a stream of declarations.
const DECLARE_GAP: Duration = Duration::from_millis(200);
const REBIND_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Publisher {
    pub(crate) link: Arc<Link>,
    session: Mutex<Option<Arc<Session>>>,
    /// When the topology was last declared again, and how that went.
    declared: tokio::sync::Mutex<Option<(Instant, Result<(), String>)>>,
}

impl Publisher {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self { link, session: Mutex::default(), declared: Default::default() }
    }

    pub(crate) async fn close(&self) {
        let session = self.session.lock().take();
        if let Some(session) = session {
            broker::close(&session.connection).await;
        }
    }

    /// Offers the connection to batches until it is lost, and returns why it was.
    async fn watch(&self, session: Arc<Session>) -> String {
        let mut events = Box::pin(session.connection.events_listener());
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
        *self.session.lock() = None;
        format!("the connection to the broker was lost{cause}")
    }

    fn working(&self) -> Result<Arc<Session>, String> {
        match (self.link.problem(), self.session.lock().clone()) {
            (None, Some(session)) => Ok(session),
            (problem, _) => Err(problem.unwrap_or("the broker is not connected".into())),
        }
    }

    /// The session, or why there is still none after `hold`. The first attempt to connect may take
    /// longer, up to `longest`.
    pub(super) async fn session(
        &self,
        hold: Duration,
        longest: Duration,
    ) -> Result<Arc<Session>, String> {
        self.link
            .recovery(if self.link.is_starting() { FIRST_HOLD.min(longest) } else { hold })
            .await;
        self.working()
    }

    /// Declares the topology again. Calls that wait together share one declaration.
    pub(super) async fn declare(&self, broker: &Broker, session: &Session) -> Result<(), String> {
        let asked = Instant::now();
        let mut last = self.declared.lock().await;
        match &*last {
            Some((began, result)) if *began > asked => return result.clone(),
            Some((began, _)) => sleep_until(*began + DECLARE_GAP).await,
            None => {}
        }
        last.insert((Instant::now(), broker.declare(&session.connection).await)).1.clone()
    }

    /// Whether the broker answers a publish. A refusal is an answer too.
    pub(crate) async fn is_answered(&self, probe: &Publication) -> bool {
        let Ok(session) = self.working() else { return false };
        !matches!(confirm::publish(&session, &[probe]).await[..], [Fate::Unknown(_)])
    }
}

/// Keeps the connection open. A round lasts as long as one connection.
pub(crate) struct Connect {
    pub(crate) broker: Arc<Broker>,
    /// The connection's name in the broker's tools.
    pub(crate) name: String,
    pub(crate) publisher: Arc<Publisher>,
    pub(crate) runner: Arc<Runner>,
}

impl Task for Connect {
    /// The broker's trouble is the link's to report, and is no fault of the loop.
    type Error = Infallible;

    async fn run_once(&mut self) -> Result<(), Infallible> {
        let returns = Arc::<Returns>::default();
        let problem = match self.broker.connect_with(&self.name, returns.clone()).await {
            Ok(connection) => {
                self.runner.succeeded();
                self.publisher.watch(Arc::new(Session::new(connection, returns))).await
            }
            Err(problem) => problem,
        };
        self.publisher.link.down(problem);
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(self.publisher.link.backoff()).await;
    }
}

/// Declares the topology at intervals. A deleted exchange takes its bindings along, and the broker
/// tells neither the consumers of those queues, nor a publisher whose messages reach some other queue.
pub(crate) struct Rebind {
    broker: Arc<Broker>,
    publisher: Arc<Publisher>,
    link: Arc<Link>,
}

impl Rebind {
    pub(crate) fn new(broker: &Arc<Broker>, publisher: &Arc<Publisher>, link: Arc<Link>) -> Self {
        link.up();
        Self { broker: broker.clone(), publisher: publisher.clone(), link }
    }
}

impl Task for Rebind {
    type Error = Infallible;

    async fn run_once(&mut self) -> Result<(), Infallible> {
        // A new connection declares it anyway.
        let declared = match self.publisher.working() {
            Ok(session) => self.publisher.declare(&self.broker, &session).await,
            Err(_) => Ok(()),
        };
        match declared {
            Err(problem) if self.publisher.working().is_ok() => self.link.down(problem),
            _ => self.link.up(),
        }
        Ok(())
    }

    async fn wait(&mut self) {
        sleep(if self.link.problem().is_some() { self.link.backoff() } else { REBIND_INTERVAL })
            .await;
    }
}
