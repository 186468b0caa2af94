//! Starting runs, their steps and their results.

use futures_util::future::{join_all, try_join_all};
use tokio::sync::Barrier;

use crate::support::proxy::{Fault, Proxy};
use crate::*;

#[tokio::test]
async fn a_run_exists_with_its_transaction_and_its_key_names_it_until_it_is_purged() {
    let db = Db::new().await;
    let (queue, api) = (db.queue_with(|it| it.purge_interval = ms(50)).await, db.queue().await);
    let register = |retention| {
        queue.workflow(&FLOW).retention(retention).replace().handle(|run: Run<u64>| async move {
            let doubled = run.step("double", || async { Ok(run.input * 2) }).await?;
            Ok(doubled + run.wait_for(&GO, DAY).await?.unwrap_or(0))
        })
    };
    register(HOUR).await.unwrap();

    let mut tx = api.begin().await.unwrap();
    api.start(&mut tx, &FLOW, "k", &1).await.unwrap();
    tx.rollback().await.unwrap();
    assert_eq!(api.status(&FLOW, "k").await.unwrap(), None);

    let first = start(&api, "k", 20).await;
    reach(&api, "k", RunStatus::Waiting).await;
    // A duplicate in a transaction that stays open holds nothing up.
    let mut open = api.begin().await.unwrap();
    let second = api.start(&mut open, &FLOW, "k", &3).await.unwrap();
    assert_eq!((first.duplicate, second.duplicate, second.id), (false, true, first.id));
    let mut tx = api.begin().await.unwrap();
    api.signal(&mut tx, &FLOW, "k", &GO, &2).await.unwrap();
    api.signal(&mut tx, &FLOW, "k", &GO, &500).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(result(&api, "k").await, 42);
    open.commit().await.unwrap();
    assert_eq!(in_time(api.run(&FLOW, "k", &9)).await.unwrap(), 42);

    db.wait_count("status <> 2", 0).await;
    db.run("INSERT INTO mq_signal VALUES ('flow', 'never', 'go', 1, '1', '2020-01-01'), ('flow', 'soon', 'go', 1, '1', NOW())").await;
    register(Duration::ZERO).await.unwrap();
    db.wait_count("TRUE", 0).await;
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_step").await, 0);
    assert_eq!(db.texts("SELECT run_key FROM mq_signal", 0).await, ["soon"]);
    register(HOUR).await.unwrap();
    assert!(!start(&api, "k", 1).await.duplicate);
    signal(&api, "k", 1).await;
    assert_eq!(result(&api, "k").await, 3);
}

#[tokio::test]
async fn bad_names_and_sizes_are_refused_and_leave_the_transaction_usable() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (nameless, large) = (Workflow::<u64, u64>::new(""), Signal::<String>::new("large"));
    let mut tx = queue.begin().await.unwrap();
    let refusals = [
        queue.start(&mut tx, &nameless, "k", &1).await,
        queue.start(&mut tx, &FLOW, "", &1).await,
        queue.signal(&mut tx, &FLOW, "k".repeat(256), &GO, &1).await,
        queue.signal(&mut tx, &FLOW, "k", &Signal::new("mq:cancel"), &1).await,
        queue.signal(&mut tx, &FLOW, "k", &large, &"x".repeat(256 << 10)).await,
    ];
    for refusal in refusals {
        assert!(matches!(refusal, Err(Error::InvalidInput(_))), "{refusal:?}");
    }
    tx.commit().await.unwrap();
    let refused = queue.workflow(&nameless).handle(|_| async { Ok(0) }).await;
    assert!(refused.unwrap_err().to_string().contains("workflow name"));
    assert_eq!(db.count("TRUE").await, 0);
}

#[tokio::test]
async fn a_step_has_its_own_retries_and_timeout_and_a_stable_key() {
    let db = Db::new().await;
    let (queue, (keys, log)) = (db.queue().await, Log::<String>::pair());
    let function = |run: Run<u64>| async move {
        let flaky = Step::new("flaky").timeout(ms(50)).max_retries(3);
        let attempts = run.step(flaky, || async {
            log.push(run.idempotency_key("flaky"))?;
            match log.len() {
                1 => Err("refused".into()),
                2 => panic!("a bug"),
                3 => Err(Failure::postpone(ms(1))),
                4 => std::future::pending().await,
                n => Ok(n as u64),
            }
        });
        let attempts = attempts.await?;
        let hopeless = Step::new("hopeless").retry([ms(1), ms(1)]);
        let failed = run.step(hopeless, || async {
            log.push(run.idempotency_key("hopeless")).and(Err::<(), _>("no".into()))
        });
        let failure = failed.await.unwrap_err();
        run.sleep("replay", ms(20)).await?;
        assert_eq!(failure.reason(), "step \"hopeless\" failed: no");
        Ok(attempts)
    };
    queue.workflow(&FLOW).max_retries(0).handle(function).await.unwrap();
    let id = start(&queue, "k", 0).await.id;

    assert_eq!(result(&queue, "k").await, 5);
    let expected =
        [vec![format!("flow:k:{id}:flaky"); 5], vec![format!("flow:k:{id}:hopeless"); 3]];
    assert_eq!(keys.all(), expected.concat());
    let steps = queue.admin().timeline(id, None, 10).await.unwrap();
    assert_eq!((steps[0].failures, steps[0].error.as_deref()), (3, Some("timed out after 50ms")));
    assert_eq!((steps[1].failures, steps[1].status), (3, StepStatus::Failed));
}

