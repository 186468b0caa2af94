//! Putting back a route that the topology has and the broker has lost, and publishing again.

use std::collections::BTreeSet;

use super::confirm::{self, Fate, Session};
use super::wire::Publication;
use crate::rabbitmq::shared::Shared;

/// Replaces the `fates` of those in the batch that found no route and get another try.
pub(super) async fn routes(
    shared: &Shared,
    session: &Session,
    batch: &[&Publication],
    fates: &mut [Fate],
) {
    let (broker, topology) = (&shared.broker, &shared.broker.topology);
    let undeclared = places(batch, fates, |each, fate| {
        matches!(fate, Fate::Returned(_) | Fate::NoExchange(_))
            && topology.could_route(each.exchange.as_str(), each.routing_key.as_str())
    });
    if undeclared.is_empty() {
        return;
    }
    let declared = shared.publisher().declare(broker, session).await;
    publish_again(session, batch, fates, undeclared, declared).await;

    // These bindings have just been declared and still route nothing, so removing them loses nothing.
    let mut idle = BTreeSet::new();
    let unbound = places(batch, fates, |each, fate| {
        let bindings = topology.bindings_for(each.exchange.as_str(), each.routing_key.as_str());
        let bindings = Vec::from_iter(bindings.filter(|_| matches!(fate, Fate::Returned(_))));
        idle.extend(&bindings);
        !bindings.is_empty()
    });
    if !unbound.is_empty() {
        let bound = broker.bind_anew(&session.connection, idle).await;
        publish_again(session, batch, fates, unbound, bound).await;
    }
}

fn places<'a>(
    batch: &[&'a Publication],
    fates: &[Fate],
    mut wanted: impl FnMut(&'a Publication, &Fate) -> bool,
) -> Vec<usize> {
    (0..batch.len().min(fates.len())).filter(|&at| wanted(batch[at], &fates[at])).collect()
}

async fn publish_again(
    session: &Session,
    batch: &[&Publication],
    fates: &mut [Fate],
    places: Vec<usize>,
    mended: Result<(), String>,
) {
    let again = Vec::from_iter(places.iter().map(|&at| batch[at]));
    let found = match mended {
        Ok(()) => confirm::publish(session, &again).await,
        Err(problem) => vec![Fate::Blocked(problem); again.len()],
    };
    places.into_iter().zip(found).for_each(|(at, fate)| fates[at] = fate);
}
