use crate::admin_changes::by;
use crate::support::proxy::{Fault, Proxy};
use crate::support::worker::{Script, Worker};
use crate::support::*;

/// The due time of each message, in milliseconds.
pub(crate) async fn ticks(db: &Db) -> Vec<u64> {
    db.numbers("SELECT sort_key DIV 1000 FROM mq_message WHERE topic = 'other' ORDER BY id").await
}

pub(crate) async fn more_ticks(db: &Db, count: usize) {
    let before = ticks(db).await.len();
    wait_for(true, async || ticks(db).await.len() >= before + count).await;
}

#[tokio::test]
async fn each_tick_makes_one_message_while_processes_are_killed_and_frozen() {
    let db = Db::new().await;
    let script = Script { tick: Some(ms(100)), ..Script::new(1) };
    let (mut workers, mut rng) =
        ([(); 3].map(|()| Worker::start(&db, &script)), fastrand::Rng::with_seed(13));
    for round in 0..12 {
        more_ticks(&db, 2).await;
        // Close to the next tick, when a process may hold the schedule.
        let into_tick = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_millis() % 100;
        sleep(ms(u64::from(100 - into_tick) + rng.u64(0..4))).await;
        if round % 2 == 0 {
            workers[round % 3] = Worker::start(&db, &script);
        } else {
            workers[round % 3].signal("STOP");
            more_ticks(&db, 2).await;
            workers[round % 3].signal("CONT");
        }
    }
    let ticks = ticks(&db).await;
    assert!(ticks.windows(2).all(|pair| pair[1] == pair[0] + 100), "{ticks:?}");
}

#[tokio::test]
async fn a_lost_reply_doubles_no_tick_and_a_retry_keeps_its_scheduled_time() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let (queue, (seen, log)) = (db.queue_on(proxy.pool.clone(), |_| ()).await, Log::pair());
    let hit = proxy.once("UPDATE mq_schedule", Fault::LoseReply);
    let schedule = queue.schedule("report", &JOBS, &7).catch_up(CatchUp::UpTo(100));
    schedule.cron("* * * * * *", "Asia/Kathmandu").await.unwrap();
    let handler = |message: Message<u64>| async move {
        match message.retry_count {
            0 => Err("again".into()),
            _ => log.push((message.scheduled_at().unwrap(), message.payload)),
        }
    };
    db.queue().await.subscribe(&JOBS).handle(handler).await.unwrap();
    seen.reach(3).await;

    let seen = seen.sorted();
    assert!(
        hit.is_cancelled()
            && seen[0].0.duration_since(SystemTime::UNIX_EPOCH).unwrap().subsec_nanos() == 0
    );
    assert_eq!(seen[..3], [0, 1, 2].map(|second| (seen[0].0 + ms(1000) * second, 7)));
}

#[tokio::test]
async fn after_downtime_it_sends_one_none_or_all_up_to_a_bound() {
    let db = Db::new().await;
    let decade = HOUR * 24 * 365 * 10;
    let register = async || {
        let queue = db.queue().await;
        for (payload, catch_up) in [(0, CatchUp::None), (1, CatchUp::One), (3, CatchUp::UpTo(3))] {
            queue
                .schedule(payload.to_string(), &OTHER, &payload)
                .catch_up(catch_up)
                .every(decade)
                .await
                .unwrap();
        }
        queue
    };
    register().await.shutdown().await;
    db.run("UPDATE mq_schedule SET next_at = '1970-01-01'").await;
    let queue = register().await;
    wait_for(false, async || {
        queue.admin().schedules().await.unwrap().iter().any(|each| each.overdue)
    })
    .await;
    assert_eq!(db.numbers("SELECT payload FROM mq_message ORDER BY payload").await, [1, 3, 3, 3]);
}

#[tokio::test]
async fn two_versions_of_a_schedule_share_each_tick_and_it_can_be_removed() {
    let db = Db::new().await;
    let versions = [(db.queue().await, ms(100)), (db.queue().await, ms(200))];
    for round in 0..8 {
        let (queue, interval) = &versions[round % 2];
        queue.schedule("s", &OTHER, &(round as u64)).every(*interval).await.unwrap();
        db.wait_count(&format!("payload = '{round}' AND id = (SELECT MAX(id) FROM mq_message)"), 1)
            .await;
    }
    assert!(ticks(&db).await.windows(2).all(|pair| pair[0] < pair[1]));
    let (admin, queue) = (versions[0].0.admin(), &versions[0].0);
    assert_eq!(admin.schedules().await.unwrap()[0].rule, "every 200ms");

    admin.remove_schedule("s", &by()).await.unwrap();
    let before = ticks(&db).await;
    queue.schedule("t", &JOBS, &0).every(ms(100)).await.unwrap();
    wait_for(true, async || db.count("topic = 'jobs'").await > 4).await;
    assert_eq!(ticks(&db).await, before);
    assert_eq!(
        (queue.unschedule("t").await.unwrap(), queue.unschedule("t").await.unwrap()),
        (true, false)
    );
}

#[tokio::test]
async fn a_long_catch_up_sends_every_tick_once() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.schedule("s", &OTHER, &0).catch_up(CatchUp::UpTo(10_000)).every(HOUR).await.unwrap();
    db.run("UPDATE mq_schedule SET next_at = next_at - INTERVAL 700 HOUR").await;
    wait_for(true, async || ticks(&db).await.len() >= 699).await;
    assert!(ticks(&db).await.windows(2).all(|pair| pair[1] == pair[0] + 3_600_000));
}
