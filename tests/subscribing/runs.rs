//! Several messages of one ordering key in a batch.

use crate::batch_transactions::{commit_all, write_effects};
use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

type Batch = Vec<Message<u64>>;

fn payloads(messages: &Batch) -> Vec<u64> {
    messages.iter().map(|message| message.payload).collect()
}

/// Sends 0 to `count` on `keys` keys in turn.
async fn send_keyed(queue: &Queue, count: u64, keys: u64) -> Vec<Sent> {
    send_all(queue, (0..count).map(|n| Outgoing::new(&n).ordering_key((n % keys).to_string())))
        .await
}

fn runs(queue: &Queue) -> SubscribeBuilder<u64> {
    queue.subscribe(&JOBS).many_per_key()
}

async fn statuses(db: &Db) -> Vec<u64> {
    db.numbers("SELECT status FROM mq_message ORDER BY id").await
}

/// Subscribes with a handler that logs its batches, and fails the messages that `fails` picks.
async fn record_batches(
    subscription: SubscribeBuilder<u64>,
    fails: fn(&Message<u64>) -> bool,
) -> Log<Vec<u64>> {
    let (seen, log) = Log::pair();
    let handler = move |messages: Batch| async move {
        log.push(payloads(&messages)).unwrap();
        messages.iter().map(|it| if fails(it) { Err("no".into()) } else { Ok(()) }).collect()
    };
    subscription.handle_batch_each(10, ms(0), handler).await.unwrap();
    seen
}

#[tokio::test]
async fn a_batch_has_runs_of_each_key_in_order_and_the_keys_are_freed() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_keyed(&queue, 10, 2).await;
    let seen = record_batches(runs(&queue), |_| false).await;
    db.wait_count(&format!("state = {}", state::DONE), 10).await;
    assert_eq!(seen.all(), [[0, 2, 4, 6, 8, 1, 3, 5, 7, 9]]);
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_order").await, 0);
    let limited = runs(&queue).replace().global_concurrency(5).handle(|_| async { Ok(()) }).await;
    assert!(matches!(limited, Err(Error::InvalidInput(_))));
}

#[tokio::test]
async fn keys_with_one_hash_have_runs_of_their_own() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_all(
        &queue,
        (0..4).map(|n| Outgoing::new(&n).ordering_key(["plumless", "buckeroo"][n as usize % 2])),
    )
    .await;
    let seen = record_batches(runs(&queue).max_retries(0), |it| it.payload == 0).await;
    wait_for(vec![3, 2, 0, 2], async || statuses(&db).await).await;
    assert_eq!(seen.all(), [[0, 2, 1, 3]]);
}

#[tokio::test]
async fn nothing_after_a_failure_is_done_until_its_retry_succeeds() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_keyed(&queue, 6, 1).await;
    let seen = record_batches(runs(&queue), |it| it.payload == 2 && it.retry_count < 2).await;
    db.wait_status(DONE, 6).await;
    assert_eq!(seen.all(), [vec![0, 1, 2, 3, 4, 5], vec![2], vec![2], vec![3, 4, 5]]);
    assert_eq!(
        db.numbers("SELECT retry_count FROM mq_message ORDER BY id").await,
        [0, 0, 2, 0, 0, 0]
    );
}

#[tokio::test]
async fn a_dead_letter_in_a_run_holds_the_rest_unless_the_group_moves_on() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let sent = send_keyed(&queue, 5, 1).await;
    let seen = record_batches(runs(&queue).max_retries(0), |it| it.payload == 2).await;
    wait_for(vec![2, 2, 3, 0, 0], async || statuses(&db).await).await;
    db.round_trip(&queue).await;
    assert_eq!(seen.len(), 1);
    let mut tx = queue.begin().await.unwrap();
    assert_eq!(
        queue.cancel(&mut tx, &JOBS, Which::Id(sent[4].id)).await.unwrap(),
        Amended::TooLate
    );
    tx.commit().await.unwrap();
    assert_eq!(queue.admin().held_keys(None, 10).await.unwrap().entries[0].id, sent[2].id);

    let moving_on = runs(&queue).replace().max_retries(0).move_on_after_dead_letter();
    let seen = record_batches(moving_on, |it| it.payload == 3).await;
    queue
        .admin()
        .resend(admin::Filter::from(sent[2].id), &admin::By::new("ann", "mended"))
        .await
        .unwrap();
    db.wait_count("topic = 'jobs' AND status = 2", 4).await;
    assert_eq!(seen.all(), [vec![2, 3, 4], vec![4]]);
}

