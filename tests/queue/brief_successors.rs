//! A settle claims the next messages of many keys briefly. They run while they still look blocked.

use reliable_mq::admin::Filter;

use crate::admin_changes::by;
use crate::brief_claims::hindered;
use crate::support::proxy::{Fault, Proxy};
use crate::support::state::BLOCKED;
use crate::support::*;

/// Enough for a brief claim, and few enough for a subscription's first claim.
const KEYS: u64 = 30;
const ALL: u64 = KEYS * 5;
/// The third message of its key. A payload is one less than its id.
const THIRD: u64 = KEYS * 2 + 7;

/// Has every key's messages in line before the first starts, so that each settle has all the keys.
async fn line_up<F>(
    db: &Db,
    queue: &Queue,
    handler: impl Fn(Message<u64>) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = Result<(), Failure>> + Send + 'static,
{
    queue.declare(&JOBS, [DEFAULT_GROUP]).await.unwrap();
    queue.admin().pause("jobs", None, &by()).await.unwrap();
    queue.subscribe(&JOBS).concurrency(64).handle(handler).await.unwrap();
    send_all(queue, (0..ALL).map(|n| Outgoing::new(&n).ordering_key((n % KEYS).to_string()))).await;
    db.wait_count(&format!("state = {BLOCKED}"), ALL - KEYS).await;
    db.wait_count("holds_key = 1", KEYS).await;
}

async fn resume(queue: &Queue) {
    queue.admin().resume("jobs", None, &by()).await.unwrap();
}

/// Returns when the other keys are done, and [`THIRD`] runs under a brief claim.
async fn hold_third(db: &Db, queue: &Queue) -> (Log, Gate) {
    let ((seen, log), gate) = (Log::pair(), Gate::new());
    let opened = gate.clone();
    let handler = move |message: Message<u64>| {
        let (log, opened) = (log.clone(), opened.clone());
        async move {
            log.push(message.payload)?;
            if message.payload == THIRD {
                opened.cancelled().await;
            }
            Ok(())
        }
    };
    line_up(db, queue, handler).await;
    resume(queue).await;
    db.wait_status(DONE, ALL - 3).await;
    assert_eq!(db.count(&format!("state = {BLOCKED} AND holds_key = 0")).await, 3);
    assert_eq!(of_key(&seen, THIRD), [0, 1, 2]);
    (seen, gate)
}

/// The places in its line of the messages that were seen of this one's key.
fn of_key(seen: &Log, payload: u64) -> Vec<u64> {
    seen.all().into_iter().filter(|n| n % KEYS == payload % KEYS).map(|n| n / KEYS).collect()
}

async fn wait_until_nothing_is_held(db: &Db) {
    let held = "SELECT (SELECT COUNT(*) FROM mq_order) + (SELECT COUNT(*) FROM mq_claim)";
    wait_for(0, async || db.number(held).await).await;
    assert_eq!(db.count("holds_key = 1").await, 0);
}

#[tokio::test]
async fn neither_a_sweep_nor_an_operator_takes_the_key_from_a_briefly_claimed_successor() {
    let db = Db::new().await;
    let (queue, _proxy) = hindered(&db).await;
    let (seen, gate) = hold_third(&db, &queue).await;
    let admin = queue.admin();
    assert!(matches!(admin.close(THIRD + 1, &by()).await, Err(Error::Refused(_))));
    let first = Filter::from(THIRD + 1 - 2 * KEYS).group(DEFAULT_GROUP);
    assert_eq!(admin.replay(first, &by()).await.unwrap().changed, 1);
    db.wait_count(&format!("state = {BLOCKED}"), 4).await;

    // A key with no holder shows when a sweep has run.
    db.run("INSERT INTO mq_order SELECT id, 'orphan', 0 FROM mq_group WHERE topic = 'jobs'").await;
    let proxy = Proxy::to(&db).await;
    proxy.rule(|sql| sql.contains("mq:lasting").then_some(Fault::Error(1205)));
    let rival = db.queue_on(proxy.pool.clone(), |config| config.purge_interval = ms(50)).await;
    let stolen = record(rival.subscribe(&JOBS)).await;
    wait_for(1, async || db.number("SELECT COUNT(*) FROM mq_order").await).await;
    assert_eq!((db.count(&format!("state = {BLOCKED}")).await, stolen.len()), (4, 0));
    let busy = reliable_mq::testing::run_until_idle(&rival, ms(100)).await.unwrap_err();
    assert!(busy.to_string().contains("is running"), "{busy}");
    rival.shutdown().await;

    gate.cancel();
    db.wait_count("topic = 'jobs' AND status = 2", ALL).await;
    assert_eq!(of_key(&seen, THIRD), [0, 1, 2, 0, 3, 4]);
    wait_until_nothing_is_held(&db).await;
}

#[tokio::test]
async fn a_successor_that_lasts_gets_an_ordinary_claim_and_shows_that_it_holds_its_key() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let (seen, gate) = hold_third(&db, &queue).await;
    proxy.up();
    db.wait_count("status = 1 AND holds_key = 1", 1).await;
    gate.cancel();
    db.wait_status(DONE, ALL).await;
    assert_eq!(of_key(&seen, THIRD), range(5));
    wait_until_nothing_is_held(&db).await;
}

