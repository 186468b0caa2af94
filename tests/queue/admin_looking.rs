use reliable_mq::admin::{self, Admin, Filter, Level, Status};

use crate::support::proxy::Proxy;
use crate::support::*;

/// Fails for good on multiples of three, with the payload in the reason.
pub(crate) async fn picky(subscription: SubscribeBuilder<u64>) {
    let handler = |message: Message<u64>| async move {
        match message.payload % 6 {
            0 => Err(Failure::permanent(format!("order {} not found", message.payload))),
            3 => Err(Failure::permanent("declined 😀")),
            _ => Ok(()),
        }
    };
    subscription.concurrency(4).handle(handler).await.unwrap();
}

async fn all_pages(admin: &Admin, filter: &Filter, size: usize) -> Vec<(u64, Option<String>)> {
    let (mut found, mut after) = (Vec::new(), None);
    loop {
        let page = admin.list(filter, after, size).await.unwrap();
        assert!(page.entries.len() <= size);
        found.extend(page.entries.into_iter().map(|entry| (entry.id, entry.state.group)));
        match page.next {
            Some(next) => {
                after = Some(next.to_string().parse().unwrap());
                assert_eq!(after, serde_json::from_value(serde_json::json!(next)).ok());
            }
            None => return found,
        }
    }
}

#[tokio::test]
async fn a_message_is_found_by_id_or_key_with_each_groups_state() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["picky", "easy", "stuck"]).await.unwrap();
    let id =
        send_all(&queue, [Outgoing::new(&42).dedup_key("ORDER:42").header("a", "b")]).await[0].id;
    let admin = queue.admin();
    assert_eq!(admin.message(id).await.unwrap().unwrap().groups[0].group, None);

    picky(queue.subscribe(&JOBS).group("picky")).await;
    record(queue.subscribe(&JOBS).group("easy")).await;
    record_and_hang(queue.subscribe(&JOBS).group("stuck")).await;
    db.wait_count("status > 0", 3).await;
    db.wait_count("status > 1", 2).await;

    let message = admin.find_by_key("ORDER:42").await.unwrap().remove(0);
    let state = |name: &str| {
        message.groups.iter().find(|state| state.group.as_deref() == Some(name)).unwrap()
    };
    assert_eq!((message.id, &*message.payload, &*message.headers["a"]), (id, &b"42"[..], "b"));
    assert_eq!(
        ["picky", "easy", "stuck"].map(|name| state(name).status),
        [Status::Dead, Status::Done, Status::Running]
    );
    assert_eq!(state("picky").failures[0].error, "order 42 not found");
    assert!(state("stuck").host.is_some() && state("easy").host.is_none());
    assert_eq!(serde_json::to_value(&message).unwrap()["payload"], "42");
    assert!(admin.message(id + 1).await.unwrap().is_none());
    assert!(admin.find_by_key("order:42").await.unwrap().is_empty());
}

