//! Looking at the runs of a workflow, and changing them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use reliable_mq::Failure;
use reliable_mq::workflow::{Run, Signal, Workflow};

use crate::support::*;

const CHECKOUT: Workflow<u32, u32> = Workflow::new("checkout");
const PAID: Signal<u32> = Signal::new("paid");

async fn reach(f: &Fixture, key: &str, status: &str) {
    let admin = f.queue.admin();
    in_time(async {
        while admin.run("checkout", key).await.unwrap().unwrap().status.as_str() != status {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_run_is_found_signalled_retried_and_cancelled() {
    let f = Fixture::new().await;
    let mended = Arc::new(AtomicBool::new(false));
    let courier = mended.clone();
    let checkout = move |run: Run<u32>| async move {
        run.step("reserve", || async { Ok("shelf 7".to_owned()) }).await?;
        let paid = run.wait_for(&PAID, Duration::from_secs(3600)).await?.unwrap_or(0);
        let works = courier.load(Relaxed);
        let ship = move || async move {
            if works { Ok(paid) } else { Err(Failure::permanent("no \u{1b}[2J courier")) }
        };
        run.step("ship", ship).await
    };
    f.queue.workflow(&CHECKOUT).handle(checkout).await.unwrap();
    for key in ["order:1", "order:2"] {
        let mut tx = f.queue.begin().await.unwrap();
        f.queue.start(&mut tx, &CHECKOUT, key, &0).await.unwrap();
        tx.commit().await.unwrap();
        reach(&f, key, "waiting").await;
    }
    has(&f.run("runs").await.ok(), &["checkout order:2 waiting", "checkout order:1 waiting"]);
    f.run("runs checkout -n 1").await.fails(0, "add --after");
    assert_eq!(f.json("runs --key order:1").await[0]["id"], 1);
    let shown = f.run("show-run checkout order:1").await.ok();
    has(&shown, &["reserve step done", "shelf 7", "Waits for the signal \"paid\", until"]);

    // Before any signal, since one of another name also wakes the run for a moment.
    f.run("retry-run checkout order:1 -r x").await.fails(4, "is waiting");
    f.run("signal-run checkout order:1 paid {oops -r x").await.fails(2, "not JSON");
    f.run("signal-run checkout order:1 payed 1 -r x").await.fails(0, "waits for [\"paid\"]");
    f.run("signal-run checkout order:1 paid 1999 -r by~phone").await.ok();
    reach(&f, "order:1", "failed").await;
    has(
        &f.run("runs checkout --status failed").await.ok(),
        &["order:1 failed", "no \\u001b[2J courier"],
    );
    mended.store(true, Relaxed);
    f.run("retry-run checkout order:1 -r mended").await.ok();
    assert_eq!(in_time(async { f.queue.result(&CHECKOUT, "order:1").await }).await.unwrap(), 1999);
    let shown = &f.json("show-run checkout order:1").await[0];
    assert_eq!([&shown["result"], &shown["steps"][2]["name"]], ["1999", "ship"]);

    f.run("cancel-run checkout order:2").await.fails(2, "--reason");
    f.run("cancel-run checkout order:2 -r fraud").await.ok();
    reach(&f, "order:2", "cancelled").await;
    f.run("show-run checkout order:3").await.fails(3, "no run");
    f.run("runs typo").await.fails(3, "no workflow");
    has(&f.run("audit").await.ok(), &["signal run", "by phone", "retry run", "cancel run"]);
}
