//! A message goes where its business rows go.

use crate::*;

#[tokio::test]
#[ignore = "needs scripts/test-vitess"]
async fn a_message_lands_with_its_business_row_and_is_handled_there() {
    const PLACED: Topic<u64> = Topic::new("placed");
    const SHIPPED: Topic<u64> = Topic::new("shipped");
    let (shop, pool) = (shop().await, pool("shop"));
    let mut ids = Vec::new();
    for customer in 0..40u64 {
        let key = customer.to_string();
        let sent = match customer % 3 {
            0 => {
                let mut tx = shop.begin().await.unwrap();
                order(&mut tx, customer, "placed").await.unwrap();
                let sent = shop.send(&mut tx, &PLACED, &customer).shard_key(key).await.unwrap();
                tx.commit().await.map(|()| sent).unwrap()
            }
            1 => {
                let mut tx = pool.begin().await.unwrap();
                let sent = shop.send(&mut tx, &PLACED, &customer).shard_key(key).await.unwrap();
                order(&mut tx, customer, "placed").await.unwrap();
                tx.commit().await.map(|()| sent).unwrap()
            }
            _ => {
                order(&mut pool.acquire().await.unwrap(), customer, "placed").await.unwrap();
                shop.publish(&PLACED, &customer).shard_key(key).await.unwrap()
            }
        };
        ids.push(sent.id);
    }

    for shard in SHARDS {
        let (queue, here) = (queue(shard).await, customers(shard, "placed").await);
        assert!(!here.is_empty() && here == payloads(shard, &PLACED).await);
        queue.declare(&PLACED, ["shipping", "audit"]).await.unwrap();
        let ((seen, log), sender) = (Log::pair(), queue.clone());
        let ship = |message: Message<u64>| async move {
            let mut tx = message.begin().await?;
            order(&mut tx, message.payload, "shipped").await?;
            sender.send(&mut tx, &SHIPPED, &message.payload).await?;
            tx.commit().await?;
            log.push((message.payload, message.id))
        };
        queue.subscribe(&PLACED).group("shipping").handle(ship).await.unwrap();
        seen.reach(here.len()).await;
        assert_eq!(seen.sorted(), Vec::from_iter(here.iter().map(|n| (*n, ids[*n as usize]))));
        assert_eq!(customers(shard, "shipped").await, here);
        // Each group's copy has the key, and so has what the handler sent.
        let keyed = "SELECT COUNT(*) FROM mq_message WHERE topic IN ('placed', 'shipped') AND shard_key = payload";
        assert_eq!(numbers(shard, keyed).await, [3 * here.len() as u64]);
        queue.shutdown().await;
    }
}

#[tokio::test]
#[ignore = "needs scripts/test-vitess"]
async fn a_send_that_would_span_shards_fails_and_commits_nothing() {
    const SPANS: Topic<u64> = Topic::new("spans");
    let (shop, pool) = (shop().await, pool("shop"));
    let [here, there] = customers_of_each_shard().await.map(|customers| customers[0]);
    let message = |customer: u64| Outgoing::new(&customer).shard_key(customer.to_string());

    for keys in [vec![there], vec![here, there]] {
        let messages = || keys.iter().copied().map(message);
        let mut tx = shop.begin().await.unwrap();
        order(&mut tx, here, "spans").await.unwrap();
        shop.send_all(&mut tx, &SPANS, messages()).await.unwrap_err();
        assert!(matches!(tx.commit().await, Err(Error::TransactionLost(_))));

        // A careless caller, who goes on after the error.
        let mut tx = pool.begin().await.unwrap();
        order(&mut tx, here, "spans").await.unwrap();
        let sent = shop.send_all(&mut tx, &SPANS, messages()).await;
        assert!(matches!(sent, Err(Error::TransactionLost(_))), "{sent:?}");
        shop.send_all(&mut tx, &SPANS, [message(here)]).await.unwrap_err();
        let _ = tx.commit().await;
    }

    // The business row comes second.
    let mut tx = shop.begin().await.unwrap();
    shop.send_all(&mut tx, &SPANS, [message(there)]).await.unwrap();
    order(&mut tx, here, "spans").await.unwrap_err();
    assert!(matches!(tx.commit().await, Err(Error::TransactionLost(_))));

    // A transaction from another pool, in which vtgate would allow it.
    let mut tx = lax_pool("shop").begin().await.unwrap();
    assert_refused(shop.send_all(&mut tx, &SPANS, [message(there)]).await, "transaction_mode");
    tx.commit().await.unwrap();

    // A session that names a shard would store any row there.
    let shard = queue(SHARDS[0]).await;
    let mut tx = shard.begin().await.unwrap();
    let both = [message(here), message(there)];
    assert_refused(shard.send_all(&mut tx, &SPANS, both).await, "does not belong");
    tx.commit().await.unwrap();
    assert_refused(shard.publish(&SPANS, &0).shard_key(there.to_string()).await, "does not belong");
    assert_refused(shop.publish(&SPANS, &0).await, "shard_key");

    assert_eq!(
        (customers("shop", "spans").await, payloads("shop", &SPANS).await),
        (vec![], vec![])
    );
    shard.publish(&SPANS, &here).shard_key(here.to_string()).await.unwrap();
    assert_eq!(payloads(SHARDS[0], &SPANS).await, [here]);
}

#[tokio::test]
#[ignore = "needs scripts/test-vitess"]
async fn batches_keys_and_large_payloads_go_through_the_whole_keyspace() {
    const TEXTS: Topic<String> = Topic::new("texts");
    let shop = shop().await;
    let customers = customers_of_each_shard().await.map(|customers| customers[0]);
    let texts = ["first".to_owned(), "again".into(), "'\\".repeat(1 << 20)];

    for (customer, shard) in customers.into_iter().zip(SHARDS) {
        let messages = texts.iter().zip(["a", "a", "b"]).map(|(text, key)| {
            Outgoing::new(text).shard_key(customer.to_string()).dedup_key(key).ordering_key("k")
        });
        let mut tx = shop.begin().await.unwrap();
        let sent = shop.send_all(&mut tx, &TEXTS, messages).await.unwrap();
        tx.commit().await.unwrap();

        // The second shard takes the same keys anew.
        let (queue, (seen, log)) = (queue(shard).await, Log::pair());
        let note =
            |message: Message<String>| async move { log.push((message.id, message.payload)) };
        queue.subscribe(&TEXTS).handle(note).await.unwrap();
        assert!(seen.take(2).await == [0, 2].map(|at| (sent[at].id, texts[at].clone())));
        queue.shutdown().await;
    }
}

/// Its session has a reserved connection, with which vtgate takes a savepoint outside a transaction.
#[tokio::test]
#[ignore = "needs scripts/test-vitess"]
async fn a_transaction_that_has_ended_on_a_named_shard_neither_sends_nor_commits() {
    const LOST: Topic<u64> = Topic::new("lost");
    shop().await;
    let queue = queue(SHARDS[0]).await;
    for sends in [true, false] {
        let mut tx = queue.begin().await.unwrap();
        let end = "SET innodb_lock_wait_timeout = 1; SELECT 1 FROM mq_message; ROLLBACK";
        tx.execute(end).await.unwrap();
        let result = match sends {
            true => queue.send(&mut tx, &LOST, &1).await.map(drop),
            false => tx.commit().await,
        };
        assert!(matches!(result, Err(Error::TransactionLost(None))), "{result:?}");
    }
    assert_eq!(
        numbers(SHARDS[0], "SELECT COUNT(*) FROM mq_message WHERE topic = 'lost'").await,
        [0]
    );
}
