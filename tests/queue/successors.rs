//! A settle claims the next message of its ordering key.

use crate::admin_changes::by;
use crate::support::proxy::{Fault, Proxy};
use crate::support::state::BLOCKED;
use crate::support::*;

fn on_key(n: u64) -> Outgoing<u64> {
    Outgoing::new(&n).ordering_key("k")
}

/// Lines up the messages, and holds the handler of the second until the gate opens.
async fn held_at_second(db: &Db, queue: &Queue, messages: Vec<Outgoing<u64>>) -> (Log, Gate) {
    let ((seen, log), gate) = (Log::pair(), Gate::new());
    let (waits, blocked) = (gate.clone(), messages.len() as u64 - 2);
    send_all(queue, messages).await;
    let handler = move |message: Message<u64>| async move {
        log.push(message.payload)?;
        if message.payload == 1 {
            waits.cancelled().await;
        }
        Ok(())
    };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();
    seen.reach(2).await;
    db.wait_count(&format!("state = {BLOCKED}"), blocked).await;
    (seen, gate)
}

#[tokio::test]
async fn a_busy_key_needs_no_commit_for_its_claims_and_survives_a_lost_reply() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let (seen, gate) = held_at_second(&db, &queue, (0..100).map(on_key).collect()).await;
    let lost = proxy.once("mq:settle", Fault::LoseReply);
    gate.cancel();
    assert_eq!(seen.take(100).await, range(100));
    assert!(lost.is_cancelled());
    let claims = proxy.take_statements().iter().filter(|sql| sql.contains("mq:claim")).count();
    assert!(claims < 50, "{claims} claims");
}

#[tokio::test]
async fn a_busy_key_lets_other_messages_have_its_only_handler() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (seen, gate) = held_at_second(&db, &queue, (0..50).map(on_key).collect()).await;
    send(&queue, 99).await;
    gate.cancel();
    let place = seen.take(51).await.iter().position(|n| *n == 99);
    assert!(place < Some(10), "{place:?}");
}

#[tokio::test]
async fn the_next_message_is_not_claimed_past_a_pause_a_shutdown_or_its_deadline() {
    for obstacle in ["pause", "shutdown", "deadline"] {
        let db = Db::new().await;
        let queue = db.queue().await;
        let (seen, gate) = held_at_second(&db, &queue, (0..4).map(on_key).collect()).await;
        match obstacle {
            "pause" => queue.admin().pause("jobs", None, &by()).await.unwrap(),
            "deadline" => {
                db.run("UPDATE mq_message SET expires_at = '2020-01-01' WHERE id > 2").await
            }
            // Polled first, so the shutdown has begun when the handler ends.
            _ => drop(tokio::join!(queue.shutdown(), async { gate.cancel() })),
        }
        gate.cancel();
        db.wait_status(DONE, 2).await;
        assert_eq!(db.count("id > 2 AND owner > 0").await, 0, "{obstacle}");
        assert_eq!(seen.all(), [0, 1], "{obstacle}");
    }
}

#[tokio::test]
async fn a_pause_that_comes_during_a_settle_stops_its_claim_and_keeps_the_key_going() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let (seen, gate) = held_at_second(&db, &queue, (0..4).map(on_key).collect()).await;
    let paused = proxy.once("mq:settle", Fault::Before("UPDATE mq_group SET paused = 1"));
    gate.cancel();
    db.wait_count("id = 2 AND status = 2", 1).await;
    assert!(paused.is_cancelled());
    assert_eq!(db.count("id > 2 AND owner > 0").await, 0);
    assert_eq!(seen.all(), [0, 1]);

    queue.admin().resume("jobs", Some(DEFAULT_GROUP), &by()).await.unwrap();
    assert_eq!(seen.take(4).await, range(4));
}
