//! One run through every feature, for a test to repeat under its own settings.

use reliable_mq::admin::{By, Filter, Level, Status};
use sqlx::MySqlPool;

use crate::support::*;

/// Quotes and backslashes, which each `sql_mode` reads in its own way.
const AWKWARD: &str = r#"it's "a" \n \ % 😀"#;
const GROUPS: [&str; 2] = ["plain", AWKWARD];
const ORDERED: Topic<u64> = Topic::new("ordered");
const FAILING: Topic<u64> = Topic::new(AWKWARD);
const TICKS: Topic<u64> = Topic::new("ticks");

/// The queue gets only `pool`. The test looks on through `db`.
pub(crate) async fn traffic(db: &Db, pool: &MySqlPool) {
    migrate(pool).await.unwrap();
    create_effects(db).await;
    let queue = db.queue_on(pool.clone(), |config| config.purge_interval = ms(100)).await;
    let (seen, log) = Log::pair();
    let handler = |message: Message<u64>| async move { log.push((message.id, message.payload)) };
    queue.subscribe(&JOBS).handle(handler).await.unwrap();

    // Nothing may wait for this sender.
    let mut open = queue.begin().await.unwrap();
    let late = queue.send(&mut open, &JOBS, &9).dedup_key("open").await.unwrap();
    in_time(async {
        plain_and_batch(&queue, pool, &seen).await;
        deduplicated(&queue, &seen).await;
        delayed_and_cancelled(&queue, &seen).await;
        ordered_exactly_once_in_two_groups(db, &queue).await;
        dead_and_resent(db, &queue).await;
        scheduled_and_limited(&queue).await;
    })
    .await;
    open.commit().await.unwrap();
    assert_eq!(seen.take(1).await, [(late.id, 9)]);

    let findings = admin::doctor(pool).await.unwrap();
    assert!(findings.iter().all(|finding| finding.level != Level::Error), "{findings:#?}");
    purged(db, &queue).await;
    // A loop repeats what fails, so a statement that this server refuses could go unnoticed.
    let health = queue.health().await;
    assert!(health.loops.iter().all(|each| each.last_error.is_none()), "{health:#?}");
    in_time(queue.shutdown()).await;
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_instance").await, 0);
}

pub(crate) async fn create_effects(db: &Db) {
    let columns = "seq SERIAL PRIMARY KEY, grp VARBINARY(128) NOT NULL, n BIGINT NOT NULL";
    db.run(format!("CREATE TABLE IF NOT EXISTS effects ({columns})")).await;
}

async fn plain_and_batch(queue: &Queue, pool: &MySqlPool, seen: &Log<(u64, u64)>) {
    let mut undone = queue.begin().await.unwrap();
    queue.send(&mut undone, &JOBS, &1000).await.unwrap();
    undone.rollback().await.unwrap();

    let mut ids = vec![send(queue, 0).await];
    ids.extend(send_range(queue, 1..40).await.iter().map(|sent| sent.id));
    let mut plain = pool.begin().await.unwrap();
    let sent = queue.send_batch(&mut plain, &JOBS, &range(80)[40..]).await.unwrap();
    ids.extend(sent.iter().map(|sent| sent.id));
    plain.commit().await.unwrap();
    let by_hand = pool.execute("INSERT INTO mq_message (topic, payload) VALUES ('jobs', '80')");
    ids.push(by_hand.await.unwrap().last_insert_id());

    let mut handled = seen.take(81).await;
    handled.sort_unstable();
    assert_eq!(handled, ids.into_iter().zip(0..).collect::<Vec<_>>());
}

async fn deduplicated(queue: &Queue, seen: &Log<(u64, u64)>) {
    let keyed = |n: u64, key: &str| Outgoing::new(&n).dedup_key(key).header(AWKWARD, AWKWARD);
    let first = send_all(queue, [keyed(1, AWKWARD)]).await[0].id;
    assert_eq!(seen.take(1).await, [(first, 1)]);
    let sent = send_all(queue, [keyed(2, AWKWARD), keyed(3, "new"), keyed(4, "new")]).await;
    let results: Vec<_> = sent.iter().map(|sent| (sent.id, sent.duplicate)).collect();
    assert_eq!(results, [(first, true), (sent[1].id, false), (sent[1].id, true)]);
    assert_eq!(seen.take(1).await, [(sent[1].id, 3)]);

    let found = queue.admin().find_by_key(AWKWARD).await.unwrap().remove(0);
    assert_eq!((found.id, &*found.headers[AWKWARD]), (first, AWKWARD));
}

async fn delayed_and_cancelled(queue: &Queue, seen: &Log<(u64, u64)>) {
    let timer = |n: u64| Outgoing::new(&n).delay(HOUR).dedup_key(format!("{AWKWARD}{n}"));
    let timers = send_all(queue, [timer(0), timer(1)]).await;
    let due = SystemTime::now() + ms(150);
    let mut tx = queue.begin().await.unwrap();
    let cancelled = queue.cancel(&mut tx, &JOBS, &*format!("{AWKWARD}0")).await.unwrap();
    let moved = queue.reschedule(&mut tx, &JOBS, Which::Id(timers[1].id)).at(due).await.unwrap();
    assert_eq!([cancelled, moved], [Amended::InTime; 2]);
    tx.commit().await.unwrap();

    assert_eq!(seen.take(1).await, [(timers[1].id, 1)]);
    assert!(SystemTime::now() >= due);
    let cancelled = queue.admin().message(timers[0].id).await.unwrap().unwrap();
    assert_eq!(cancelled.groups[0].status, Status::Closed);
}

