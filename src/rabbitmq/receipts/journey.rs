//! The whole journey of a forwarded message, and an operator's say in it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::admin::{By, Filter, GroupState, MessageInfo, Status};
use crate::limits::check_count;
use crate::rabbitmq::link::Link;
use crate::rabbitmq::shared::Shared;
use crate::store::bridge::{Forwarded, State, TopicGroup};

/// A change waits a moment for a message that is locked or being published.
const ATTEMPTS: u32 = 5;
/// And some seconds where a receipt has outrun the settle of its publish, which is sure to follow.
const ATTEMPTS_AFTER_RECEIPT: u32 = 20;
/// Times the number of attempts so far.
const PAUSE: Duration = Duration::from_millis(40);

/// A topic that is being forwarded. Dropping this stops nothing.
#[derive(Clone, Debug)]
pub struct Forwarder {
    shared: Arc<Shared>,
    topic_group: TopicGroup,
    link: Arc<Link>,
}

/// How far a forwarded message has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JourneyStatus {
    /// It is to be published. It stays so while the broker is down, or its queue is full.
    Waiting,
    /// The broker returned or refused it, and it will be tried again.
    SendFailed,
    /// The broker confirmed it. Without receipts this is the end.
    Sent,
    /// A consumer reported it done, and none has given up on it.
    Consumed,
    /// It could not be sent, the broker or a consumer gave up on it, or no receipt came. It is a dead
    /// letter of the forwarding group.
    Dead,
    /// An operator ended it.
    Closed,
}

/// The sender's record of a forwarded message.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Journey {
    /// The message itself.
    pub message: MessageInfo,
    /// How far it has come.
    pub status: JourneyStatus,
    /// Why it waits, failed, died or was closed.
    pub reason: Option<String>,
    /// Retries that the broker's refusals have used.
    pub retry_count: u32,
    /// When it is next published, unless it has been.
    #[serde(with = "humantime_serde")]
    pub next_attempt_at: Option<SystemTime>,
    /// When the broker first confirmed it, since any manual resend.
    #[serde(with = "humantime_serde")]
    pub confirmed_at: Option<SystemTime>,
    /// When the consumer finished it, by the consumer's clock.
    #[serde(with = "humantime_serde")]
    pub consumed_at: Option<SystemTime>,
    /// The resend number, which each manual resend raises.
    pub resends: u32,
    /// Publishes for want of a receipt, since any manual resend.
    pub republishes: u32,
}

