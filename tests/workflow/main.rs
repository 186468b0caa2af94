//! Durable workflows.

mod changes;
mod children;
mod compensations;
mod crashes;
mod dropped;
mod fan_out;
mod neighbours;
mod operators;
mod steps;
mod stored_format;
#[allow(dead_code, unused_imports, reason = "this program needs only some of it")]
#[path = "../queue/support/mod.rs"]
mod support;
mod waits;

use reliable_mq::admin::By;
use reliable_mq::workflow::*;
use support::*;

const FLOW: Workflow<u64, u64> = Workflow::new("flow");
const GO: Signal<u64> = Signal::new("go");
const DAY: Duration = Duration::from_secs(86_400);

fn by() -> By {
    By::new("ann", "a test")
}

async fn start(queue: &Queue, key: &str, input: u64) -> Sent {
    let mut tx = queue.begin().await.unwrap();
    let sent = queue.start(&mut tx, &FLOW, key, &input).await.unwrap();
    tx.commit().await.unwrap();
    sent
}

async fn signal(queue: &Queue, key: &str, payload: u64) {
    let mut tx = queue.begin().await.unwrap();
    queue.signal(&mut tx, &FLOW, key, &GO, &payload).await.unwrap();
    tx.commit().await.unwrap();
}

async fn result(queue: &Queue, key: &str) -> u64 {
    in_time(queue.result(&FLOW, key)).await.unwrap()
}

/// How a run without a result has ended, and why.
async fn no_result(queue: &Queue, key: &str) -> (RunStatus, String) {
    match in_time(queue.result(&FLOW, key)).await {
        Err(Error::Run { status, reason }) => (status, reason),
        other => panic!("the run gave {other:?}"),
    }
}

async fn info(queue: &Queue, key: &str) -> RunInfo {
    queue.status(&FLOW, key).await.unwrap().unwrap()
}

async fn reach(queue: &Queue, key: &str, status: RunStatus) {
    let read = async || queue.status(&FLOW, key).await.unwrap().map(|run| run.status);
    wait_for(Some(status), read).await;
}

/// Each step of the timeline, as `name status`.
async fn timeline(queue: &Queue, key: &str) -> Vec<String> {
    let steps = queue.admin().timeline(info(queue, key).await.id, None, 1000).await.unwrap();
    steps.iter().map(|step| format!("{} {}", step.name, step.status)).collect()
}

/// A step that logs its name.
async fn note<I: Sync>(
    run: &Run<I>,
    log: &Log<&'static str>,
    name: &'static str,
) -> Result<(), Failure> {
    run.step(name, || async { log.push(name) }).await
}

/// A compensation that logs its name.
fn undo<I>(run: &Run<I>, log: &Log<&'static str>, name: &'static str) {
    let log = log.clone();
    run.compensate(name, move || async move { log.push(name) });
}