#[tokio::test]
async fn a_transaction_commits_once_whatever_befalls_it() {
    let db = Db::new().await;
    let (proxy, pool, (attempts, log)) = (Proxy::to(&db).await, db.pool.clone(), Log::pair());
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let sender = queue.clone();
    let function = |run: Run<u64>| async move {
        let (log, pool, sender) = (&log, &pool, &sender);
        run.transaction("write", |mut tx| async move {
            log.push(0)?;
            if log.len() == 2 {
                lose_to_deadlock(pool, &mut tx).await;
            }
            write_effect(&mut tx, 7).await?;
            if log.len() != 2 {
                sender.send(&mut tx, &JOBS, &7).await?;
            }
            if log.len() == 1 { Err("not yet".into()) } else { Ok(log.len() as u64) }
        })
        .await
    };
    let lost = Gate::new();
    let (hit, seen) = (lost.clone(), attempts.clone());
    proxy.rule(move |sql| {
        let is_third = sql.contains("mq:commit") && seen.len() == 3 && !hit.is_cancelled();
        is_third.then(|| (hit.cancel(), Fault::LoseReply).1)
    });
    queue.workflow(&FLOW).handle(function).await.unwrap();
    let mut tx = queue.begin().await.unwrap();
    queue.start(&mut tx, &FLOW, "k", &0).tenant("acme").await.unwrap();
    tx.commit().await.unwrap();

    assert_eq!(result(&queue, "k").await, 3);
    assert!(lost.is_cancelled());
    assert_eq!((attempts.len(), db.effects().await), (3, vec![7]));
    assert_eq!(db.count("topic = 'jobs' AND tenant = 'acme'").await, 1);
}

/// Group Replication refuses every statement once a switchover begins, also one just after a commit.
#[tokio::test]
async fn a_transaction_is_not_repeated_when_the_server_steps_down_just_after_its_commit() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let function = |run: Run<u64>| async move {
        run.transaction("pay", |mut tx| async move { Ok(write_effect(&mut tx, 7).await?) }).await?;
        Ok(run.input)
    };
    let refused = proxy.once("mq:commit", Fault::ErrorAfter(4094));
    queue.workflow(&FLOW).retry(Fixed::new(ms(10))).handle(function).await.unwrap();
    assert_eq!(in_time(queue.run(&FLOW, "k", &5)).await.unwrap(), 5);
    assert!(refused.is_cancelled());
    assert_eq!(db.effects().await, [7]);
}

#[tokio::test]
async fn a_step_does_not_run_again_because_its_record_met_a_fault() {
    let db = Db::new().await;
    let (proxy, (seen, log)) = (Proxy::to(&db).await, Log::pair());
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let function = |run: Run<u64>| async move {
        note(&run, &log, "a").await?;
        note(&run, &log, "b").await?;
        Ok(run.input)
    };
    queue.workflow(&FLOW).handle(function).await.unwrap();
    for (n, fault) in [Fault::LoseReply, Fault::Drop, Fault::Error(1213)].into_iter().enumerate() {
        let hit = proxy.once("mq:recorded", fault);
        assert_eq!(in_time(queue.run(&FLOW, n.to_string(), &5)).await.unwrap(), 5);
        assert!(hit.is_cancelled());
        assert_eq!(seen.take(2).await, ["a", "b"]);
    }
}

#[tokio::test]
async fn joined_steps_run_side_by_side_and_many_runs_share_their_commits() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let barrier = std::sync::Arc::new(Barrier::new(60));
    let function = |run: Run<u64>| async move {
        let barrier = &barrier;
        let step = |n: u64| {
            run.step(format!("part:{n}"), move || async move { Ok((barrier.wait().await, n).1) })
        };
        let parts = try_join_all((1..=3).map(step)).await?;
        run.step("sum", || async { Ok(run.input + parts.iter().sum::<u64>()) }).await
    };
    queue.workflow(&FLOW).concurrency(20).handle(function).await.unwrap();

    let results = in_time(join_all((0..20).map(|n| queue.run(&FLOW, n.to_string(), &n)))).await;
    assert_eq!(results.into_iter().map(Result::unwrap).collect::<Vec<_>>(), Vec::from_iter(6..26));
    let commits = proxy.take_statements().iter().filter(|sql| sql.contains("mq:recorded")).count();
    assert!(commits < 20, "{commits} commits for 80 steps");
}

