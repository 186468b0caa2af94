//! The database's clock steps, as after a correction by NTP or a move of its virtual machine.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::private::Server;
use crate::support::*;

const KEYS: u64 = 10;

/// Waits until the instance that started first has written heartbeats for longer than its timeout.
async fn a_timeout_of_heartbeats(db: &Db) {
    let sql = "SELECT CAST(expires_at AS CHAR) FROM mq_instance ORDER BY started_at LIMIT 1";
    for _ in 0..7 {
        let before = db.texts(sql, 0).await;
        wait_for(true, async || db.texts(sql, 0).await != before).await;
    }
}

#[tokio::test]
async fn a_step_forward_takes_nothing_from_a_healthy_instance() {
    let mut server = Server::take().await;
    let db = Db::on(server.options()).await;
    let ((started, start), (overlaps, overlap)) = (Log::pair(), Log::pair());
    let (running, gate) = (Arc::new(Mutex::new(HashSet::new())), Gate::new());
    let mut queues = Vec::new();
    // With unlike timeouts, the instance that looks often sees the other's heartbeat as expired
    // before the next one is written.
    for stuck_timeout in [ms(1500), Config::default().stuck_timeout] {
        let queue = db.queue_with(|config| config.stuck_timeout = stuck_timeout).await;
        let (start, overlap, running, gate) =
            (start.clone(), overlap.clone(), running.clone(), gate.clone());
        let handler = |message: Message<u64>| async move {
            if !running.lock().insert(message.payload % KEYS) {
                overlap.push(message.payload)?;
            }
            start.push(message.payload)?;
            gate.cancelled().await;
            running.lock().remove(&(message.payload % KEYS));
            Ok(())
        };
        // Neither has room for every key, so both are at work.
        queue.subscribe(&JOBS).concurrency(KEYS as usize - 2).handle(handler).await.unwrap();
        queues.push(queue);
        wait_for(queues.len() as u64, async || db.number("SELECT COUNT(*) FROM mq_instance").await)
            .await;
    }
    let ordered = |n: u64| Outgoing::new(&n).ordering_key((n % KEYS).to_string());
    send_all(&queues[1], (0..KEYS * 3).map(ordered)).await;
    started.reach(KEYS as usize).await;
    // An instance judges no other until it has had the database for its own timeout.
    a_timeout_of_heartbeats(&db).await;

    // Twice, since a heartbeat may happen to come just after a step.
    for offset in [20, 40] {
        server.set_clock(offset).await;
    }
    a_timeout_of_heartbeats(&db).await;
    gate.cancel();
    db.wait_status(DONE, KEYS * 3).await;
    assert_eq!((started.sorted(), overlaps.all()), (range(KEYS * 3), vec![]));
    let mut by_key = started.all();
    by_key.sort_by_key(|n| n % KEYS);
    assert!(by_key.chunks(3).all(|key| key.is_sorted()), "{by_key:?}");
    assert_eq!(db.count("crash_count > 0 OR retry_count > 0").await, 0);
}

#[tokio::test]
async fn steps_either_way_give_a_schedule_no_wrong_lost_or_doubled_tick() {
    let mut server = Server::take().await;
    let db = Db::on(server.options()).await;
    // The older definition looks far more often than the newer one writes its heartbeat.
    for (payload, stuck_timeout) in [(1, ms(500)), (2, ms(3000))] {
        let queue = db.queue_with(|config| config.stuck_timeout = stuck_timeout).await;
        let schedule = queue.schedule("tick", &OTHER, &payload).catch_up(CatchUp::UpTo(1000));
        schedule.every(ms(100)).await.unwrap();
    }
    let by_the_older = db.count("payload = '1'").await;
    for offset in [20, 17] {
        server.set_clock(offset).await;
        let before = db.count("TRUE").await;
        wait_for(true, async || db.count("TRUE").await > before + 5).await;
    }
    let ticks = db.numbers("SELECT sort_key DIV 1000 FROM mq_message ORDER BY id").await;
    assert!(
        ticks.len() > 200 && ticks.windows(2).all(|pair| pair[1] == pair[0] + 100),
        "{ticks:?}"
    );
    assert_eq!(db.count("payload = '1'").await, by_the_older);
}
