//! Claims that are recorded in `mq_claim`, while their messages still look pending.

use reliable_mq::admin::{By, Filter};

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

const WARM_UP: u64 = 300;
const BATCH: u64 = 100;
/// The payload whose handler waits for the gate.
const SLOW: u64 = WARM_UP + 50;
const ALL: u64 = WARM_UP + BATCH;

/// An instance that cannot write brief claims out, until its proxy is told `up`.
pub(crate) async fn hindered(db: &Db) -> (Queue, Proxy) {
    let proxy = Proxy::to(db).await;
    proxy.rule(|sql| sql.contains("mq:lasting").then_some(Fault::Error(1205)));
    let queue = db.queue_on(proxy.pool.clone(), |config| config.stuck_timeout = ms(3000)).await;
    (queue, proxy)
}

/// Shows the subscription that its handlers are quick, and then gives it one batch.
async fn warm_up_and_plant(db: &Db) {
    db.plant(WARM_UP, "topic, payload", "'jobs', n").await;
    db.wait_status(DONE, WARM_UP).await;
    db.plant(BATCH, "topic, payload", &format!("'jobs', n + {WARM_UP}")).await;
}

/// Returns when all is done but [`SLOW`], which runs under a brief claim.
async fn hold_one_briefly(db: &Db, queue: &Queue) -> (Log, Gate) {
    let ((seen, log), gate) = (Log::pair(), Gate::new());
    let opened = gate.clone();
    let handler = |message: Message<u64>| async move {
        if message.payload == SLOW {
            opened.cancelled().await;
        }
        log.push(message.payload)
    };
    queue.subscribe(&JOBS).concurrency(64).handle(handler).await.unwrap();
    warm_up_and_plant(db).await;
    db.wait_status(DONE, ALL - 1).await;
    assert_eq!(db.count("status = 0 AND owner = 0").await, 1);
    (seen, gate)
}

#[tokio::test]
async fn nobody_else_takes_copies_or_closes_a_briefly_claimed_message() {
    let db = Db::new().await;
    let (seen, gate) = hold_one_briefly(&db, &hindered(&db).await.0).await;

    let (rival, _proxy) = hindered(&db).await;
    let stolen = record(rival.subscribe(&JOBS)).await;
    db.round_trip(&rival).await;
    let copied = record(rival.subscribe(&JOBS).group("late")).await;
    db.round_trip(&rival).await;
    let by = By::new("test", "too late");
    let admin = rival.admin();
    let closed = admin.close(Filter::new().status(admin::Status::Pending), &by).await.unwrap();
    assert_eq!((closed.changed, closed.skipped), (0, 1));

    gate.cancel();
    db.wait_count("topic = 'jobs' AND status = 2 AND group_id > 0", ALL).await;
    // No sweep can run here, so the last settle has ended the claim.
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_claim").await, 0);
    assert_eq!((seen.sorted(), stolen.len(), copied.len()), (range(ALL), 0, 0));
}

#[tokio::test]
async fn a_brief_claim_that_lasts_becomes_an_ordinary_one() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let (seen, gate) = hold_one_briefly(&db, &queue).await;
    proxy.up();
    db.wait_status(RUNNING, 1).await;
    wait_for(0, async || db.number("SELECT COUNT(*) FROM mq_claim").await).await;

    gate.cancel();
    db.wait_count("status = 2 AND retry_count = 0", ALL).await;
    assert_eq!(seen.sorted(), range(ALL));
}

#[tokio::test]
async fn the_brief_claim_of_a_vanished_instance_counts_as_a_crash_and_is_fenced() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let (seen, gate) = hold_one_briefly(&db, &queue).await;
    proxy.down();
    gate.cancel();
    seen.reach(ALL as usize).await;

    let survivor = db.queue_with(|config| config.stuck_timeout = ms(1500)).await;
    let give_up = |_| async { Err(Failure::permanent("the survivor's verdict")) };
    survivor.subscribe(&JOBS).handle(give_up).await.unwrap();
    db.wait_count("status = 3 AND failures LIKE '%crashed%'", 1).await;
    proxy.up();
    queue.shutdown().await;
    assert_eq!(db.count("status = 3").await, 1);
}

