//! Code that changes under a run, and code that is wrong or passes a limit.

use futures_util::future::try_join_all;

use crate::*;

/// A run of the first release, which waits with a result and a compensation on record.
async fn waiting_run(db: &Db) -> (Queue, Log<&'static str>) {
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    let first = |run: Run<u64>| async move {
        let price = run.step("price", || async { log.push("price").map(|()| 5) }).await?;
        undo(&run, &log, "refund");
        Ok(price + run.wait_for(&GO, DAY).await?.unwrap_or(0))
    };
    queue.workflow(&FLOW).handle(first).await.unwrap();
    start(&queue, "k", 0).await;
    reach(&queue, "k", RunStatus::Waiting).await;
    (queue, seen)
}

#[tokio::test]
async fn an_added_step_runs_once_and_hides_no_compensation() {
    for cancel in [false, true] {
        let db = Db::new().await;
        let (queue, seen) = waiting_run(&db).await;
        let log = seen.clone();
        let second = |run: Run<u64>| async move {
            note(&run, &log, "screen").await?;
            let price: u64 = run.step("price", || async { Ok(6) }).await?;
            undo(&run, &log, "refund");
            let paid = run.wait_for(&GO, DAY).await?.unwrap_or(0);
            note(&run, &log, "thank").await.map(|()| price + paid)
        };
        queue.workflow(&FLOW).replace().handle(second).await.unwrap();
        if cancel {
            queue.admin().cancel_run("flow", "k", &by()).await.unwrap();
            assert_eq!(no_result(&queue, "k").await.0, RunStatus::Cancelled);
        } else {
            signal(&queue, "k", 10).await;
            assert_eq!(result(&queue, "k").await, 15);
        }
        assert_eq!(seen.all(), ["price", "screen", if cancel { "refund" } else { "thank" }]);
    }
}

#[tokio::test]
async fn a_record_that_does_not_fit_the_code_stops_the_run_until_the_code_is_mended() {
    let db = Db::new().await;
    let (queue, seen) = waiting_run(&db).await;
    let register = |release: u8| {
        queue.workflow(&FLOW).replace().handle(move |run: Run<u64>| async move {
            match release {
                0 => _ = run.step("price", || async { Ok(String::new()) }).await?,
                1 => run.sleep("price", DAY).await?,
                _ => _ = run.step("price", || async { Ok(0) }).await?,
            }
            match release {
                2 => _ = run.wait_for(&Signal::<String>::new("go"), DAY).await?,
                3 => return Err("sold out".into()),
                _ => {}
            }
            run.compensate("refund", || async { Ok(()) });
            Ok(0)
        })
    };
    register(0).await.unwrap();
    signal(&queue, "k", 10).await;
    let reasons = [
        "step \"price\" cannot be decoded",
        "\"price\" was recorded as a step, but the code makes it a sleep",
        "the signal \"go\" cannot be decoded",
        "owes the compensation \"refund\"",
    ];
    for (release, expected) in (1..).zip(reasons) {
        let (status, reason) = no_result(&queue, "k").await;
        assert!(status == RunStatus::Stuck && reason.contains(expected), "{status}: {reason}");
        register(release).await.unwrap();
        queue.admin().retry_run("flow", "k", &by()).await.unwrap();
    }
    assert_eq!(no_result(&queue, "k").await, (RunStatus::Failed, "sold out".into()));
    assert_eq!(seen.all(), ["price"]);
}

#[tokio::test]
async fn a_run_is_refused_past_each_limit_with_the_reason() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let function = |run: Run<u64>| async move {
        let text =
            |name: String, bytes| run.step(name, move || async move { Ok("x".repeat(bytes)) });
        match run.input {
            0 => _ = (text("a".into(), 1).await?, text("a".into(), 1).await?),
            1 => _ = text("mq:end".into(), 1).await?,
            2 => _ = text("large".into(), 256 << 10).await?,
            3 => run.step(Step::new("hasty").timeout(Duration::ZERO), || async { Ok(()) }).await?,
            4 => _ = try_join_all((0..25_001).map(|n| run.sleep(n.to_string(), DAY))).await?,
            5 => _ = run.step("nan", || async { Ok(f64::NAN) }).await?,
            _ => _ = run.fan_out("all", &JOBS, 0..1_000_001).await?,
        }
        Ok(0)
    };
    queue.workflow(&FLOW).concurrency(4).handle(function).await.unwrap();
    let expected = [
        (RunStatus::Stuck, "\"a\" is used twice"),
        (RunStatus::Stuck, "begins with \"mq:\""),
        (RunStatus::Failed, "must have at most 262144"),
        (RunStatus::Stuck, "the timeout is 0ns"),
        (RunStatus::Stuck, "at most 25000 steps"),
        (RunStatus::Failed, "cannot be encoded"),
        (RunStatus::Failed, "more than 1000000 messages"),
    ];
    for (n, (status, reason)) in (0..).zip(expected) {
        start(&queue, &n.to_string(), n).await;
        let actual = no_result(&queue, &n.to_string()).await;
        assert!(actual.0 == status && actual.1.contains(reason), "{actual:?}");
    }
}

#[tokio::test]
async fn a_step_may_have_a_longer_timeout_than_its_workflow_and_its_queue() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.handler_timeout = ms(200)).await;
    let function = |run: Run<u64>| async move {
        let slow = || async {
            sleep(ms(500)).await;
            Ok(7)
        };
        run.step(Step::new("slow").timeout(DAY).max_retries(0), slow).await
    };
    queue.workflow(&FLOW).handle(function).await.unwrap();
    start(&queue, "k", 0).await;
    assert_eq!(result(&queue, "k").await, 7);
}

#[tokio::test]
async fn a_run_that_is_retried_outside_its_steps_shows_why_and_a_failed_one_shows_in_a_test() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let function = |_: Run<u64>| async { Err("sold out".into()) };
    queue.workflow(&FLOW).retry([DAY]).handle(function).await.unwrap();
    db.run(
        "INSERT INTO mq_message (topic, dedup_key, payload) VALUES ('workflow:flow', 'bad', '[]')",
    )
    .await;
    start(&queue, "k", 0).await;
    let errors = reliable_mq::testing::run_until_idle(&queue, HOUR).await.unwrap().errors;
    assert!(errors[0].contains("cannot be decoded") && errors[1..] == ["sold out"], "{errors:?}");
    let bad = info(&queue, "bad").await;
    assert_eq!((bad.status, bad.error.as_ref()), (RunStatus::Waiting, errors.first()));
}
