use crate::support::worker::{self, STUCK_TIMEOUT, Script, Worker};
use crate::support::*;

async fn survivor(db: &Db) -> Queue {
    db.queue_with(|config| config.stuck_timeout = STUCK_TIMEOUT).await
}

#[tokio::test]
async fn a_killed_instance_loses_nothing() {
    worker::run_if_child().await;
    let db = Db::new().await;
    db.plant(20, "topic, payload", "'jobs', n").await;
    let worker = Worker::start(&db, &Script { pause: HOUR, ..Script::new(5) });
    db.wait_status(RUNNING, 5).await;
    drop(worker);

    let seen = record(survivor(&db).await.subscribe(&JOBS).max_retries(0)).await;
    db.wait_count("status = 2 AND retry_count = 0", 20).await;
    assert_eq!(seen.sorted(), range(20));
    assert!(db.failures(1).await[0].contains("crashed"));
}

#[tokio::test]
async fn a_frozen_instance_that_thaws_writes_nothing_late() {
    let db = Db::new().await;
    db.plant(3, "topic, payload", "'jobs', n").await;
    let worker =
        Worker::start(&db, &Script { pause: ms(2000), exactly_once: true, ..Script::new(3) });
    db.wait_status(RUNNING, 3).await;
    worker.signal("STOP");

    let queue = survivor(&db).await;
    queue
        .subscribe(&JOBS)
        .handle(|_| async { Err(Failure::permanent("the survivor's verdict")) })
        .await
        .unwrap();
    db.wait_status(DEAD, 3).await;
    queue.shutdown().await;
    worker.signal("CONT");

    // The thawed worker has three slots, so these finish only after its old calls have ended.
    db.plant(3, "topic, payload", "'jobs', n + 100").await;
    db.wait_status(DONE, 3).await;
    assert_eq!((db.effects().await, db.count("status = 3").await), (vec![100, 101, 102], 3));
}

#[tokio::test]
async fn a_message_that_kills_its_process_is_isolated_and_its_neighbours_finish() {
    let db = Db::new().await;
    db.plant(300, "topic, payload", "'jobs', n").await;
    let script = Script { poison: Some(150), pause: ms(5), ..Script::new(8) };
    let (mut worker, mut crashes) = (Worker::start(&db, &script), 0);
    wait_for((299, 1), async || {
        if worker.has_exited() {
            (worker, crashes) = (Worker::start(&db, &script), crashes + 1);
        }
        (db.count("status = 2").await, db.count("status = 3").await)
    })
    .await;

    assert_eq!(db.count("status = 3 AND payload = '150' AND retry_count = 0").await, 1);
    assert!(db.failures(151).await[0].contains("crash 5 of 5"));
    assert!((1..=5).contains(&crashes), "{crashes}");
    assert_eq!(db.number("SELECT COUNT(DISTINCT n) FROM effects").await, 299);
}

