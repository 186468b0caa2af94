use crate::support::proxy::{Fault, Proxy};
use crate::support::worker::STUCK_TIMEOUT;
use crate::support::*;

fn quick(config: &mut Config) {
    (config.stuck_timeout, config.purge_interval) = (STUCK_TIMEOUT, ms(100));
}

async fn every_loop_carries_on(fault: Fault) {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let (queue, sender) = (db.queue_on(proxy.pool.clone(), quick).await, db.queue().await);
    let ((seen, log), (dead, callback)) = (Log::pair(), Log::pair());
    let handler = |message: Message<u64>| async move {
        log.push((message.group, message.payload))?;
        match (message.payload, message.retry_count) {
            (0, _) => Err(Failure::permanent("never")),
            (1, 0) => Err("again".into()),
            _ => Ok(()),
        }
    };
    let callback = |letter: DeadLetter| async move { callback.push(letter.group) };
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    for (topic, group) in [(JOBS, "a"), (JOBS, "b"), (OTHER, "c")] {
        let mut subscription =
            queue.subscribe(&topic).group(group).concurrency(4).retention(Duration::ZERO);
        if group == "b" {
            subscription = subscription.rate_limit(1000, ms(1000)).global_concurrency(20);
        }
        subscription.on_dead_letter(callback.clone()).handle(handler.clone()).await.unwrap();
    }
    #[cfg(feature = "cron")]
    queue.schedule("tick", &Topic::new("ticks"), &0).every(ms(200)).await.unwrap();

    let kinds = proxy.fail_each_kind_once(fault);
    let keyed = |n: u64| Outgoing::new(&n).dedup_key(n.to_string());
    send_all(&sender, (0..30).map(keyed).chain((30..40).map(|n| keyed(n).ordering_key("k")))).await;
    db.plant(39, "topic, payload", "'other', n").await;
    // Claimed by an instance that is gone, so only the stuck-message reset can bring it back.
    let in_c = "(SELECT id FROM mq_group WHERE name = 'c')";
    let columns = "topic, payload, status, owner, group_id";
    db.plant(1, columns, &format!("'other', 39, 1, 1, {in_c}")).await;
    wait_for((3, 3), async || {
        (db.count("topic <> 'ticks'").await, db.count("status = 3 AND callbacks_left = 0").await)
    })
    .await;

    let mut handled = seen.sorted();
    handled.dedup();
    let all =
        ["a", "b", "c"].into_iter().flat_map(|group| (0..40).map(move |n| (group.to_owned(), n)));
    assert_eq!(handled, all.collect::<Vec<_>>());
    assert!(["a", "b", "c"].iter().all(|group| dead.all().contains(&group.to_string())));
    let live = "SELECT COUNT(*) FROM mq_instance WHERE expires_at > UTC_TIMESTAMP(6)";
    wait_for(1, async || db.number(live).await).await;
    if cfg!(feature = "cron") {
        let ticks = db.count("topic = 'ticks'").await;
        wait_for(true, async || db.count("topic = 'ticks'").await > ticks).await;
    }
    assert!(kinds.lock().len() > 20, "{:#?}", kinds.lock());
}

#[tokio::test]
async fn each_statement_deadlocks_once() {
    every_loop_carries_on(Fault::Error(1213)).await;
}

#[tokio::test]
async fn each_statement_times_out_on_a_lock_once() {
    every_loop_carries_on(Fault::Error(1205)).await;
}

#[tokio::test]
async fn each_statement_loses_its_socket_once() {
    every_loop_carries_on(Fault::Drop).await;
}

#[tokio::test]
async fn each_statement_loses_its_reply_once() {
    every_loop_carries_on(Fault::LoseReply).await;
}

#[tokio::test]
async fn a_lost_or_unanswered_claim_or_settle_repeats_no_handler() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), quick).await;
    let seen = record(queue.subscribe(&JOBS)).await;
    let cases = [
        ("mq:claim", Fault::LoseReply),
        ("mq:settle", Fault::LoseReply),
        ("mq:settle", Fault::Drop),
        ("mq:settle", Fault::Swallow),
    ];
    for (n, (statement, fault)) in (0..).zip(cases) {
        let hit = proxy.once(statement, fault);
        send(&queue, n).await;
        db.wait_status(DONE, n + 1).await;
        assert!(hit.is_cancelled());
    }
    assert_eq!(seen.all(), range(4));
    assert_eq!(db.count("retry_count > 0 OR crash_count > 0").await, 0);
}