async fn ordered_exactly_once_in_two_groups(db: &Db, queue: &Queue) {
    let handler = |message: Message<u64>| async move {
        let mut tx = message.begin().await?;
        let insert = sqlx::query("INSERT INTO effects (grp, n) VALUES (?, ?)");
        insert.bind(&message.group).bind(message.payload).execute(&mut *tx).await?;
        if message.payload == 2 && message.retry_count == 0 {
            return Err("after its write".into());
        }
        Ok(tx.commit().await?)
    };
    for group in GROUPS {
        queue.subscribe(&ORDERED).group(group).concurrency(3).handle(handler).await.unwrap();
    }
    // The last three have no key, and reach the groups by another way.
    let message = |n: u64| match n {
        0..6 => Outgoing::new(&n).ordering_key(AWKWARD),
        _ => Outgoing::new(&n),
    };
    let mut tx = queue.begin().await.unwrap();
    queue.send_all(&mut tx, &ORDERED, (0..9).map(message)).await.unwrap();
    tx.commit().await.unwrap();

    db.wait_count("topic = 'ordered' AND status = 2", 18).await;
    for group in ["grp = 'plain'", "grp <> 'plain'"] {
        let sql = format!("SELECT n FROM effects WHERE {group} ORDER BY IF(n < 6, 0, n), seq");
        assert_eq!(db.numbers(sql).await, range(9));
    }
}

async fn dead_and_resent(db: &Db, queue: &Queue) {
    let ((runs, run), (dead, callback)) = (Log::pair(), Log::pair());
    let handler = |message: Message<u64>| async move {
        run.push(message.retry_count)?;
        if run.len() <= 3 { Err(AWKWARD.into()) } else { Ok(()) }
    };
    let subscription = queue.subscribe(&FAILING).max_retries(2);
    let callback = |dead: DeadLetter| async move { callback.push(dead.reason) };
    subscription.on_dead_letter(callback).handle(handler).await.unwrap();
    let mut tx = queue.begin().await.unwrap();
    let id = queue.send(&mut tx, &FAILING, &0).await.unwrap().id;
    tx.commit().await.unwrap();
    assert_eq!(dead.take(1).await, [AWKWARD]);
    db.wait_count("status = 3 AND callbacks_left = 0", 1).await;

    let (admin, by) = (queue.admin(), By::new(AWKWARD, AWKWARD));
    let filter = Filter::new().topic(AWKWARD).status(Status::Dead).error(AWKWARD);
    let listed = admin.list(&filter, None, 10).await.unwrap().entries;
    assert_eq!(listed.iter().map(|entry| entry.id).collect::<Vec<_>>(), [id]);
    assert_eq!(admin.dead_by_error().await.unwrap()[0].pattern, AWKWARD);
    admin.pause(AWKWARD, None, &by).await.unwrap();
    let stats = admin.stats().await.unwrap();
    let stats = stats.iter().find(|stats| stats.topic == AWKWARD).unwrap();
    assert_eq!((stats.dead.value, stats.topic_paused), (1, true));
    admin.resume(AWKWARD, None, &by).await.unwrap();

    assert_eq!(admin.resend(filter, &by).await.unwrap().changed, 1);
    db.wait_count(&format!("id = {id} AND status = 2"), 1).await;
    assert_eq!(runs.all(), [0, 1, 2, 0]);
    let entry = admin.audit_log(None, 1).await.unwrap().remove(0);
    assert_eq!([&*entry.action, &*entry.who, &*entry.why], ["resend", AWKWARD, AWKWARD]);
}

async fn scheduled_and_limited(queue: &Queue) {
    let limited = queue.subscribe(&TICKS).rate_limit(100, ms(1000)).global_concurrency(2);
    let ticks = record(limited).await;
    queue.schedule(AWKWARD, &TICKS, &7).every(ms(100)).await.unwrap();
    assert_eq!(ticks.take(1).await[0], 7);
    assert_eq!(queue.admin().schedules().await.unwrap()[0].name, AWKWARD);
    assert!(queue.unschedule(AWKWARD).await.unwrap());
}

async fn purged(db: &Db, queue: &Queue) {
    let alone = [JOBS, FAILING, TICKS].map(|topic| (topic, DEFAULT_GROUP));
    for (topic, group) in alone.into_iter().chain(GROUPS.map(|group| (ORDERED, group))) {
        record(queue.subscribe(&topic).group(group).retention(Duration::ZERO).replace()).await;
    }
    for table in ["mq_message", "mq_dedup", "mq_order"] {
        wait_for(0, async || db.number(format!("SELECT COUNT(*) FROM {table}")).await).await;
    }
}
