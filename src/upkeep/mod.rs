//! Background work that keeps the queue sound: the heartbeat, the stuck-message reset and the purge.

mod heartbeat;
mod purge;
mod report;
mod stuck;

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::consume::Subscriptions;

/// Runs a queue's loops until `shutdown` is cancelled or the queue is dropped with no subscription.
pub(crate) fn run(
    subscriptions: &Arc<Subscriptions>,
    shutdown: CancellationToken,
) -> impl Future<Output = ()> + use<> {
    let instance = subscriptions.instance.clone();
    let mut consuming = subscriptions.consuming();
    let subscriptions = Arc::downgrade(subscriptions);
    async move {
        let mut loops = JoinSet::new();
        loops.spawn(purge::run(instance.clone()));
        tokio::select! {
            _ = consuming.wait_for(|consuming| *consuming) => {}
            () = shutdown.cancelled() => {}
        }
        let Some(subscriptions) = subscriptions.upgrade() else {
            return;
        };
        let consumed = *consuming.borrow();
        if consumed {
            let contact = Arc::new(heartbeat::Contact::default());
            loops.spawn(heartbeat::run(subscriptions.clone(), contact.clone()));
            loops.spawn(report::run(subscriptions.clone()));
            loops.spawn(stuck::run(subscriptions.clone(), contact));
            loops.spawn(instance.clone().scan());
            loops.spawn(instance.clone().settle());
        }

        shutdown.cancelled().await;
        subscriptions.end_all().await;
        let clean = instance.tokens.is_empty();
        loops.shutdown().await;
        instance.close();
        // With claims left, the heartbeat runs out instead: their handlers may still be at work.
        if consumed && clean {
            let _ = report::flush(&instance).await;
            let _ = instance.store.retire(instance.id).await;
        }
        instance.store.disconnect().await;
    }
}