#[tokio::test]
async fn the_dead_letter_callback_survives_a_crash() {
    let db = Db::new().await;
    db.plant(1, "topic, payload", "'jobs', 7").await;
    let mut worker = Worker::start(&db, &Script { die_in_callback: true, ..Script::new(1) });
    wait_for(true, async || worker.has_exited()).await;
    assert_eq!(db.count("status = 3").await, 1);

    let (dead, log) = Log::pair();
    let callback = |dead: DeadLetter| async move { log.push((dead.payload, dead.reason)) };
    let handled = record(survivor(&db).await.subscribe(&JOBS).on_dead_letter(callback)).await;
    assert_eq!(dead.take(1).await, [(b"7".to_vec(), "hopeless".to_owned())]);
    assert_eq!(handled.len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn under_kill_9_every_group_gets_every_effect_once_and_in_order() {
    const KEYS: u64 = 20;
    let db = Db::new().await;
    let sender = db.queue().await;
    sender.declare(&JOBS, ["a"]).await.unwrap();
    let script = |group: &str| Script { group: group.into(), exactly_once: true, ..Script::new(4) };
    let mut workers =
        vec![("a", Worker::start(&db, &script("a"))), ("a", Worker::start(&db, &script("a")))];
    let mut rng = fastrand::Rng::with_seed(7);
    // Even payloads are ordered, and odd ones are not.
    let message = |n: u64| match n % 2 {
        0 => Outgoing::new(&n).ordering_key((n % KEYS).to_string()),
        _ => Outgoing::new(&n),
    };

    let (mut sent, mut joined) = (0, vec![("a", 0)]);
    for round in 0..8 {
        for step in 0..10 {
            send_all(&sender, (sent..sent + 15).map(message)).await;
            sent += 15;
            if let (2 | 5, 5) = (round, step) {
                let group = if round == 2 { "b" } else { "c" };
                sender.declare(&JOBS, [group]).await.unwrap();
                joined.push((group, sent));
                workers.extend([(); 2].map(|()| (group, Worker::start(&db, &script(group)))));
            }
            sleep(ms(rng.u64(0..60))).await;
        }
        // Each group sees fewer kills than would make a bystander dead.
        let victim = [0, 1, 2, 0, 3, 4, 2, 5][round];
        workers[victim].1 = Worker::start(&db, &script(workers[victim].0));
    }
    // By state, so that a failure tells a slow machine from a dead holder or a stalled key.
    let states = "SELECT state FROM mq_message WHERE status <> 2 ORDER BY state";
    wait_for(vec![], async || db.numbers(states).await).await;

    for (group, since) in joined {
        let effects =
            db.numbers(format!("SELECT n FROM effects WHERE grp = '{group}' ORDER BY seq")).await;
        for key in (0..KEYS).step_by(2) {
            assert!(
                effects.iter().filter(|n| *n % KEYS == key).is_sorted(),
                "key {key} in {group}"
            );
        }
        let mut sorted = effects;
        sorted.sort_unstable();
        assert!(sorted.windows(2).all(|pair| pair[0] < pair[1]), "a doubled effect in {group}");
        assert!(
            sorted.ends_with(&(since..sent).collect::<Vec<_>>()),
            "a missing effect in {group}"
        );
    }
    wait_for(0, async || db.number("SELECT COUNT(*) FROM mq_order").await).await;
}

#[tokio::test]
async fn a_callback_that_kills_its_process_does_not_use_up_its_neighbours_chances() {
    let db = Db::new().await;
    db.queue().await.declare(&JOBS, [DEFAULT_GROUP]).await.unwrap();
    let columns = "topic, payload, status, group_id, callbacks_left, crash_count";
    db.plant(3, columns, "'jobs', n, 3, 1, 10, 4").await;
    let mut worker = Worker::start(&db, &Script { die_in_callback: true, ..Script::new(3) });
    wait_for(true, async || worker.has_exited()).await;

    let (dead, log) = Log::pair();
    record(
        survivor(&db)
            .await
            .subscribe(&JOBS)
            .on_dead_letter(|dead| async move { log.push(dead.id) }),
    )
    .await;
    db.wait_count("callbacks_left > 0", 0).await;
    assert_eq!(dead.sorted(), [2, 3]);
}

#[tokio::test]
async fn an_isolated_message_does_not_wait_for_a_backlog_to_drain() {
    let db = Db::new().await;
    let (queue, (seen, log)) = (db.queue().await, Log::pair());
    send_all(&queue, (1..30_000).map(|n| Outgoing::new(&n))).await;
    // Quick enough to be claimed ahead, and too slow to drain the backlog within the test's deadline.
    let handler = |message: Message<u64>| async move {
        sleep(ms(20)).await;
        log.push(message.payload)
    };
    queue.subscribe(&JOBS).concurrency(4).handle(handler).await.unwrap();
    seen.reach(50).await;
    db.run(
        "INSERT INTO mq_message (topic, payload, group_id, state, crash_count)
        SELECT 'jobs', '0', id, 10, 3 FROM mq_group",
    )
    .await;
    wait_for(true, async || seen.all().contains(&0)).await;
}
