//! Keeping a queue's order by having its feeds take turns.
//!
//! A row of the database names the active feed and fences its commits. That alone is not enough: a
//! feed that has lost its turn still holds the oldest deliveries until the broker drops it. So the
//! next feed also waits until the queue has no consumer.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use lapin::options::QueueDeclareOptions;
use lapin::types::ShortString;
use lapin::{Channel, Connection};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use crate::failure::describe;
use crate::rabbitmq::connection::broker::ask;
use crate::rabbitmq::link::Link;
use crate::rabbitmq::shared::Shared;
use crate::store;
use crate::store::bridge::{ActiveFeed, FeedRow, FeedWrites};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const STANDBY_INTERVAL: Duration = Duration::from_millis(250);
/// A feed that has not renewed its turn for this long may be replaced.
const SILENCE: Duration = Duration::from_secs(4);
/// Shorter than [`SILENCE`], so that no standby can find the row silent and the queue unconsumed
/// while a feed is about to subscribe.
const TIME_TO_SUBSCRIBE: Duration = Duration::from_secs(3);
/// RabbitMQ drops a connection that has been silent for two heartbeats, and checks once in each.
const HEARTBEATS_TO_DROP: u32 = 3;
/// RabbitMQ's default, which stands in where heartbeats are off.
const DEFAULT_HEARTBEAT_SECONDS: u16 = 60;
const SHARED: &str =
    "the queue has other consumers than this database's feeds, so its order is not kept";

pub(crate) struct Turn {
    shared: Arc<Shared>,
    queue: String,
    row: FeedRow,
    state: Mutex<State>,
}

struct State {
    /// Of the last turn that this feed took, or tried to.
    token: u64,
    /// The row, and since when it has been so. No other clock is trusted.
    seen: Option<(ActiveFeed, Instant)>,
}

/// How long a feed stays subscribed without reaching the database. It is as long as a frozen one does.
fn patience(heartbeat_seconds: u16) -> Duration {
    let seconds =
        if heartbeat_seconds == 0 { DEFAULT_HEARTBEAT_SECONDS } else { heartbeat_seconds };
    Duration::from_secs(seconds.into()) * HEARTBEATS_TO_DROP
}

/// After this much silence, a consumer of the queue cannot be the feed in this row. At worst that
/// feed lost the database, and froze just as its patience ran out.
fn longest_stay(last: ActiveFeed) -> Duration {
    if last.token == 0 { SILENCE } else { SILENCE + 2 * patience(last.heartbeat_seconds) }
}

fn failed(error: store::Error) -> String {
    format!("cannot take turns with other feeds: {}", describe(&error))
}

impl Turn {
    pub(super) fn new(shared: Arc<Shared>, queue: &str, topic: &str) -> Self {
        let row = FeedRow::new(&shared.store, &shared.name, queue, topic);
        let state = Mutex::new(State { token: 0, seen: None });
        Self { shared, queue: queue.to_owned(), row, state }
    }

    /// Stands by until it is this feed's turn. `ready` is asked just before the turn is taken. The
    /// caller must subscribe at once.
    pub(super) async fn take<Ready: Future<Output = Result<(), String>>>(
        &self,
        connection: &Connection,
        channel: &Channel,
        link: &Link,
        ready: impl Fn() -> Ready,
    ) -> Result<(), String> {
        let heartbeat = connection.configuration().heartbeat();
        while channel.status().connected() {
            if let Some(last) = self.vacancy(channel, link).await? {
                ready().await?;
                let (token, began) = (uuid::Uuid::new_v4().as_u64_pair().1, Instant::now());
                self.state.lock().token = token;
                let take = self.row.take(&self.shared.store, last, token, heartbeat);
                if take.await.map_err(failed)? {
                    if began.elapsed() > TIME_TO_SUBSCRIBE {
                        return Err("the database took too long to give this feed its turn".into());
                    }
                    return Ok(());
                }
            }
            sleep(STANDBY_INTERVAL).await;
        }
        Err("the connection to the broker was lost".into())
    }

    /// The row, if the turn may be taken.
    async fn vacancy(&self, channel: &Channel, link: &Link) -> Result<Option<ActiveFeed>, String> {
        let asked = Instant::now();
        let last = self.row.read(&self.shared.store).await.map_err(failed)?;
        let (silence, ours) = {
            let mut state = self.state.lock();
            let unchanged = state.seen.filter(|(seen, _)| *seen == last);
            let (_, since) = *state.seen.insert(unchanged.unwrap_or((last, Instant::now())));
            (asked.saturating_duration_since(since), state.token == last.token)
        };
        if last.token != 0 && !ours && silence < SILENCE {
            link.up();
            return Ok(None);
        }
        if self.consumers(channel).await? == 0 || silence >= longest_stay(last) {
            return Ok(Some(last));
        }
        if silence >= SILENCE {
            link.down("the last feed has gone silent, and the broker has yet to drop it".into());
        }
        Ok(None)
    }

    async fn consumers(&self, channel: &Channel) -> Result<u32, String> {
        let (queue, passive) =
            (ShortString::truncated(&self.queue), QueueDeclareOptions::default().passive());
        let look = channel.queue_declare(queue, passive, Default::default());
        Ok(ask("cannot subscribe", look).await?.consumer_count())
    }

    /// Keeps the turn for as long as it can. Returns why the feed must then hang up.
    pub(super) async fn keep(&self, connection: &Connection, channel: &Channel) -> String {
        tokio::select! {
            problem = self.renew(connection) => problem,
            never = self.warn_of_other_consumers(channel) => match never {},
        }
    }

    async fn warn_of_other_consumers(&self, channel: &Channel) -> Infallible {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            let monitor = &self.shared.queue.instance().monitor;
            match self.consumers(channel).await {
                Ok(2..) => monitor.warn(&self.subject(), SHARED),
                _ => monitor.clear(&self.subject()),
            }
        }
    }

    fn subject(&self) -> String {
        format!("bridge {:?}, feed of {}", self.shared.name, self.queue)
    }

    async fn renew(&self, connection: &Connection) -> String {
        let (token, patience) = (self.token(), patience(connection.configuration().heartbeat()));
        let (mut renewed, mut cause) = (Instant::now(), String::new());
        loop {
            let began = Instant::now();
            let renew = async {
                sleep(RENEWAL_INTERVAL).await;
                self.row.renew(&self.shared.store, token).await
            };
            match timeout_at(renewed + patience, renew).await {
                Ok(Ok(true)) => (renewed, cause) = (began, String::new()),
                Ok(Ok(false)) => return "another feed has taken over".into(),
                Ok(Err(error)) => cause = format!(": {}", describe(&error)),
                Err(_) => return format!("cannot reach the database for {patience:?}{cause}"),
            }
        }
    }

    pub(super) async fn commit<W: FeedWrites>(&self, writes: &W) -> store::Result<W::Output> {
        self.row.commit(self.token(), writes).await
    }

    /// Ends the turn. If the broker has confirmed that the connection is `closed`, the next feed is
    /// told, which only spares it a wait.
    pub(super) async fn end(&self, closed: bool) {
        self.shared.queue.instance().monitor.clear(&self.subject());
        if closed {
            let release = self.row.release(&self.shared.store, self.token());
            let _ = timeout_at(Instant::now() + RENEWAL_INTERVAL, release).await;
        }
    }

    fn token(&self) -> u64 {
        self.state.lock().token
    }
}