#[tokio::test]
async fn a_failure_during_an_outage_uses_no_retry() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let ((seen, log), outage) = (Log::pair(), proxy.clone());
    let handler = |message: Message<u64>| async move {
        log.push(message.retry_count)?;
        if log.len() == 1 {
            // So short that only the next use of a connection can tell.
            outage.down();
            outage.up();
            return Err("the database went away".into());
        }
        Ok(())
    };
    queue.subscribe(&JOBS).max_retries(0).handle(handler).await.unwrap();
    let id = send(&db.queue().await, 1).await;
    db.wait_status(DONE, 1).await;
    assert_eq!(seen.all(), [0, 0]);
    assert!(db.failures(id).await[0].contains("not counted"));
}

#[tokio::test]
async fn after_a_long_outage_nobody_takes_what_another_still_runs() {
    let db = Db::new().await;
    let (early, late) = (Proxy::to(&db).await, Proxy::to(&db).await);
    let patient = |config: &mut Config| config.stuck_timeout = ms(4000);
    let (seen, gate) =
        record_and_wait(db.queue_on(late.pool.clone(), patient).await.subscribe(&JOBS)).await;
    db.plant(1, "topic, payload", "'jobs', n").await;
    seen.reach(1).await;
    let rival = db.queue_on(early.pool.clone(), patient).await;
    let taken = record(rival.subscribe(&JOBS)).await;
    let live = async || {
        db.number("SELECT COUNT(*) FROM mq_instance WHERE expires_at > UTC_TIMESTAMP(6)").await
    };
    wait_for(1, async || {
        db.number("SELECT MIN(expires_at > started_at + INTERVAL 9 SECOND) FROM mq_instance").await
    })
    .await;

    early.down();
    late.down();
    wait_for(0, live).await;
    early.up();
    // Long enough for the rival's reset to have looked.
    wait_for(true, async || {
        early.take_statements().iter().any(|sql| sql.contains("LEFT JOIN mq_instance"))
    })
    .await;
    wait_for(1, live).await;
    db.round_trip(&rival).await;
    late.up();
    wait_for(2, live).await;
    gate.cancel();
    db.wait_count("topic = 'jobs' AND status = 2 AND crash_count = 0", 1).await;
    assert_eq!((seen.len(), taken.len()), (1, 0));
}

#[tokio::test]
async fn work_resumes_when_the_old_primary_turns_read_only_with_its_sockets_open() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let handler = |message: Message<u64>| async move {
        let mut tx = message.begin().await?;
        write_effect(&mut tx, message.payload).await?;
        Ok(tx.commit().await?)
    };
    queue.subscribe(&JOBS).concurrency(4).max_retries(0).handle(handler).await.unwrap();
    db.plant(50, "topic, payload", "'jobs', n").await;
    db.wait_status(DONE, 50).await;

    proxy.fail_over();
    db.plant(50, "topic, payload", "'jobs', n + 50").await;
    db.wait_count("status = 2 AND retry_count = 0", 100).await;
    assert_eq!(db.effects().await, range(100));
}

#[tokio::test]
async fn a_handler_that_outlasts_the_stuck_timeout_five_times_runs_once() {
    let db = Db::new().await;
    let (seen, log) = Log::pair();
    for _ in 0..2 {
        let log = log.clone();
        let handler = |message: Message<u64>| async move {
            log.push(message.payload)?;
            sleep(STUCK_TIMEOUT * 5).await;
            Ok(())
        };
        db.queue_with(quick).await.subscribe(&JOBS).concurrency(2).handle(handler).await.unwrap();
    }
    db.plant(1, "topic, payload", "'jobs', n").await;
    db.wait_status(DONE, 1).await;
    assert_eq!(seen.all(), [0]);
}

#[tokio::test]
async fn an_instance_that_finds_its_claim_taken_cancels_the_handler() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let (started, cancelled) =
        record_and_hang(db.queue_on(proxy.pool.clone(), quick).await.subscribe(&JOBS)).await;
    db.plant(1, "topic, payload", "'jobs', n").await;
    started.reach(1).await;

    proxy.down();
    let (taken, gate) = record_and_wait(db.queue_with(quick).await.subscribe(&JOBS)).await;
    taken.reach(1).await;
    assert_eq!(cancelled.len(), 0);
    proxy.up();
    cancelled.reach(1).await;
    gate.cancel();
    db.wait_status(DONE, 1).await;
    assert_eq!((started.len(), taken.len()), (1, 1));
}