impl From<State> for JourneyStatus {
    fn from(state: State) -> Self {
        match state {
            State::Waiting => Self::Waiting,
            State::Sent => Self::Sent,
            State::Consumed => Self::Consumed,
            State::Dead => Self::Dead,
            State::Closed => Self::Closed,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Resend,
    Close,
}

/// What both tables say of one message.
struct Found {
    message: MessageInfo,
    state: GroupState,
    record: Option<Forwarded>,
}

impl Found {
    fn status(&self) -> JourneyStatus {
        let unfinished = matches!(self.state.status, Status::Pending | Status::Running);
        // A resend through the admin tools changes the journey only once it is published.
        let record = self.record.as_ref().filter(|record| !(unfinished && record.has_ended()));
        match (self.state.status, record.map(|record| record.state)) {
            (_, Some(State::Consumed)) => JourneyStatus::Consumed,
            (Status::Dead, _) => JourneyStatus::Dead,
            (Status::Closed, _) => JourneyStatus::Closed,
            (_, Some(state @ (State::Dead | State::Closed))) => state.into(),
            (Status::Done, _) => JourneyStatus::Sent,
            _ if self.state.retry_count > 0 => JourneyStatus::SendFailed,
            _ => JourneyStatus::Waiting,
        }
    }

    fn attempts_allowed(&self) -> u32 {
        match self.record.as_ref().map(|record| record.state) {
            Some(State::Dead) if self.status() == JourneyStatus::Dead => ATTEMPTS_AFTER_RECEIPT,
            _ => ATTEMPTS,
        }
    }

    fn refuse(&self, action: Action) -> Error {
        let verb = if action == Action::Close { "close" } else { "resend" };
        let state = match self.status() {
            JourneyStatus::Consumed => "consumed",
            JourneyStatus::Closed if action == Action::Close => "closed",
            JourneyStatus::Sent if self.record.is_none() => "sent",
            _ if self.state.status == Status::Pending => "waiting to be published",
            _ => "being published",
        };
        Error::Refused(format!("cannot {verb} message {}: it is {state}", self.message.id))
    }
}

impl Forwarder {
    pub(crate) fn new(shared: Arc<Shared>, topic_group: TopicGroup, link: Arc<Link>) -> Self {
        Self { shared, topic_group, link }
    }

    /// The journey of the message with this id. `None` if it is of another topic, or purged.
    pub async fn journey(&self, id: u64) -> Result<Option<Journey>, Error> {
        let Some(found) = self.find(id).await? else { return Ok(None) };
        let status = found.status();
        let Found { message, state, record } = found;
        let unsent = matches!(status, JourneyStatus::Waiting | JourneyStatus::SendFailed);
        let failure = state.failures.first().map(|failure| failure.error.clone());
        let reason = match (status, state.status) {
            (JourneyStatus::Sent | JourneyStatus::Consumed, _) => None,
            // An older failure is from before a resend, or from an outage that is over.
            (JourneyStatus::Waiting, _) => {
                self.shared.publisher().link.problem().or_else(|| self.link.problem())
            }
            (JourneyStatus::SendFailed, _) | (_, Status::Closed) => failure,
            _ => record.as_ref().and_then(|record| record.reason.clone()).or(failure),
        };
        let settled_at = (state.status == Status::Done).then_some(state.updated_at);
        Ok(Some(Journey {
            message,
            status,
            reason,
            retry_count: state.retry_count,
            next_attempt_at: unsent.then_some(state.execute_at),
            confirmed_at: record.as_ref().map_or(settled_at, |record| record.confirmed_at),
            consumed_at: record.as_ref().and_then(|record| record.consumed_at),
            resends: record.as_ref().map_or(0, |record| record.resend),
            republishes: record.as_ref().map_or(0, |record| record.republished),
        }))
    }

    /// The ids of up to `limit` journeys that died after their confirm, above `after` and lowest
    /// first. The limit is 1 to 1,000.
    ///
    /// The admin tools list these too, with those that died before it, as the group's dead letters.
    pub async fn dead(&self, after: u64, limit: usize) -> Result<Vec<u64>, Error> {
        check_count("the limit", limit, 1..=1000)?;
        Ok(self.shared.store.dead_journeys(&self.topic_group, after, limit).await?)
    }

    /// Publishes a message again now, under a higher resend number, which revives it if it is dead at
    /// the consumer. It is audited.
    ///
    /// It is an [`Error::Refused`] if the message is consumed, or is on its way to the broker anyway.
    pub async fn resend(&self, id: u64, by: &By) -> Result<(), Error> {
        self.change(Action::Resend, id, by).await
    }

    /// Stops publishing a message and waiting for its receipt. It is audited.
    ///
    /// It does not call back what the broker has. It is an [`Error::Refused`] if the message is consumed,
    /// closed or being published.
    pub async fn close(&self, id: u64, by: &By) -> Result<(), Error> {
        self.change(Action::Close, id, by).await
    }

    /// Returns whether the message was in a state that allows the change.
    async fn attempt(&self, action: Action, found: &Found, by: &By) -> Result<bool, Error> {
        let (id, store, admin) = (found.message.id, &self.shared.store, self.shared.queue.admin());
        let which = Filter::from(id).group(&self.topic_group.group);
        let change = match (action, &found.record, found.state.status) {
            (Action::Resend, Some(_), _) => {
                return Ok(store.resend_journey(&self.topic_group, id, by).await?);
            }
            (Action::Close, Some(_), Status::Done) => {
                return Ok(store.close_journey(&self.topic_group, id, by).await?);
            }
            (Action::Resend, None, Status::Done) => admin.replay(which, by),
            (Action::Resend, None, _) => admin.resend(which, by),
            (Action::Close, ..) => admin.close(which, by),
        };
        match change.await {
            Err(Error::Refused(_)) => Ok(false),
            result => result.map(|_| true),
        }
    }

    async fn change(&self, action: Action, id: u64, by: &By) -> Result<(), Error> {
        by.check()?;
        let mut attempts = 1;
        loop {
            let unknown = || {
                Error::NotFound(format!("topic {:?} has no message {id}", self.topic_group.topic))
            };
            let found = self.find(id).await?.ok_or_else(unknown)?;
            let consumed = found.status() == JourneyStatus::Consumed;
            if !consumed && self.attempt(action, &found, by).await? {
                return Ok(());
            }
            if consumed || attempts >= found.attempts_allowed() {
                return Err(found.refuse(action));
            }
            tokio::time::sleep(PAUSE * attempts).await;
            attempts += 1;
        }
    }

    async fn find(&self, id: u64) -> Result<Option<Found>, Error> {
        let message = self.shared.queue.admin().message(id).await?;
        let Some(message) = message.filter(|message| message.topic == self.topic_group.topic)
        else {
            return Ok(None);
        };
        let ours = |state: &&GroupState| {
            state.group.as_ref().is_none_or(|name| *name == self.topic_group.group)
        };
        let Some(state) = message.groups.iter().find(ours).cloned() else { return Ok(None) };
        Ok(Some(Found {
            message,
            state,
            record: self.shared.store.forwarded(&self.topic_group, id).await?,
        }))
    }
}