#[tokio::test]
async fn every_filter_lists_what_plain_sql_finds_at_any_page_size() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    let message = |n: u64| match n % 10 {
        0 => Outgoing::new(&n).ordering_key("k"),
        1 => Outgoing::new(&n).delay(HOUR),
        _ => Outgoing::new(&n),
    };
    send_all(&queue, (0..120).map(message)).await;
    db.plant(30, "topic, payload, created_at", "'nobody', n, '2020-01-01'").await;
    picky(queue.subscribe(&JOBS).group("a")).await;
    db.wait_count("status > 1", 97).await;
    queue.shutdown().await;

    let (admin, all, year_2021) =
        (queue.admin(), Filter::new, SystemTime::UNIX_EPOCH + HOUR * 24 * 365 * 51);
    let in_b = "topic = 'jobs' AND group_id IN (0, 2)";
    for (filter, sql) in [
        (all(), "TRUE"),
        (all().topic("nobody"), "topic = 'nobody'"),
        (all().topic("jobs"), "topic = 'jobs'"),
        (all().group("b"), in_b),
        (all().status(Status::Pending), "status = 0"),
        (all().status(Status::Dead).group("a"), "status = 3"),
        (all().status(Status::Done), "status = 2"),
        (all().ordering_key("k"), "ordering_key = 'k'"),
        (all().until(year_2021), "topic = 'nobody'"),
        (all().since(year_2021).status(Status::Pending), "topic = 'jobs' AND status = 0"),
        (all().status(Status::Dead).error("declined 😀"), "status = 3 AND payload % 6 = 3"),
        (Filter::from(5), "id = 5"),
    ] {
        let expected =
            db.numbers(format!("SELECT id FROM mq_message WHERE {sql} ORDER BY id")).await;
        assert!(!expected.is_empty());
        for size in [7, 1000] {
            let mut found = all_pages(&admin, &filter, size).await;
            found.sort();
            assert!(found.windows(2).all(|pair| pair[0] != pair[1]));
            assert_eq!(found.iter().map(|entry| entry.0).collect::<Vec<_>>(), expected, "{filter}");
        }
    }
    assert_eq!(all_pages(&admin, &all().group("none"), 5).await, []);
    assert!(matches!(admin.list(&all(), None, 1001).await, Err(Error::InvalidInput(_))));

    let held = admin.held_keys(None, 10).await.unwrap().entries;
    assert_eq!(
        held.iter().map(|entry| (entry.id, entry.ordering_key.as_deref())).collect::<Vec<_>>(),
        [(1, Some("k"))]
    );
    let errors = admin.dead_by_error().await.unwrap();
    let errors: Vec<_> = errors.iter().map(|group| (&*group.pattern, group.count.value)).collect();
    assert_eq!(errors, [("order # not found", 17), ("declined 😀", 16)]);
}

#[tokio::test]
async fn statistics_count_each_state_of_each_group() {
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.stuck_timeout = ms(1500)).await;
    let handler = |message: Message<u64>| async move {
        match message.payload {
            0..3 => Err(Failure::permanent("no")),
            3..8 => Ok(()),
            _ => std::future::pending().await,
        }
    };
    let line = (0..5).map(|_| Outgoing::new(&0).ordering_key("k"));
    send_all(&queue, line.chain((0..6).map(|_| Outgoing::new(&9).delay(HOUR)))).await;
    queue.subscribe(&JOBS).concurrency(2).handle(handler).await.unwrap();
    db.wait_status(DEAD, 1).await;
    send_range(&queue, 1..8).await;
    db.wait_count("status > 1", 8).await;
    db.plant(
        9,
        "topic, payload, created_at, execute_at",
        "'jobs', 9, UTC_TIMESTAMP() - INTERVAL 2 HOUR, UTC_TIMESTAMP() - INTERVAL 1 HOUR",
    )
    .await;
    db.plant(120_000, "topic, payload", "'nobody', ''").await;
    queue.declare(&OTHER, ["absent"]).await.unwrap();

    let admin = queue.admin();
    let jobs = async || {
        let stats = admin.stats().await.unwrap().remove(0);
        let counts = [stats.ready, stats.delayed, stats.running, stats.blocked, stats.dead];
        (
            counts.map(|count| count.to_string()),
            stats.instances,
            stats.done_last_hour,
            stats.failed_last_hour,
        )
    };
    wait_for((["7", "6", "2", "4", "3"].map(String::from), 1, 5, 3), jobs).await;
    let stats = admin.stats().await.unwrap();
    assert!((HOUR..HOUR + ms(600_000)).contains(&stats[0].oldest.unwrap()));
    assert_eq!((&*stats[1].topic, &stats[1].group, stats[1].ready.capped), ("nobody", &None, true));
    assert_eq!(
        (stats[2].group.as_deref(), stats[2].instances, stats[2].oldest),
        (Some("absent"), 0, None)
    );

    let minutes = admin.history(Some("jobs"), None, 1440).await.unwrap();
    assert_eq!((minutes.len(), minutes.iter().map(|minute| minute.done).sum::<u64>()), (1440, 5));
    assert!(
        admin.history(None, Some("absent"), 5).await.unwrap().iter().all(|minute| minute.done == 0)
    );
    let instance = admin.instances().await.unwrap().remove(0);
    assert!(instance.live && !instance.host.is_empty());
    assert_eq!(
        (instance.pid, instance.subscriptions),
        (std::process::id(), vec![("jobs".into(), "default".into())])
    );

    let findings = admin::doctor(&db.pool).await.unwrap();
    let level = |check| findings.iter().find(|finding| finding.check == check).unwrap().level;
    assert_eq!(
        ["schema", "privileges", "topics", "groups"].map(level),
        [Level::Ok, Level::Ok, Level::Warning, Level::Warning]
    );
}