/// A failover can lose the claim, and give the id to a message that nobody has handled.
#[tokio::test]
async fn a_settle_needs_its_brief_claim() {
    let db = Db::new().await;
    let (queue, _proxy) = hindered(&db).await;
    let (seen, gate) = hold_one_briefly(&db, &queue).await;
    db.run("UPDATE mq_message SET topic = 'other' WHERE status = 0; DELETE FROM mq_claim").await;
    gate.cancel();
    seen.reach(ALL as usize).await;
    queue.shutdown().await;
    assert_eq!(db.count("topic = 'other' AND status = 0").await, 1);
}

#[tokio::test]
async fn a_locked_row_of_a_brief_claim_stays_claimed_until_it_can_be_settled() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let (seen, gate) = hold_one_briefly(&db, &queue).await;
    let id = db.number("SELECT id FROM mq_message WHERE status = 0").await;
    let mut locker = db.pool.begin().await.unwrap();
    let lock = sqlx::query("SELECT 1 FROM mq_message WHERE id = ? AND copy = 0 FOR UPDATE");
    lock.bind(id).execute(&mut *locker).await.unwrap();
    gate.cancel();
    proxy.up();
    db.round_trip(&queue).await;
    assert_eq!(db.count("topic = 'jobs' AND status = 2").await, ALL - 1);
    assert_eq!(db.number("SELECT SUM(unwritten) FROM mq_claim").await, 1);

    locker.rollback().await.unwrap();
    db.wait_count("topic = 'jobs' AND status = 2", ALL).await;
    assert_eq!(seen.sorted(), range(ALL));
}

#[tokio::test]
async fn a_locked_row_of_a_brief_claim_keeps_only_its_own_slot() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let gate = Gate::new();
    let opened = gate.clone();
    let handler = |message: Message<u64>| async move {
        if message.payload >= WARM_UP {
            opened.cancelled().await;
        }
        Ok(())
    };
    queue.subscribe(&JOBS).global_concurrency(BATCH as usize).handle(handler).await.unwrap();
    warm_up_and_plant(&db).await;
    let unwritten = "SELECT COALESCE(SUM(unwritten), 0) FROM mq_claim";
    wait_for(BATCH, async || db.number(unwritten).await).await;
    let id = db.number("SELECT MAX(id) FROM mq_message").await;
    let mut locker = db.pool.begin().await.unwrap();
    let lock = sqlx::query("SELECT 1 FROM mq_message WHERE id = ? AND copy = 0 FOR UPDATE");
    lock.bind(id).execute(&mut *locker).await.unwrap();
    proxy.up();
    db.wait_status(RUNNING, BATCH - 1).await;

    gate.cancel();
    send(&queue, 0).await;
    db.wait_status(DONE, ALL).await;
}

#[tokio::test]
async fn every_ending_works_within_a_brief_claim() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let (seen, log) = Log::pair();
    let handler = |message: Message<u64>| async move {
        match (message.payload.checked_sub(SLOW), message.retry_count) {
            (Some(0), 0) => return Err("once".into()),
            (Some(1), _) => return Err(Failure::permanent("for good")),
            (Some(2), _) => {
                let mut tx = message.begin().await?;
                write_effect(&mut tx, message.payload).await?;
                tx.commit().await?;
            }
            _ => {}
        }
        log.push(message.payload)
    };
    queue.subscribe(&JOBS).concurrency(64).handle(handler).await.unwrap();
    warm_up_and_plant(&db).await;
    db.wait_count("status = 2 AND group_id > 0", ALL - 1).await;
    db.wait_count("status = 3 AND group_id > 0", 1).await;
    seen.reach(ALL as usize - 1).await;
    assert_eq!((db.effects().await, db.count("retry_count > 0").await), (vec![SLOW + 2], 1));
    let mut claims =
        proxy.take_statements().into_iter().filter(|sql| sql.contains("INSERT INTO mq_claim"));
    assert!(claims.next_back().unwrap().contains(&format!(",{BATCH}]]")));
}

#[tokio::test]
async fn a_brief_claim_whose_reply_is_lost_is_given_back() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let lost = proxy.once("INSERT INTO mq_claim", Fault::LoseReply);
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    let seen = record(queue.subscribe(&JOBS).concurrency(64)).await;
    warm_up_and_plant(&db).await;
    db.wait_count("status = 2 AND retry_count = 0 AND failures IS NULL", ALL).await;
    assert!(lost.is_cancelled());
    assert_eq!(seen.sorted(), range(ALL));

    wait_for(0, async || db.number("SELECT COUNT(*) FROM mq_claim").await).await;
}