#[tokio::test]
async fn the_successor_of_a_vanished_instance_runs_again_first_even_if_its_claim_was_deleted() {
    for deleted in [false, true] {
        let db = Db::new().await;
        let (queue, proxy) = hindered(&db).await;
        let _held = hold_third(&db, &queue).await;
        proxy.down();
        if deleted {
            db.run("DELETE FROM mq_claim").await;
        }
        let quick = |it: &mut Config| (it.purge_interval, it.stuck_timeout) = (ms(50), ms(1500));
        let survivor = db.queue_with(quick).await;
        let seen = record(survivor.subscribe(&JOBS)).await;
        assert_eq!(seen.take(3).await, [THIRD, THIRD + KEYS, THIRD + 2 * KEYS]);
        assert_eq!(db.count("failures LIKE '%crashed%'").await, u64::from(!deleted));
    }
}

#[tokio::test]
async fn every_ending_of_a_briefly_claimed_successor_keeps_the_order() {
    for ending in ["retry", "dead", "transaction"] {
        let db = Db::new().await;
        let (queue, proxy) = hindered(&db).await;
        let (seen, log) = Log::pair();
        let handler = move |message: Message<u64>| {
            let log = log.clone();
            async move {
                log.push(message.payload)?;
                match (ending, message.payload, message.retry_count) {
                    ("retry", THIRD, 0) => Err("once".into()),
                    ("dead", THIRD, _) => Err(Failure::permanent("for good")),
                    ("transaction", THIRD, _) => Ok(message.begin().await?.commit().await?),
                    _ => Ok(()),
                }
            }
        };
        line_up(&db, &queue, handler).await;
        resume(&queue).await;
        if ending == "dead" {
            db.wait_status(DONE, ALL - 3).await;
            db.wait_count("status = 3 AND holds_key = 1", 1).await;
            assert_eq!(of_key(&seen, THIRD), [0, 1, 2]);
            queue.admin().close(Filter::new().status(admin::Status::Dead), &by()).await.unwrap();
        }
        db.wait_count("status IN (2, 4)", ALL).await;
        let expected = if ending == "retry" { vec![0, 1, 2, 2, 3, 4] } else { range(5) };
        assert_eq!(of_key(&seen, THIRD), expected, "{ending}");
        assert_eq!(of_key(&seen, THIRD + 1), range(5), "{ending}");
        wait_until_nothing_is_held(&db).await;
        let third_round = format!("[[0,{},{KEYS}]]", 2 * KEYS + 1);
        assert!(proxy.take_statements().iter().any(|sql| sql.contains(&third_round)), "{ending}");
    }
}

#[tokio::test]
async fn a_pause_or_a_lost_reply_at_a_brief_claim_of_successors_skips_and_repeats_nothing() {
    for pauses in [true, false] {
        let db = Db::new().await;
        let proxy = Proxy::to(&db).await;
        let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
        let (seen, log) = Log::pair();
        line_up(&db, &queue, move |message| std::future::ready(log.push(message.payload))).await;
        let pause = Fault::Before("UPDATE mq_group SET paused = 1");
        let fired =
            proxy.once("INSERT INTO mq_claim", if pauses { pause } else { Fault::LoseReply });
        resume(&queue).await;
        if pauses {
            db.wait_status(DONE, KEYS).await;
            assert_eq!(db.count("status = 0 AND holds_key = 1").await, KEYS);
            assert_eq!(seen.sorted(), range(KEYS));
            queue.admin().resume("jobs", Some(DEFAULT_GROUP), &by()).await.unwrap();
        }
        db.wait_count("status = 2 AND failures IS NULL", ALL).await;
        assert!(fired.is_cancelled());
        (0..KEYS).for_each(|key| assert_eq!(of_key(&seen, key), range(5)));
        wait_until_nothing_is_held(&db).await;
    }
}