#[tokio::test]
async fn a_tail_sees_late_commits_and_consumes_nothing() {
    let db = Db::new().await;
    let queue = db.queue().await;
    send(&queue, 0).await;
    let mut tail = queue.admin().tail("jobs").await.unwrap();
    let mut late = queue.begin().await.unwrap();
    queue.send(&mut late, &JOBS, &1).await.unwrap();
    db.plant(1, "topic, payload", "'other', 9").await;
    send(&queue, 2).await;

    let mut next = async || {
        in_time(tail.next())
            .await
            .unwrap()
            .into_iter()
            .map(|entry| entry.preview)
            .collect::<Vec<_>>()
    };
    assert_eq!(next().await, ["2"]);
    late.commit().await.unwrap();
    assert_eq!(next().await, ["1"]);
    assert_eq!(db.count("status = 0").await, 4);
}

#[tokio::test]
async fn health_follows_the_database() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let queue = db.queue_on(proxy.pool.clone(), |_| ()).await;
    db.round_trip(&queue).await;
    let scan =
        async || queue.health().await.loops.into_iter().find(|each| each.name == "scan").unwrap();
    assert!(queue.health().await.healthy && scan().await.last_success.is_some());

    proxy.down();
    wait_for(true, async || scan().await.failing).await;
    let health = queue.health().await;
    assert!(!health.healthy && health.database_error.is_some());
    proxy.up();
    wait_for(true, async || queue.health().await.healthy).await;
    assert!(scan().await.last_error.is_some());
    queue.shutdown().await;
    assert!(!queue.health().await.healthy);
}

#[tokio::test]
async fn a_tail_that_has_fallen_behind_catches_up_without_a_gap() {
    let db = Db::new().await;
    let mut tail = db.queue().await.admin().tail("jobs").await.unwrap();
    // The ids are far apart, so that reading them takes several statements.
    db.plant(3500, "id, topic, payload", "1 + n * 150, 'jobs', n").await;
    let mut ids = Vec::new();
    while ids.len() < 3500 {
        ids.extend(in_time(tail.next()).await.unwrap().into_iter().map(|entry| entry.id));
    }
    assert_eq!(ids, db.numbers("SELECT id FROM mq_message ORDER BY id").await);
}

#[tokio::test]
async fn the_doctor_blames_a_second_writer_on_the_server() {
    let db = Db::new().await;
    db.run(
        "INSERT INTO mq_instance (id, host, pid, server, group_ids, expires_at)
        VALUES (1, 'rival', 1, 'elsewhere:1', '[]', UTC_TIMESTAMP(6) + INTERVAL 1 HOUR)",
    )
    .await;
    let beat = async {
        loop {
            db.run("UPDATE mq_instance SET expires_at = expires_at + INTERVAL 1 SECOND").await;
            sleep(ms(50)).await;
        }
    };
    let findings = tokio::select! {
        findings = admin::doctor(&db.pool) => findings.unwrap(),
        () = beat => unreachable!(),
    };
    assert_eq!((findings[0].check, findings[0].level), ("server", Level::Error), "{findings:?}");
    assert!(findings[0].text.contains("second server"));
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn gauges_that_cannot_be_read_log_the_cause() {
    let (db, lines) = (Db::new().await, logs::logged("task=\"gauges\""));
    let admin = Admin::new(db.pool.clone()).await.unwrap();
    db.run("DROP TABLE mq_schedule").await;
    let logged = wait_for(true, async || lines().iter().any(|line| line.contains("mq_schedule")));
    tokio::select! {
        () = logged => {}
        never = admin.export_metrics(ms(100)) => match never {},
    }
}

#[test]
fn a_filter_out_of_bounds_never_panics_or_prints_as_everything() {
    for time in [SystemTime::UNIX_EPOCH - HOUR, SystemTime::UNIX_EPOCH + HOUR * 24 * 366 * 9000] {
        let filter = Filter::new().topic("jobs").since(time);
        assert!(serde_json::to_string(&filter).is_err());
        assert!(filter.to_string().contains("jobs"));
    }
    assert_eq!(Filter::new().topic("").to_string(), r#"topic="""#);
}
