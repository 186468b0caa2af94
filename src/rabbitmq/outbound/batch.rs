//! Publishing one subscription's batches, and telling the broker's trouble from a message's own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::backpressure::{Backpressure, Route};
use super::confirm::{self, Fate, Session};
use super::mend;
use super::wire::Publication;
use crate::Failure;
use crate::rabbitmq::link::Link;
use crate::rabbitmq::shared::Shared;

/// The least that a message waits before it meets the broker's trouble again.
const POSTPONEMENT: Duration = Duration::from_secs(1);
/// In trouble a batch is held this long for each of its messages. That keeps a large backlog from
/// going round and round in the database, and leaves a small one pending, where it can be closed.
const HOLD: Duration = Duration::from_millis(10);
/// And as long again for each of these, since the binary log repeats the payload in every round.
const HOLD_BYTES: usize = 256;
const LONGEST_HOLD: Duration = Duration::from_secs(45);
/// For a batch that may stand ahead of messages on routes that work.
const SHORT_HOLD: Duration = Duration::from_millis(500);
/// The longest that a confirmed message waits to be settled while the rest of its batch is held.
const UNSETTLED: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);
/// A refusal shows in health until this long after the next try is due.
const SHOWN_AFTER_PAUSE: Duration = Duration::from_secs(3);
/// Returns show until a message is routed, or for as long as the first retry takes by default.
const RETURNS_SHOWN: Duration = Duration::from_secs(65);
/// With many routes, fewer returns in a row than this may well be the messages' own fault.
const RETURNS_IN_A_ROW: usize = 10;

type Outcome = Result<(), Failure>;

/// Whether the messages of a subscription all have the same exchange and routing key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Routes {
    One,
    Many,
}

pub(crate) struct BatchPublisher {
    shared: Arc<Shared>,
    /// Shows the trouble of its routes. The connection has a link of its own.
    pub(crate) link: Arc<Link>,
    routes: Routes,
    longest_hold: Duration,
    backpressure: Mutex<Backpressure>,
    has_routed: AtomicBool,
    returns_in_a_row: AtomicUsize,
}

