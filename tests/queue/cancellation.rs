//! Futures that are dropped at every point where they can be.

use std::task::Poll;

use crate::admin_changes::by;
use crate::support::proxy::Proxy;
use crate::support::*;

/// The proxy runs on the test's own thread, so every round trip through it has to wait.
async fn pool_of_one(db: &Db) -> sqlx::MySqlPool {
    let options = (*Proxy::to(db).await.pool.connect_options()).clone();
    sqlx::mysql::MySqlPoolOptions::new().max_connections(1).connect_with(options).await.unwrap()
}

/// Drops the future when it has waited `waits` times. Returns its output if it finished before.
async fn cut_short<T>(waits: usize, future: impl IntoFuture<Output = T>) -> Option<T> {
    let (mut future, mut waited) = (std::pin::pin!(future.into_future()), 0);
    std::future::poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if waited == waits => Poll::Ready(None),
        Poll::Pending => (waited += 1, Poll::Pending).1,
    })
    .await
}

#[tokio::test]
async fn a_transaction_dropped_at_any_point_leaves_a_pool_of_one_clean() {
    let db = Db::new().await;
    for waits in 0.. {
        // A new pool each time, so that the drop also meets statements being prepared.
        let pool = pool_of_one(&db).await;
        let queue = db.queue_on(pool.clone(), |_| ()).await;
        let topic = Topic::parse(format!("cut.{waits}")).unwrap();
        let finished = cut_short(waits, async {
            let mut tx = queue.begin().await.unwrap();
            write_effect(&mut tx, waits as u64).await.unwrap();
            queue.send(&mut tx, &topic, &0).dedup_key("k").await.unwrap();
            queue.send_batch(&mut tx, &topic, &range(39)).await.unwrap();
            tx.commit().await.unwrap();
        });
        let finished = finished.await.is_some();

        in_time(pool.execute("INSERT INTO mq_message (topic, payload) VALUES ('after', '')"))
            .await
            .unwrap();
        assert_eq!(db.count("topic = 'after'").await, waits as u64 + 1);
        in_time(send(&queue, 0)).await;
        let written = db.effects().await.contains(&(waits as u64));
        assert_eq!(db.count(&format!("topic = '{topic}'")).await, 40 * u64::from(written));
        pool.close().await;
        if finished {
            assert!(written && waits > 5);
            return;
        }
    }
}

#[tokio::test]
async fn every_other_call_dropped_at_any_point_leaves_a_pool_of_one_clean() {
    let db = Db::new().await;
    let pool = pool_of_one(&db).await;
    let queue = db.queue_on(pool.clone(), |_| ()).await;
    let timer = |key: &str| Outgoing::new(&0).delay(HOUR).dedup_key(key);
    send_all(&queue, [timer("cancelled"), timer("moved")]).await;
    let mut sent = 0;
    for call in ["start", "amend", "admin"] {
        for waits in 0.. {
            let finished = cut_short(waits, async {
                match call {
                    "start" => drop(Queue::new(pool.clone()).await.unwrap()),
                    "admin" => {
                        queue.declare(&OTHER, ["g"]).await.unwrap();
                        queue.admin().pause("other", None, &by()).await.unwrap();
                    }
                    _ => {
                        let mut tx = queue.begin().await.unwrap();
                        let cancelled = queue.cancel(&mut tx, &JOBS, "cancelled").await.unwrap();
                        let moved = queue.reschedule(&mut tx, &JOBS, "moved").delay(ms(0)).await;
                        assert_eq!([cancelled, moved.unwrap()], [Amended::InTime; 2]);
                        tx.rollback().await.unwrap();
                    }
                }
            });
            let finished = finished.await.is_some();

            // Through the pool first: a transaction that was left open would hide this row.
            let insert = "INSERT INTO mq_message (topic, payload) VALUES ('jobs', '1')";
            in_time(pool.execute(insert)).await.unwrap();
            assert_eq!(db.count("payload = '1'").await, sent + 1);
            in_time(send(&queue, 1)).await;
            sent += 2;
            assert_eq!(db.count("payload = '1'").await, sent);
            assert_eq!(db.count("status = 0 AND execute_at > UTC_TIMESTAMP(6)").await, 2);
            if finished {
                assert!(waits > 3, "{call}");
                break;
            }
        }
    }
}

#[tokio::test]
async fn our_transaction_refuses_to_commit_half_a_send() {
    let db = Db::new().await;
    let queue = db.queue().await;
    for waits in 0.. {
        let mut tx = queue.begin().await.unwrap();
        let sent = cut_short(waits, queue.send_batch(&mut tx, &JOBS, &range(600))).await;
        assert_eq!(tx.commit().await.is_ok(), sent.is_some());
        assert_eq!(db.count("TRUE").await, 600 * u64::from(sent.is_some()));
        if sent.is_some() {
            return;
        }
    }
}

#[tokio::test]
async fn a_dropped_send_in_a_plain_transaction_is_all_or_nothing() {
    let db = Db::new().await;
    let (queue, pool) = (db.queue().await, pool_of_one(&db).await);
    let messages = || (0..40).map(|n| Outgoing::new(&n).dedup_key(n.to_string()));
    // sqlx cannot survive a drop while it prepares any statement, so these are prepared first.
    let mut tx = pool.begin().await.unwrap();
    queue.send_all(&mut tx, &JOBS, messages()).await.unwrap();
    tx.rollback().await.unwrap();

    let mut undone = 0;
    for waits in 0.. {
        let mut tx = pool.begin().await.unwrap();
        write_effect(&mut tx, waits as u64).await.unwrap();
        let sent = cut_short(waits, queue.send_all(&mut tx, &JOBS, messages())).await;
        let committed = in_time(tx.commit()).await.is_ok();

        let (stored, keys) =
            (db.count("TRUE").await, db.number("SELECT COUNT(*) FROM mq_dedup").await);
        assert!(stored == keys && [0, 40].contains(&stored), "{stored} messages, {keys} keys");
        assert_eq!(db.effects().await.contains(&(waits as u64)), committed);
        undone += u64::from(committed && stored == 0);
        if sent.is_some() {
            assert!(stored == 40 && undone > 3);
            return;
        }
        db.run("DELETE FROM mq_message; DELETE FROM mq_dedup").await;
    }
}

#[tokio::test]
async fn a_dropped_subscribe_or_shutdown_leaves_no_half() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let subscribe = || queue.subscribe(&JOBS).handle(|_| async { Ok(()) });
    for waits in 0.. {
        if let Some(result) = cut_short(waits, subscribe()).await {
            result.unwrap();
            break;
        }
    }
    send(&queue, 1).await;
    db.wait_status(DONE, 1).await;

    assert!(cut_short(0, queue.shutdown()).await.is_none());
    wait_for(0, async || db.number("SELECT COUNT(*) FROM mq_instance").await).await;
}

#[tokio::test]
async fn a_transaction_dropped_in_a_long_query_ends_though_the_server_hangs_up_without_a_word() {
    let db = Db::new().await;
    let proxy = proxy::Proxy::to(&db).await;
    proxy.rule(|sql| (sql == "ROLLBACK RELEASE").then_some(proxy::Fault::LoseReply));
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let mut tx = queue.begin().await.unwrap();
    write_effect(&mut tx, 1).await.unwrap();
    tokio::time::timeout(ms(200), tx.execute("DO SLEEP(3)")).await.unwrap_err();
    drop(tx);
    let is_free = async || db.pool.execute("SELECT 1 FROM effects FOR UPDATE NOWAIT").await.is_ok();
    wait_for(true, is_free).await;
}
