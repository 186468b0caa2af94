//! Background work that keeps the queue sound: the heartbeat, the stuck-message reset and the purge.

mod backfill;
mod groups;
mod heartbeat;
mod liveness;
mod misplaced;
mod purge;
mod statistics;
mod stuck;
mod unconsumed;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::consume::Subscriptions;
use crate::instance::Instance;
use crate::runner::Task;

/// How long a shutdown waits for a heartbeat that is being written.
const LAST_BEAT: Duration = Duration::from_secs(1);

/// How often the slower loops come round.
fn pace(instance: &Instance) -> Duration {
    instance.config.heartbeat().min(Duration::from_secs(3))
}

fn repeat<T: Task>(
    instance: &Instance,
    name: &'static str,
    task: T,
) -> impl Future<Output = ()> + use<T> {
    let runner = instance.monitor.runner(name, "");
    async move { runner.run(task).await }
}

/// Runs a queue's loops until `shutdown` is cancelled or the queue is dropped with no subscription.
pub(crate) fn run(
    subscriptions: &Arc<Subscriptions>,
    shutdown: CancellationToken,
) -> impl Future<Output = ()> + use<> {
    let instance = subscriptions.instance.clone();
    let mut consuming = subscriptions.consuming();
    let subscriptions = Arc::downgrade(subscriptions);
    async move {
        // The queues that name its shards do the upkeep.
        if instance.store.spans_shards() {
            return;
        }
        let mut loops = JoinSet::new();
        loops.spawn(purge::run(instance.clone()));
        loops.spawn(backfill::run(instance.clone()));
        let unconsumed = unconsumed::Unconsumed::new(instance.clone());
        loops.spawn(repeat(&instance, "unconsumed topics", unconsumed));
        tokio::select! {
            _ = consuming.wait_for(|consuming| *consuming) => {}
            () = shutdown.cancelled() => {}
        }
        let Some(subscriptions) = subscriptions.upgrade() else {
            return;
        };
        let consumed = *consuming.borrow();
        let (mut beating, stop_beating) = (JoinSet::new(), CancellationToken::new());
        if consumed {
            let contact = Arc::new(heartbeat::Contact::default());
            beating.spawn(heartbeat::run(
                subscriptions.clone(),
                contact.clone(),
                stop_beating.clone(),
            ));
            let reset = stuck::Reset::new(subscriptions.clone(), contact);
            loops.spawn(repeat(&instance, "stuck-message reset", reset));
            loops.spawn(repeat(&instance, "watchdog", watchdog::Watchdog(subscriptions.clone())));
            loops.spawn(repeat(&instance, "statistics", statistics::Statistics(instance.clone())));
            loops.spawn(repeat(&instance, "groups", groups::Groups(subscriptions.clone())));
            let (scanning, shared) = (instance.clone(), subscriptions.shared.clone());
            loops.spawn(async move {
                scanning.monitor.runner("scan", "").run(scanning.scan.task(&scanning.store)).await
            });
            loops.spawn(async move { shared.settler.run().await });
        }

        shutdown.cancelled().await;
        subscriptions.end_all().await;
        let clean = instance.tokens.is_empty();
        stop_beating.cancel();
        loops.shutdown().await;
        instance.meters.flush_logs();
        let _ = timeout(LAST_BEAT, beating.join_all()).await;
        // With claims left, the heartbeat runs out instead: their handlers may still be at work.
        if consumed && clean {
            let _ = statistics::write_tallies(&instance).await;
            let _ = instance.store.retire().await;
        }
        instance.store.disconnect().await;
    }
}
