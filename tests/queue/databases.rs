//! A queue in each of several databases.

use futures_util::future::join_all;
use sqlx::MySqlPool;
use sqlx::mysql::MySqlPoolOptions;

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

async fn several(count: usize) -> Vec<Db> {
    join_all((0..count).map(|_| Db::new())).await
}

/// Each is named by its place.
fn named(pools: impl IntoIterator<Item = MySqlPool>) -> QueuesBuilder {
    let named = pools.into_iter().enumerate().map(|(place, pool)| (place.to_string(), pool));
    Queues::builder(named).config(config(|_| ()))
}

/// Logs each payload with the place of the database that it was handled for.
async fn recording(builder: QueuesBuilder) -> (Queues, Log<(u64, u64)>) {
    let (seen, log) = Log::pair();
    let setup = |name: String, queue: Queue| async move {
        let place = name.parse().unwrap();
        let handler =
            move |message: Message<u64>| async move { log.push((place, message.payload)) };
        queue.subscribe(&JOBS).concurrency(4).handle(handler).await
    };
    (in_time(builder.start(setup)).await.unwrap(), seen)
}

#[tokio::test]
async fn more_databases_than_connections_each_keep_their_own_messages() {
    let dbs = several(6).await;
    let (queues, seen) =
        recording(named(dbs.iter().map(|db| db.pool.clone())).connections(10)).await;
    // The ids are the same in each, so a statement that ran in another's database would find rows.
    let sends = (0..6).map(async |place| {
        let queue = queues.get(&place.to_string()).unwrap();
        for n in 0..10 {
            queue.publish(&JOBS, &(place * 100 + n)).dedup_key(n.to_string()).await.unwrap();
            send(&queue, place * 100 + 10 + n).await;
        }
    });
    join_all(sends).await;
    join_all(dbs.iter().map(|db| db.wait_status(DONE, 20))).await;
    let expected = (0..6).flat_map(|place| (0..20).map(move |n| (place, place * 100 + n)));
    assert_eq!(seen.sorted(), expected.collect::<Vec<_>>());

    // With the pools closed, every session in these databases is one of the queues' own.
    let (observer, names) =
        (dbs[0].pool_of(1).await, Vec::from_iter(dbs.iter().map(|db| &*db.name)));
    join_all(dbs.iter().map(|db| db.pool.close())).await;
    let sql = format!(
        "SELECT COUNT(*) FROM information_schema.processlist WHERE id <> CONNECTION_ID() AND db IN ('{}')",
        names.join("', '")
    );
    let sessions = async || -> i64 {
        sqlx::query_scalar(sqlx::AssertSqlSafe(&*sql)).fetch_one(&observer).await.unwrap()
    };
    assert!(queues.health().await.values().all(|health| health.healthy));
    wait_for(true, async || (1..=8).contains(&sessions().await)).await;
    queues.shutdown().await;
    wait_for(0, sessions).await;
}

#[tokio::test]
async fn a_database_that_is_down_at_the_start_joins_when_it_is_back() {
    let dbs = [Db::new().await, Db::empty().await];
    let proxy = Proxy::to(&dbs[1]).await;
    proxy.down();
    let (queues, seen) =
        recording(named([dbs[0].pool.clone(), proxy.pool.clone()]).migrate()).await;
    send(&queues.get("0").unwrap(), 1).await;
    assert_eq!(seen.take(1).await, [(0, 1)]);
    assert!(matches!(queues.get("1"), Err(Error::Database(_))));
    assert!(matches!(queues.get("2"), Err(Error::NotFound(_))));
    let health = queues.health().await;
    assert!(health["0"].healthy && !health["1"].healthy && health["1"].database_error.is_some());
    let stats = queues.admin().stats().await;
    assert!(stats.answers.contains_key("0") && stats.errors.contains_key("1"));

    proxy.up();
    wait_for(true, async || queues.get("1").is_ok()).await;
    send(&queues.get("1").unwrap(), 2).await;
    assert_eq!(seen.take(1).await, [(1, 2)]);
    queues.shutdown().await;
}

#[tokio::test]
async fn a_database_that_hangs_leaves_connections_to_its_neighbour() {
    let dbs = several(2).await;
    let proxy = Proxy::to(&dbs[0]).await;
    let options = (*proxy.pool.connect_options()).clone().database(&dbs[1].name);
    let pools = [proxy.pool.clone(), MySqlPoolOptions::new().connect_lazy_with(options)];
    // No call is given up on before the test is, so a neighbour that had to wait would fail it.
    let patient = config(|config| config.stuck_timeout = HOUR);
    let (queues, seen) = recording(named(pools).connections(10).config(patient)).await;
    let (hung, log) = Log::pair();
    proxy.rule(move |sql| sql.contains(&hex("hung")).then(|| (log.push(()), Fault::Swallow).1));
    for group in 0..8 {
        let queue = queues.get("0").unwrap();
        tokio::spawn(async move {
            queue.declare(&Topic::<u64>::new("hung"), [group.to_string()]).await
        });
    }
    hung.reach(1).await;
    send_range(&queues.get("1").unwrap(), 0..20).await;
    dbs[1].wait_status(DONE, 20).await;
    assert_eq!((seen.len(), hung.len()), (20, 1));
}