#[tokio::test]
async fn a_settle_that_races_the_write_out_of_its_claim_is_not_dropped() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let (seen, gate) = hold_one_briefly(&db, &queue).await;
    let id = db.number("SELECT id FROM mq_message WHERE status = 0").await;

    // On a runtime of its own, because the proxy's rule blocks this one while it commits.
    let (options, locked) = (db.options(), Gate::new());
    let ((commit, told), has_locked) = (std::sync::mpsc::channel(), locked.clone());
    let write_out = async move {
        let mut conn = sqlx::ConnectOptions::connect(&options).await.unwrap();
        let sql = format!(
            "BEGIN; UPDATE mq_message m JOIN mq_claim c
            SET m.state = 11, m.status = 1, m.token = c.token, m.owner = c.owner, m.group_id = c.group_id
            WHERE m.id = {id} AND m.copy = 0; DELETE FROM mq_claim"
        );
        conn.execute(sqlx::AssertSqlSafe(sql)).await.unwrap();
        has_locked.cancel();
        told.recv().unwrap();
        conn.execute("COMMIT").await.unwrap();
    };
    let runtime = move || tokio::runtime::Runtime::new().unwrap().block_on(write_out);
    let mut thread = Some(std::thread::spawn(runtime));
    wait_for(true, async || locked.is_cancelled()).await;
    let (raced, has_raced) = Log::pair();
    proxy.rule(move |sql| {
        if let Some(thread) = thread.take_if(|_| sql.contains("FROM mq_claim WHERE token IN")) {
            commit.send(()).unwrap();
            thread.join().unwrap();
            has_raced.push(()).unwrap();
        }
        sql.contains("mq:lasting").then_some(Fault::Error(1205))
    });

    gate.cancel();
    db.wait_status(DONE, ALL).await;
    assert_eq!((raced.len(), seen.sorted()), (1, range(ALL)));
}

#[tokio::test]
async fn a_drain_goes_past_an_older_brief_claim_without_locking_its_rows() {
    let db = Db::new().await;
    let (queue, proxy) = hindered(&db).await;
    let ((seen, log), gate) = (Log::pair(), Gate::new());
    let opened = gate.clone();
    let handler = |message: Message<u64>| async move {
        log.push(message.payload)?;
        if (WARM_UP..ALL).contains(&message.payload) {
            opened.cancelled().await;
        }
        Ok(())
    };
    queue.subscribe(&JOBS).concurrency(4 * BATCH as usize).handle(handler).await.unwrap();
    warm_up_and_plant(&db).await;
    seen.reach(ALL as usize).await;
    assert_eq!(db.count("status = 0 AND owner = 0").await, BATCH);
    let old =
        "SELECT SUM(claimed_at < UTC_TIMESTAMP(6) - INTERVAL 300000 MICROSECOND) FROM mq_claim";
    wait_for(1, async || db.number(old).await).await;
    let slow = db.number(&format!("SELECT id FROM mq_message WHERE payload = '{SLOW}'")).await;

    // These are due before it, and too many for one claim, so the last claim reaches it.
    let (early, values) = (2100, format!("'jobs', n + {ALL}, '2020-01-01'"));
    proxy.take_statements();
    db.plant(early, "topic, payload, execute_at", &values).await;
    seen.reach((ALL + early) as usize).await;
    let statements = proxy.take_statements();
    let is_claim = |sql: &String| sql.contains("mq:claim");
    let (first, last) =
        (statements.iter().position(is_claim), statements.iter().rposition(is_claim));
    let locks =
        statements[first.unwrap()..last.unwrap()].iter().filter(|it| it.contains("no_token"));
    let ranges =
        Vec::from_iter(locks.flat_map(|sql| sql.split("id BETWEEN ").skip(1)).map(|rest| {
            let mut ends = rest.split([' ', ')']).filter_map(|word| word.parse::<u64>().ok());
            ends.next().unwrap()..=ends.next().unwrap()
        }));
    assert!(!ranges.is_empty() && !ranges.iter().any(|ids| ids.contains(&slow)), "{ranges:?}");
    gate.cancel();
    db.wait_status(DONE, ALL + early).await;
}
