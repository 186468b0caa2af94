//! Who is taken for dead, and who is not.

use std::sync::mpsc;

use crate::support::worker::STUCK_TIMEOUT;
use crate::support::*;

fn quick(config: &mut Config) {
    config.stuck_timeout = STUCK_TIMEOUT;
}

/// An instance on a runtime of its own, whose handler blocks a thread until the sender is dropped.
fn blocking_instance(db: &Db, threads: usize, timeout: Duration) -> (Log, mpsc::Sender<()>) {
    let ((started, log), (unblock, blocked)) = (Log::pair(), mpsc::channel::<()>());
    let (options, blocked) = (db.options(), std::sync::Arc::new(std::sync::Mutex::new(blocked)));
    let run = async move {
        let pool = sqlx::MySqlPool::connect_with(options).await.unwrap();
        let (queue, finished) =
            (Queue::with_config(pool, config(quick)).await.unwrap(), Gate::new());
        let finish = finished.clone();
        let handler = move |message: Message<u64>| async move {
            log.push(message.payload)?;
            // With more than one thread, the runtime goes on without this one.
            let block = || blocked.lock().unwrap().recv().unwrap_err();
            let _ = if threads > 1 { tokio::task::block_in_place(block) } else { block() };
            finish.cancel();
            Ok(())
        };
        queue.subscribe(&JOBS).timeout(timeout).handle(handler).await.unwrap();
        finished.cancelled().await;
        queue.shutdown().await;
    };
    std::thread::spawn(move || {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(threads).enable_all().build().unwrap().block_on(run);
    });
    (started, unblock)
}

/// Waits until `queue`, which must be the newest instance, has been beating for so many timeouts.
async fn outlast(db: &Db, timeouts: u32) {
    let age =
        "SELECT TIMESTAMPDIFF(MICROSECOND, MAX(started_at), UTC_TIMESTAMP(6)) FROM mq_instance";
    wait_for(true, async || {
        u128::from(db.number(age).await) > (STUCK_TIMEOUT * timeouts).as_micros()
    })
    .await;
}

#[tokio::test]
async fn a_handler_that_blocks_its_runtime_runs_once() {
    let db = Db::new().await;
    let (started, unblock) = blocking_instance(&db, 1, HOUR);
    db.plant(1, "topic, payload", "'jobs', n").await;
    started.reach(1).await;
    let rival = db.queue_with(quick).await;
    let taken = record(rival.subscribe(&JOBS)).await;
    db.round_trip(&rival).await;
    outlast(&db, 3).await;

    drop(unblock);
    db.wait_count("topic = 'jobs' AND status = 2 AND failures IS NULL", 1).await;
    assert_eq!((started.len(), taken.len()), (1, 0));
}

#[tokio::test]
async fn a_handler_that_blocks_past_its_timeout_gives_up_its_message() {
    let case = async |threads: usize, reason: &str| {
        let db = Db::new().await;
        let (started, _unblock) = blocking_instance(&db, threads, ms(500));
        db.plant(1, "topic, payload", "'jobs', n").await;
        started.reach(1).await;
        record(db.queue_with(quick).await.subscribe(&JOBS)).await.reach(1).await;
        assert!(db.failures(1).await[0].contains(reason));
    };
    tokio::join!(case(1, "lost its heartbeat"), case(2, "blocks its thread"));
}

#[tokio::test]
async fn nothing_is_taken_from_an_instance_whose_heartbeat_advances_whatever_the_clock_says() {
    let db = Db::new().await;
    // Every heartbeat is written as if the clock had since stepped an hour forward.
    db.run(
        "CREATE TRIGGER stepped BEFORE UPDATE ON mq_instance FOR EACH ROW
        SET NEW.expires_at = NEW.expires_at - INTERVAL 59 MINUTE",
    )
    .await;
    let (seen, gate) = record_and_wait(db.queue_with(quick).await.subscribe(&JOBS)).await;
    db.plant(1, "topic, payload", "'jobs', n").await;
    seen.reach(1).await;
    let rival = db.queue_with(quick).await;
    let taken = record(rival.subscribe(&JOBS)).await;
    db.round_trip(&rival).await;
    outlast(&db, 3).await;

    gate.cancel();
    db.wait_count("topic = 'jobs' AND status = 2 AND failures IS NULL", 1).await;
    assert_eq!(taken.len(), 0);
}

#[tokio::test]
async fn the_messages_of_a_silent_instance_are_taken_though_the_clock_calls_it_live() {
    let db = Db::new().await;
    let queue = db.queue_with(quick).await;
    queue.declare(&JOBS, [DEFAULT_GROUP]).await.unwrap();
    db.run(
        "INSERT INTO mq_instance (id, host, pid, server, group_ids, expires_at)
        VALUES (1, 'gone', 1, '', '[1]', UTC_TIMESTAMP() + INTERVAL 1 HOUR)",
    )
    .await;
    db.plant(1, "topic, payload, status, owner, group_id", "'jobs', 7, 1, 1, 1").await;
    assert_eq!(record(queue.subscribe(&JOBS)).await.take(1).await, [7]);
}