impl BatchPublisher {
    /// `timeout` is the subscription's. Holding a batch past it would use a retry.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        name: String,
        routes: Routes,
        timeout: Duration,
    ) -> Self {
        let link = Arc::new(Link::new(name));
        link.up();
        let (backpressure, has_routed, returns_in_a_row) = Default::default();
        let (shared, longest_hold) = (shared.clone(), LONGEST_HOLD.min(timeout / 4));
        Self { shared, link, routes, longest_hold, backpressure, has_routed, returns_in_a_row }
    }

    fn hold(&self, sizes: impl Iterator<Item = usize>) -> Duration {
        let weight: usize = sizes.map(|bytes| 1 + bytes / HOLD_BYTES).sum();
        (HOLD * u32::try_from(weight).unwrap_or(u32::MAX)).min(self.longest_hold)
    }

    /// The session, or why there is none for a batch of messages of these sizes.
    pub(super) async fn session(&self, sizes: Vec<usize>) -> Result<Arc<Session>, Failure> {
        let hold = self.hold(sizes.into_iter());
        self.shared.publisher().session(hold, self.longest_hold).await.map_err(postpone)
    }

    /// For messages that need nothing done between the connection's check and their publish.
    pub(crate) async fn send(&self, prepared: Vec<Result<Publication, Failure>>) -> Vec<Outcome> {
        match self.session(prepared.iter().flatten().map(|each| each.body.len()).collect()).await {
            Ok(session) => self.publish(&session, &prepared).await,
            Err(failure) => vec![Err(failure); prepared.len()],
        }
    }

    /// Publishes those that could be prepared, as fast as the broker takes them, and gives each its
    /// outcome.
    pub(super) async fn publish(
        &self,
        session: &Session,
        prepared: &[Result<Publication, Failure>],
    ) -> Vec<Outcome> {
        let (mut outcomes, mut waiting) = (Vec::new(), Vec::new());
        for (index, each) in prepared.iter().enumerate() {
            outcomes.push(each.as_ref().map(drop).map_err(Failure::clone));
            waiting.extend(each.iter().map(|each| (Route::of(each), (index, each))));
        }
        let hold = match self.routes {
            Routes::One => self.hold(prepared.iter().flatten().map(|each| each.body.len())),
            Routes::Many => Duration::ZERO,
        };
        let mut deadline = Instant::now() + hold.max(SHORT_HOLD).min(self.longest_hold);
        let mut refusals = HashMap::new();
        while !waiting.is_empty() {
            let turn = self.backpressure.lock().admit(&mut waiting, Instant::now());
            let batch: Vec<&Publication> =
                turn.messages.iter().map(|(_, (_, each))| *each).collect();
            let (mut accepted, mut refused) = (Vec::new(), Vec::new());
            for (&message, fate) in turn.messages.iter().zip(self.attempt(session, &batch).await) {
                let (route, (index, _)) = message;
                match fate {
                    Fate::Sent => accepted.push(route),
                    Fate::Blocked(reason) | Fate::NoExchange(reason) => {
                        refused.push(route);
                        refusals.insert(route, reason);
                        // At the back, so that no one message takes all the duplicates.
                        waiting.push(message);
                    }
                    Fate::Returned(reason) | Fate::Refused(reason) => {
                        outcomes[index] = Err(reason.into())
                    }
                    Fate::Unknown(reason) => {
                        let reason = self.shared.publisher().link.problem().unwrap_or(reason);
                        (outcomes[index], deadline) = (Err(postpone(reason)), Instant::now());
                    }
                }
            }
            let now = Instant::now();
            self.backpressure.lock().record(&turn, &accepted, &refused, now);
            if let Some((route, reason)) = refused.last().map(|route| (route, &refusals[route])) {
                let pause = self.backpressure.lock().pause_left(*route, now);
                self.link.down_for(reason.clone(), pause + SHOWN_AFTER_PAUSE);
            }
            if !accepted.is_empty() {
                deadline = deadline.min(now + UNSETTLED);
            }
            if now >= deadline || self.shared.stop.is_cancelled() {
                break;
            }
            if batch.is_empty() {
                sleep(POLL).await;
            }
        }
        for (route, (index, _)) in waiting {
            let pause = self.backpressure.lock().pause_left(route, Instant::now());
            let reason = refusals.get(&route).cloned().or_else(|| self.link.problem());
            let reason = reason.unwrap_or("the broker has refused messages on its route".into());
            outcomes[index] = Err(Failure::held_up(pause.max(POSTPONEMENT), reason));
        }
        outcomes
    }

    /// Publishes once, and again those whose route the topology can put back.
    async fn attempt(&self, session: &Session, batch: &[&Publication]) -> Vec<Fate> {
        if batch.is_empty() {
            return Vec::new();
        }
        let mut fates = confirm::publish(session, batch).await;
        mend::routes(&self.shared, session, batch, &mut fates).await;
        batch.iter().zip(&mut fates).for_each(|(each, fate)| self.judge_routing(each, fate));
        fates
    }

    /// A return may be the message's fault, or come from a binding that is gone.
    fn judge_routing(&self, publication: &Publication, fate: &mut Fate) {
        let one_route = self.routes == Routes::One;
        let telling = if one_route { 1 } else { RETURNS_IN_A_ROW };
        match fate {
            Fate::Sent => {
                self.has_routed.store(true, Relaxed);
                if self.returns_in_a_row.swap(0, Relaxed) >= telling {
                    self.link.up();
                }
            }
            // The same key has worked, and nothing else of the message decides its route.
            Fate::Returned(reason)
                if one_route
                    && self.has_routed.load(Relaxed)
                    && self.shared.broker.topology.declares(publication.exchange.as_str()) =>
            {
                *fate = Fate::Blocked(std::mem::take(reason));
            }
            Fate::Returned(reason)
                if self.returns_in_a_row.fetch_add(1, Relaxed) + 1 >= telling =>
            {
                self.link.down_for(reason.clone(), RETURNS_SHOWN);
            }
            _ => {}
        }
    }
}

/// For a fault that is not the message's, so it uses no retry.
pub(super) fn postpone(reason: String) -> Failure {
    Failure::held_up(POSTPONEMENT, reason)
}