#[tokio::test]
async fn a_late_settle_is_refused() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (seen, gate) = record_and_wait(queue.subscribe(&JOBS)).await;
    send(&queue, 1).await;
    seen.reach(1).await;
    db.run("UPDATE mq_message SET token = token - 1000, owner = 1").await;
    gate.cancel();
    queue.shutdown().await;
    assert_eq!(db.count("status = 1 AND owner = 1").await, 1);
}

#[tokio::test]
async fn a_claim_whose_reply_was_lost_is_released_after_its_subscription_has_ended() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    proxy.rule(|sql| sql.contains("mq:claim").then_some(Fault::LoseReply));
    record(queue.subscribe(&JOBS)).await;
    db.plant(1, "topic, payload", "'jobs', n").await;
    db.wait_status(RUNNING, 1).await;
    queue.unsubscribe(&JOBS, DEFAULT_GROUP).await;
    assert_eq!(record(db.queue().await.subscribe(&JOBS)).await.take(1).await, [0]);
}

#[tokio::test]
async fn a_batch_that_waited_through_a_lapse_does_not_start_with_what_it_lost() {
    let db = Db::new().await;
    let (proxy, (seen, log)) = (Proxy::to(&db).await, Log::pair());
    let queue = db.queue_on(proxy.pool.clone(), quick).await;
    let handler = |batch: Vec<Message<u64>>| async move {
        batch.iter().try_for_each(|message| log.push(message.payload))
    };
    queue.subscribe(&JOBS).handle_batch(2, HOUR, handler).await.unwrap();
    db.plant(1, "topic, payload", "'jobs', 7").await;
    db.wait_status(RUNNING, 1).await;
    db.round_trip(&queue).await;

    proxy.down();
    let rival = db.queue_with(quick).await;
    record(rival.subscribe(&JOBS)).await.reach(1).await;
    rival.shutdown().await;
    proxy.up();
    db.plant(2, "topic, payload", "'jobs', n").await;
    seen.reach(2).await;
    assert_eq!(seen.sorted(), [0, 1]);
}

#[tokio::test]
async fn every_refusal_that_is_the_servers_own_trouble_uses_no_retry() {
    let case = async |number: u16| {
        let db = Db::new().await;
        let (proxy, (seen, log)) = (Proxy::to(&db).await, Log::pair());
        let (queue, refusing) = (db.queue_on(proxy.pool.clone(), |_| ()).await, proxy.clone());
        let handler = move |message: Message<u64>| async move {
            log.push(message.retry_count)?;
            if log.len() > 1 {
                return Ok(());
            }
            refusing.once("FOR UPDATE SKIP LOCKED", Fault::Error(number));
            Err("refused".into())
        };
        queue.subscribe(&JOBS).max_retries(0).handle(handler).await.unwrap();
        db.plant(1, "topic, payload", "'jobs', n").await;
        db.wait_count("status > 1", 1).await;
        assert_eq!(seen.all(), [0, 0], "error {number}");
    };
    futures_util::future::join_all([3032, 3989, 3100, 1040, 1015, 2003].map(case)).await;
}

#[tokio::test]
async fn a_pooled_connection_whose_write_is_refused_as_read_only_is_dropped() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let options = (*proxy.pool.connect_options()).clone();
    let pool = sqlx::mysql::MySqlPoolOptions::new().max_connections(1).connect_lazy_with(options);
    let queue = db.queue_on(pool.clone(), |_| ()).await;
    let session = async || {
        let id = sqlx::query_scalar::<_, String>("SELECT CAST(CONNECTION_ID() AS CHAR)");
        id.fetch_one(&pool).await.unwrap()
    };
    for ours in [true, false] {
        let before = session().await;
        proxy.once("INSERT INTO mq_message", Fault::Error(1836));
        match ours {
            true => queue.send(&mut queue.begin().await.unwrap(), &JOBS, &1).await.unwrap_err(),
            false => queue.send(&mut pool.begin().await.unwrap(), &JOBS, &1).await.unwrap_err(),
        };
        assert_ne!(session().await, before);
    }
}