fn hex(text: &str) -> String {
    text.bytes().map(|byte| format!("{byte:02x}")).collect()
}

#[tokio::test]
async fn databases_come_and_go_while_the_others_work() {
    let mut dbs = several(3).await;
    let (queues, seen) = recording(named(dbs[..2].iter().map(|db| db.pool.clone()))).await;
    send(&queues.add("2", dbs[2].pool.clone()).await.unwrap(), 1).await;
    assert_eq!(seen.take(1).await, [(2, 1)]);
    assert!(matches!(queues.add("2", dbs[2].pool.clone()).await, Err(Error::InvalidInput(_))));
    assert!(queues.remove("2").await && !queues.remove("2").await);
    assert_eq!(dbs[2].number("SELECT COUNT(*) FROM mq_instance").await, 0);

    drop(dbs.remove(1));
    wait_for(false, async || queues.health().await["1"].healthy).await;
    dbs[0].plant(10, "topic, payload", "'jobs', n").await;
    dbs[0].wait_status(DONE, 10).await;
    assert_eq!(queues.admin().names(), ["0", "1"]);
    queues.shutdown().await;
    assert!(matches!(queues.add("3", dbs[1].pool.clone()).await, Err(Error::ShutDown)));
}

#[tokio::test]
async fn a_mistake_or_no_database_at_all_fails_the_start() {
    let (db, empty) = (Db::new().await, Db::empty().await);
    let nothing = |_, _| async { Ok(()) };
    let twice = Queues::builder([("a", db.pool.clone()), ("a", empty.pool.clone())]);
    assert!(matches!(twice.start(nothing).await, Err(Error::InvalidInput(_))));
    let few = named([db.pool.clone()]).connections(9);
    assert!(matches!(few.start(nothing).await, Err(Error::InvalidInput(_))));
    assert!(matches!(named([empty.pool.clone()]).start(nothing).await, Err(Error::Unsupported(_))));

    let setup = |_, queue: Queue| async move {
        queue.subscribe(&JOBS).handle(|_| async { Ok(()) }).await?;
        queue.subscribe(&OTHER).group("").handle(|_| async { Ok(()) }).await
    };
    assert!(matches!(named([db.pool.clone()]).start(setup).await, Err(Error::InvalidInput(_))));
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_instance").await, 0);
}

#[cfg(feature = "cron")]
#[tokio::test]
async fn a_schedule_ticks_in_each_database_only_if_it_asks_to() {
    let dbs = several(2).await;
    let both = || named(dbs.iter().map(|db| db.pool.clone()));
    let once = |_, queue: Queue| async move { queue.schedule("once", &JOBS, &1).every(HOUR).await };
    let refusal = both().start(once).await.unwrap_err();
    assert!(matches!(&refusal, Error::InvalidInput(why) if why.contains("on_each_shard")));

    let each = |_, queue: Queue| async move {
        queue.schedule("each", &OTHER, &2).on_each_shard().every(ms(100)).await
    };
    let queues = both().start(each).await.unwrap();
    for db in &dbs {
        wait_for(true, async || db.count("topic = 'other'").await > 0).await;
    }

    // It moves to another database once the first has given it up, or has left.
    let register = async |name: &str| once(name.to_owned(), queues.get(name).unwrap()).await;
    register("0").await.unwrap();
    register("0").await.unwrap();
    register("1").await.unwrap_err();
    queues.get("0").unwrap().unschedule("once").await.unwrap();
    register("1").await.unwrap();
    register("0").await.unwrap_err();
    queues.remove("1").await;
    register("0").await.unwrap();
    queues.shutdown().await;
}

#[tokio::test]
async fn totals_add_up_and_show_trouble_in_any_database() {
    let dbs = several(2).await;
    let admins = admin::Admins::new([
        ("keyspace:-80", dbs[0].pool.clone()),
        ("keyspace:80-", dbs[1].pool.clone()),
    ])
    .unwrap();
    let queues = [dbs[0].queue().await, dbs[1].queue().await];
    for (queue, count) in queues.iter().zip([2, 3]) {
        queue.declare(&JOBS, ["g"]).await.unwrap();
        send_all(queue, (0..count).map(|n| Outgoing::new(&n).dedup_key(format!("k{n}")))).await;
    }
    queues[1].admin().pause("jobs", Some("g"), &admin::By::new("a", "b")).await.unwrap();
    let totals = admins.stats().await.totals();
    assert!(totals.len() == 1 && totals[0].ready.value == 5 && totals[0].paused, "{totals:?}");
    assert_eq!(Vec::from_iter(admins.find_by_key("k2").await.answers.keys()), ["keyspace:80-"]);
    assert_eq!(admins.find_by_key("k1").await.answers.len(), 2);
}