#[tokio::test]
async fn the_handler_sees_nothing_behind_a_message_that_cannot_be_read() {
    for (column, junk) in [("payload", "'{'"), ("headers", "'7'")] {
        let db = Db::new().await;
        let queue = db.queue().await;
        send_keyed(&queue, 4, 1).await;
        db.run(format!("UPDATE mq_message SET {column} = {junk} WHERE payload = '2'")).await;
        let seen = record_batches(runs(&queue).max_retries(0), |_| false).await;
        wait_for(vec![2, 2, 3, 0], async || statuses(&db).await).await;
        assert_eq!(seen.all(), [[0, 1]]);
    }
}

#[tokio::test]
async fn a_poison_message_that_fails_whole_batches_is_the_only_one_to_die() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_keyed(&queue, 5, 1).await;
    let handler = |messages: Batch| async move {
        if payloads(&messages).contains(&3) { Err("no".into()) } else { commit_all(messages).await }
    };
    runs(&queue).max_retries(1).handle_batch(10, ms(0), handler).await.unwrap();
    wait_for(vec![2, 2, 2, 3, 0], async || statuses(&db).await).await;
    assert_eq!(db.effects().await, range(3));
}

#[tokio::test]
async fn a_transaction_settles_only_the_front_of_a_run() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send_keyed(&queue, 5, 1).await;
    let handler = |messages: Batch| async move {
        assert!(matches!(messages[1].begin().await, Err(Error::InvalidInput(_))));
        let with_gap = Message::begin_all([&messages[0], &messages[2]]).await;
        assert!(matches!(with_gap, Err(Error::InvalidInput(_))));
        for part in [&messages[..2], &messages[2..3]] {
            let mut tx = Message::begin_all(part).await?;
            write_effects(&mut tx, part).await?;
            tx.commit().await?;
        }
        Err(Failure::permanent("enough"))
    };
    runs(&queue).handle_batch(10, ms(0), handler).await.unwrap();
    wait_for(vec![2, 2, 2, 3, 0], async || statuses(&db).await).await;
    assert_eq!(db.effects().await, range(3));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_that_crashes_midway_goes_on_in_order_on_another_instance() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let quick = |config: &mut Config| config.stuck_timeout = ms(2000);
    let (first, second) =
        (db.queue_on(proxy.pool.clone(), quick).await, db.queue_with(quick).await);
    // Longer than what the stuck-message reset takes at once.
    send_keyed(&first, 1100, 1).await;
    let (halfway, log) = Log::pair();
    let handler = |messages: Batch| async move {
        let mut tx = Message::begin_all(&messages[..3]).await?;
        write_effects(&mut tx, &messages[..3]).await?;
        tx.commit().await?;
        log.push(messages.len())?;
        std::future::pending().await
    };
    first.declare(&JOBS, [DEFAULT_GROUP]).await.unwrap();
    first.admin().pause("jobs", None, &admin::By::new("ann", "test")).await.unwrap();
    runs(&first).handle_batch(2000, ms(0), handler).await.unwrap();
    db.wait_count(&format!("state = {}", state::BLOCKED), 1099).await;
    first.admin().resume("jobs", None, &admin::By::new("ann", "test")).await.unwrap();
    assert_eq!(halfway.take(1).await, [1100]);
    proxy.rule(|_| Some(Fault::Drop));

    let (admin, by) = (second.admin(), admin::By::new("ann", "test"));
    admin.pause("jobs", None, &by).await.unwrap();
    runs(&second).handle_batch(400, ms(0), commit_all).await.unwrap();
    db.wait_status(PENDING, 1097).await;
    assert_eq!(db.numbers("SELECT payload FROM mq_message WHERE holds_key").await, [3]);
    admin.resume("jobs", None, &by).await.unwrap();
    db.wait_status(DONE, 1100).await;
    assert_eq!(db.numbers("SELECT n FROM effects ORDER BY seq").await, range(1100));
    assert_eq!(db.count("crash_count = 1").await, 1097);
}