#[tokio::test]
async fn a_long_run_is_not_replayed_at_each_resume_although_it_moves_between_instances() {
    let db = Db::new().await;
    let ((replays, log), (pages, page)) = (Log::pair(), Log::pair());
    let steps = sized(120, 10_000);
    let function = move |run: Run<u64>| async move {
        log.push(0)?;
        let mut sum = 0;
        for n in 0..steps {
            sum += run.step(format!("page:{n}"), || async { page.push(n).map(|()| n) }).await?;
            run.sleep(format!("pause:{n}"), ms(2)).await?;
        }
        Ok(sum)
    };
    let queues = [db.queue().await, db.queue().await];
    queues[0].workflow(&FLOW).handle(function.clone()).await.unwrap();
    start(&queues[0], "k", 0).await;
    pages.reach(30).await;
    let short_replays = replays.len();
    queues[1].workflow(&FLOW).handle(function).await.unwrap();

    assert_eq!(result(&queues[1], "k").await, (0..steps).sum::<u64>());
    assert_eq!(pages.all(), range(steps));
    assert!(replays.len() <= short_replays + 5, "{} replays", replays.len());
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_step").await, 2 * steps + 1);
}

#[tokio::test]
async fn a_shutdown_lets_the_step_finish_and_leaves_the_rest_to_another_instance() {
    let db = Db::new().await;
    let ((seen, log), gate) = (Log::pair(), Gate::new());
    let opened = gate.clone();
    let function = |run: Run<u64>| async move {
        run.step("slow", || async { (log.push("slow"), opened.cancelled().await).0 }).await?;
        note(&run, &log, "next").await.map(|()| 1)
    };
    let queue = db.queue().await;
    queue.workflow(&FLOW).handle(function.clone()).await.unwrap();
    start(&queue, "k", 0).await;
    seen.reach(1).await;
    tokio::join!(biased; queue.shutdown(), async { gate.cancel() });
    assert_eq!((seen.all(), info(&queue, "k").await.status), (vec!["slow"], RunStatus::Pending));

    db.queue().await.workflow(&FLOW).handle(function).await.unwrap();
    assert_eq!((result(&queue, "k").await, seen.all()), (1, vec!["slow", "next"]));
}

#[tokio::test]
async fn progress_shows_while_a_step_runs_and_a_replay_does_not_set_it_back() {
    let db = Db::new().await;
    let (queue, gate) = (db.queue().await, Gate::new());
    let opened = gate.clone();
    let function = |run: Run<u64>| async move {
        run.progress(&"begun")?;
        assert!(run.progress(&"x".repeat(5000)).is_err());
        run.step("export", || async {
            run.progress(&[1, 2])?;
            opened.cancelled().await;
            Ok(())
        })
        .await?;
        run.wait_for(&GO, DAY).await.map(|_| 0)
    };
    queue.workflow(&FLOW).handle(function).await.unwrap();
    start(&queue, "k", 0).await;
    let expected = Some(serde_json::json!([1, 2]));
    wait_for(expected.clone(), async || info(&queue, "k").await.progress).await;
    assert_eq!(info(&queue, "k").await.status, RunStatus::Running);
    gate.cancel();
    reach(&queue, "k", RunStatus::Waiting).await;
    signal(&queue, "k", 0).await;
    result(&queue, "k").await;
    assert_eq!(info(&queue, "k").await.progress, expected);
}

#[tokio::test]
async fn failures_reach_the_hook_and_a_step_can_hold_its_whole_tenant_back() {
    let db = Db::new().await;
    let (heard, log) = Log::pair();
    let hook = move |delivery: &Delivery, failure: &Failure| {
        _ = log.push((failure.kind(), delivery.is_last_attempt(), failure.reason().to_owned()));
    };
    let queue = Queue::builder(db.pool.clone()).on_failure(hook).build().await.unwrap();
    let function = |run: Run<u64>| async move {
        let fail = || async {
            Err(if run.input == 0 {
                "refused".into()
            } else {
                Failure::postpone(DAY).whole_tenant()
            })
        };
        run.step("call", fail).await
    };
    queue.workflow(&FLOW).retry([ms(1)]).handle(function).await.unwrap();
    start(&queue, "k", 0).await;
    no_result(&queue, "k").await;
    let expected = [
        (FailureKind::Error, false, "refused".to_owned()),
        (FailureKind::Error, true, "refused".into()),
        (FailureKind::Permanent, false, "step \"call\" failed: refused".into()),
    ];
    assert_eq!(heard.all(), expected);

    let start_for = async |key: &str, input: u64, tenant: &str| {
        let mut tx = queue.begin().await.unwrap();
        queue.start(&mut tx, &FLOW, key, &input).tenant(tenant).await.unwrap();
        tx.commit().await.unwrap();
    };
    start_for("first", 1, "acme").await;
    reach(&queue, "first", RunStatus::Waiting).await;
    start_for("held", 0, "acme").await;
    start_for("free", 0, "other").await;
    no_result(&queue, "free").await;
    assert_eq!(timeline(&queue, "held").await, [""; 0]);
}
