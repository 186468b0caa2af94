use futures_util::future::join_all;

use crate::support::*;

fn keyed(n: u64, key: &str) -> Outgoing<u64> {
    Outgoing::new(&n).dedup_key(key)
}

#[tokio::test]
async fn a_second_send_returns_the_first_id_and_leaves_the_transaction_usable() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let seen = record(queue.subscribe(&JOBS)).await;

    // These snapshots are older than the first message.
    let (mut ours, mut plain) = (queue.begin().await.unwrap(), db.pool.begin().await.unwrap());
    for conn in [&mut *ours, &mut *plain] {
        if conn.execute("SELECT @@innodb_snapshot_isolation").await.is_ok() {
            conn.execute("SET innodb_snapshot_isolation = ON").await.unwrap();
        }
        conn.execute("SELECT COUNT(*) FROM mq_dedup").await.unwrap();
    }
    let first = send_all(&queue, [keyed(1, "k")]).await[0];
    assert!(!first.duplicate);

    // Both stay open, so mere duplicates do not wait for each other.
    let second = queue.send(&mut ours, &JOBS, &2).dedup_key("k").await.unwrap();
    let third = in_time(queue.send(&mut plain, &JOBS, &3).dedup_key("k")).await.unwrap();
    assert_eq!([second, third].map(|sent| (sent.id, sent.duplicate)), [(first.id, true); 2]);
    in_time(send_all(&queue, [keyed(4, "j"), keyed(5, "k "), keyed(6, "K")])).await;
    write_effect(&mut ours, 2).await.unwrap();
    write_effect(&mut plain, 3).await.unwrap();
    ours.commit().await.unwrap();
    plain.commit().await.unwrap();

    db.wait_status(DONE, 4).await;
    assert_eq!(
        (seen.sorted(), db.count("TRUE").await, db.effects().await),
        (vec![1, 4, 5, 6], 4, vec![2, 3])
    );
}

#[tokio::test]
async fn a_rolled_back_send_does_not_take_the_key_and_topics_do_not_share_keys() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let mut tx = queue.begin().await.unwrap();
    queue.send(&mut tx, &JOBS, &1).dedup_key("k").await.unwrap();
    tx.rollback().await.unwrap();

    let mut tx = queue.begin().await.unwrap();
    assert!(!queue.send(&mut tx, &JOBS, &2).dedup_key("k").await.unwrap().duplicate);
    assert!(!queue.send(&mut tx, &OTHER, &2).dedup_key("k").await.unwrap().duplicate);
    assert!(queue.send(&mut tx, &JOBS, &3).dedup_key("k").await.unwrap().duplicate);
}

#[tokio::test]
async fn a_key_is_held_whatever_the_status_and_stalls_nothing() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let handler = |message: Message<u64>| async move {
        match message.payload {
            1 => std::future::pending().await,
            3 => Err(Failure::permanent("no")),
            _ => Ok(()),
        }
    };
    queue.subscribe(&JOBS).concurrency(2).handle(handler).await.unwrap();
    let messages = || {
        [keyed(0, "pending").delay(HOUR), keyed(1, "running"), keyed(2, "done"), keyed(3, "dead")]
    };
    let first = send_all(&queue, messages()).await;
    wait_for(range(4), async || db.numbers("SELECT status FROM mq_message ORDER BY id").await)
        .await;

    let again = send_all(&queue, messages()).await;
    assert!(first.iter().zip(again).all(|(first, again)| again.duplicate && again.id == first.id));
    send(&queue, 4).await;
    db.wait_status(DONE, 2).await;
    db.wait_status(PENDING, 1).await;
}

#[tokio::test]
async fn each_message_of_a_batch_gets_its_own_result() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (mut rng, mut ids) = (fastrand::Rng::with_seed(8), std::collections::HashMap::new());
    let mut stored = Vec::new();
    for size in [1, 5, 40, 700, 700] {
        let keys: Vec<Option<u64>> =
            (0..size).map(|_| Some(rng.u64(0..1000)).filter(|key| key % 5 > 0)).collect();
        let message =
            |key: &Option<u64>| key.map_or(Outgoing::new(&0), |key| keyed(key, &key.to_string()));
        for (key, sent) in keys.iter().zip(send_all(&queue, keys.iter().map(message)).await) {
            let first = key.and_then(|key| ids.get(&key));
            assert_eq!((sent.duplicate, sent.id), (first.is_some(), *first.unwrap_or(&sent.id)));
            stored.extend((!sent.duplicate).then_some(sent.id));
            ids.extend(key.map(|key| (key, sent.id)));
        }
    }
    assert_eq!(db.numbers("SELECT id FROM mq_message ORDER BY id").await, stored);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_senders_store_each_key_once() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let race = async |racer: u64| {
        let mut won = 0;
        for key in 0..30u64 {
            loop {
                let mut tx = db.pool.begin().await.unwrap();
                match queue.send(&mut tx, &JOBS, &key).dedup_key(key.to_string()).await {
                    // A rollback is what can make two waiters deadlock.
                    Ok(_) if racer < 2 => break,
                    Ok(sent) => {
                        won += u64::from(!sent.duplicate);
                        break tx.commit().await.unwrap();
                    }
                    Err(Error::TransactionLost(_)) => tx.rollback().await.unwrap(),
                    Err(error) => panic!("{error}"),
                }
            }
        }
        won
    };
    assert_eq!(join_all((0..8).map(race)).await.iter().sum::<u64>(), 30);
    assert_eq!(db.numbers("SELECT payload FROM mq_message ORDER BY payload + 0").await, range(30));
}