#[tokio::test]
async fn a_run_whose_claim_went_unanswered_keeps_its_order() {
    for in_transaction in [false, true] {
        let db = Db::new().await;
        let proxy = Proxy::to(&db).await;
        let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
        send_keyed(&queue, 6, 1).await;
        let (lost, (seen, log)) = (proxy.once("mq:run", Fault::LoseReply), Log::pair());
        let handler = move |messages: Batch| async move {
            log.push(payloads(&messages))?;
            if in_transaction { commit_all(messages).await } else { Ok(()) }
        };
        runs(&queue).handle_batch(10, ms(0), handler).await.unwrap();
        db.wait_status(DONE, 6).await;
        assert!(lost.is_cancelled());
        assert_eq!(seen.all(), [vec![0], vec![1, 2, 3, 4, 5]]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_that_is_interrupted_or_blocks_its_thread_goes_back_in_line() {
    for blocks in [false, true] {
        let db = Db::new().await;
        let queue = db
            .queue_with(|config| (config.shutdown_grace, config.stuck_timeout) = (ms(1), ms(2000)))
            .await;
        send_keyed(&queue, 4, 1).await;
        let ((started, log), (release, held)) = (Log::pair(), std::sync::mpsc::channel::<()>());
        let held = std::sync::Arc::new(parking_lot::Mutex::new(held));
        let handler = move |messages: Batch| async move {
            log.push(messages.len())?;
            if blocks {
                _ = tokio::task::block_in_place(|| held.lock().recv());
            }
            std::future::pending().await
        };
        let timeout = if blocks { ms(50) } else { HOUR };
        runs(&queue)
            .timeout(timeout)
            .retry(Fixed::new(HOUR))
            .handle_batch(10, ms(0), handler)
            .await
            .unwrap();
        assert_eq!(started.take(1).await, [4]);
        if !blocks {
            queue.shutdown().await;
        }
        wait_for(vec![0; 4], async || statuses(&db).await).await;
        assert_eq!(db.numbers("SELECT holds_key FROM mq_message ORDER BY id").await, [1, 0, 0, 0]);
        assert_eq!(db.number("SELECT SUM(retry_count) FROM mq_message").await, u64::from(blocks));
        drop(release);
    }
}

#[tokio::test]
async fn a_message_that_an_operator_cancels_in_a_run_is_closed() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.stuck_timeout = ms(2000)).await;
    let sent = send_keyed(&queue, 4, 1).await;
    let (seen, log) = Log::pair();
    let handler = |messages: Batch| async move {
        log.push(payloads(&messages))?;
        if messages.len() < 4 {
            return Ok(());
        }
        messages[0].stopping().await;
        Err("stopped".into())
    };
    runs(&queue).handle_batch(10, ms(0), handler).await.unwrap();
    seen.reach(1).await;
    queue
        .admin()
        .cancel(admin::Filter::from(sent[3].id), &admin::By::new("ann", "wrong"))
        .await
        .unwrap();
    wait_for(vec![2, 2, 2, 4], async || statuses(&db).await).await;
    assert_eq!(seen.all(), [vec![0, 1, 2, 3], vec![0, 1, 2]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn instances_that_fail_at_random_write_each_key_once_and_in_order() {
    let db = Db::new().await;
    let sender = db.queue().await;
    for _ in 0..2 {
        let handler = |messages: Batch| async move {
            let mut rng = fastrand::Rng::with_seed(
                messages[0].id + u64::from(messages[0].retry_count) * 9999,
            );
            let front =
                &messages[..if rng.bool() { messages.len() } else { rng.usize(0..messages.len()) }];
            if !front.is_empty() {
                let mut tx = Message::begin_all(front).await?;
                write_effects(&mut tx, front).await?;
                tx.commit().await?;
            }
            Err("the rest".into())
        };
        runs(&db.queue().await).max_retries(100).handle_batch(30, ms(0), handler).await.unwrap();
    }
    for part in range(400).chunks(20) {
        send_all(&sender, part.iter().map(|n| Outgoing::new(n).ordering_key((n % 4).to_string())))
            .await;
    }
    db.wait_status(DONE, 400).await;
    let mut expected = range(400);
    expected.sort_by_key(|n| n % 4);
    assert_eq!(db.numbers("SELECT n FROM effects ORDER BY n % 4, seq").await, expected);
}

#[tokio::test]
async fn a_limit_that_an_operator_sets_for_one_tenant_leaves_its_runs_one_message() {
    let change = admin::LimitChange::new;
    for limit in
        [change().concurrency(1), change().rate_limit(admin::RateLimit::new(1000, ms(1000)))]
    {
        let db = Db::new().await;
        let queue = db.queue().await;
        queue.declare(&JOBS, [DEFAULT_GROUP]).await.unwrap();
        let (acme, by) =
            (admin::Filter::new().topic("jobs").tenant("acme"), admin::By::new("a", "b"));
        queue.admin().set_limits(&acme, limit, &by).await.unwrap();
        let three = |tenant, from: u64| {
            (from..from + 3).map(move |n| Outgoing::new(&n).ordering_key(tenant).tenant(tenant))
        };
        send_all(&queue, three("acme", 0)).await;
        let seen = record_batches(runs(&queue), |_| false).await;
        db.wait_status(DONE, 3).await;
        send_all(&queue, three("free", 3)).await;
        db.wait_status(DONE, 6).await;
        assert_eq!(seen.all(), [vec![0], vec![1], vec![2], vec![3, 4, 5]]);
    }
}
