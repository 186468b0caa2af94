//! Telling other instances that our claims are still being worked on.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::consume::Subscriptions;
use crate::runner::{Runner, Task};
use crate::store::{self, GroupId, OtherWriters};

/// Since when, and until when, heartbeats have succeeded without a gap.
#[derive(Debug, Default)]
pub(super) struct Contact(Mutex<Option<(Instant, Instant)>>);

impl Contact {
    /// An outage long enough to silence the others leaves a gap of over half the timeout in our own
    /// heartbeats. After one, they get a whole timeout to come back.
    pub(super) fn is_unbroken(&self, stuck_timeout: Duration) -> bool {
        self.0.lock().is_some_and(|(since, last)| {
            last - since >= stuck_timeout && last.elapsed() < stuck_timeout / 2
        })
    }

    fn record(&self, stuck_timeout: Duration) {
        let (mut span, now) = (self.0.lock(), Instant::now());
        let unbroken = span.filter(|(_, last)| now - *last < stuck_timeout / 2);
        *span = Some((unbroken.map_or(now, |(since, _)| since), now));
    }
}

/// Beats until `stop` is cancelled or this future is dropped.
pub(super) async fn run(
    subscriptions: Arc<Subscriptions>,
    contact: Arc<Contact>,
    stop: CancellationToken,
) {
    let _stop_on_drop = stop.clone().drop_guard();
    let runner = subscriptions.instance.monitor.runner("heartbeat", "");
    while !stop.is_cancelled() {
        let heartbeat = Heartbeat {
            changes: subscriptions.consuming(),
            subscriptions: subscriptions.clone(),
            contact: contact.clone(),
            other_writers: OtherWriters::default(),
            began: Instant::now(),
            application: Handle::current(),
            probe: None,
        };
        runner.attempt(on_own_thread(heartbeat, runner.clone(), stop.clone())).await;
    }
}

async fn on_own_thread(
    mut heartbeat: Heartbeat,
    runner: Arc<Runner>,
    stop: CancellationToken,
) -> std::io::Result<()> {
    let thread = heartbeat.subscriptions.instance.thread.clone();
    let beat = async move {
        while !stop.is_cancelled() {
            // A beat is finished, or it might arrive after the instance has retired.
            if runner.attempt(heartbeat.run_once()).await.is_some() {
                stop.run_until_cancelled(heartbeat.wait()).await;
            }
        }
        heartbeat.subscriptions.instance.store.close_heartbeat().await;
    };
    thread.run(beat).await
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(
        "the runtime has run no task for {0:?}, past every handler's timeout: its messages are given up"
    )]
    RuntimeStuck(Duration),
}

struct Heartbeat {
    subscriptions: Arc<Subscriptions>,
    changes: watch::Receiver<bool>,
    contact: Arc<Contact>,
    other_writers: OtherWriters,
    began: Instant,
    application: Handle,
    /// An empty task on the application's runtime, and when it was spawned.
    probe: Option<(JoinHandle<()>, Instant)>,
}

impl Heartbeat {
    /// How long the application's runtime has been unable to run a task.
    fn stuck_for(&mut self) -> Duration {
        self.probe.take_if(|(task, _)| task.is_finished());
        let spawn = || (self.application.spawn(async {}), Instant::now());
        self.probe.get_or_insert_with(spawn).1.elapsed()
    }
}

impl Task for Heartbeat {
    type Error = Error;

    async fn run_once(&mut self) -> Result<(), Error> {
        self.began = Instant::now();
        self.changes.mark_unchanged();
        let (stuck_for, all) = (self.stuck_for(), self.subscriptions.all());
        let instance = &self.subscriptions.instance;
        let stuck_timeout = instance.config.stuck_timeout;
        let patience = all.iter().map(|subscription| subscription.timeout()).max();
        let patience = patience.unwrap_or(instance.config.handler_timeout);
        if stuck_for > patience.max(instance.config.heartbeat()) {
            return Err(Error::RuntimeStuck(stuck_for));
        }

        let running = all.iter().map(|it| &it.subscription).filter(|it| !it.stopped.is_cancelled());
        let groups: Vec<GroupId> = running.map(|subscription| subscription.group.id).collect();
        let beat = instance.store.beat(&groups, stuck_timeout, &mut self.other_writers).await;
        if self.other_writers.problem().is_some() {
            // Our locks mean nothing on the other server, so claims stop at once.
            instance.renew(self.began);
        }
        beat?;
        // A tenth short, so that we give up our claims before anyone may take them.
        instance.renew(self.began + stuck_timeout * 9 / 10);
        self.contact.record(stuck_timeout);
        Ok(())
    }

    async fn wait(&mut self) {
        let next = self.began + self.subscriptions.instance.config.heartbeat();
        // A heartbeat also says which groups we run, so a change is told at once.
        let _ = timeout_at(next, self.changes.changed()).await;
    }
}
