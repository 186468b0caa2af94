//! Lists and counts agree with the tables, and with each other, while messages move.

use reliable_mq::admin::{self, Admin, Filter, Phase, Status};

use crate::admin_changes::by;
use crate::support::*;

/// The ids of a whole list, with `meanwhile` run after each page.
async fn ids(admin: &Admin, filter: &Filter, mut meanwhile: impl AsyncFnMut()) -> Vec<u64> {
    let (mut ids, mut after) = (Vec::new(), None);
    loop {
        let page = admin.list(filter, after, 50).await.unwrap();
        ids.extend(page.entries.iter().map(|entry| entry.id));
        after = page.next;
        if after.is_none() {
            ids.sort();
            return ids;
        }
        meanwhile().await;
    }
}

#[tokio::test]
async fn a_list_has_every_message_once_while_its_topic_is_consumed() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let keyed = |n: u64| Outgoing::new(&n).ordering_key((n % 100).to_string());
    send_all(&queue, (0..1000).map(|n| if n % 5 == 0 { keyed(n) } else { Outgoing::new(&n) }))
        .await;
    let permits = std::sync::Arc::new(tokio::sync::Semaphore::new(0));
    let gate = permits.clone();
    let handler = |_| async move {
        gate.acquire().await?.forget();
        Ok(())
    };
    queue.subscribe(&JOBS).concurrency(50).handle(handler).await.unwrap();

    let mut done = 0;
    let consume = async || {
        let more = (1000 - done).min(125);
        permits.add_permits(more as usize);
        done += more;
        db.wait_status(DONE, done).await;
    };
    let listed = ids(&queue.admin(), &Filter::new().topic("jobs"), consume).await;
    assert_eq!(listed, db.numbers("SELECT id FROM mq_message ORDER BY id").await);
}

#[tokio::test]
async fn a_list_by_status_keeps_messages_that_move_within_it() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["g"]).await.unwrap();
    // A reschedule, a callback that ends, and an ordering key that is passed on.
    for (status, planted, moved) in [
        (Status::Pending, "0, 0, 0", state::due("execute_at + INTERVAL id % 7 HOUR")),
        (
            Status::Dead,
            "3, 1, 0",
            format!("state = {}, {}", state::DEAD, state::ended("UTC_TIMESTAMP(6)")),
        ),
        (Status::Done, "2, 0, 1", format!("state = {}", state::DONE)),
    ] {
        db.run("DELETE FROM mq_message").await;
        let columns = "topic, payload, group_id, status, callbacks_left, holds_key";
        db.plant(180, columns, &format!("'jobs', n, 1, {planted}")).await;
        let shuffle = async || db.run(format!("UPDATE mq_message SET {moved}")).await;
        let listed = ids(&queue.admin(), &Filter::new().status(status), shuffle).await;
        assert_eq!(listed, db.numbers("SELECT id FROM mq_message ORDER BY id").await, "{status}");
    }
}

#[tokio::test]
async fn a_list_finds_a_long_backlog_far_behind_the_newest_message() {
    let db = Db::new().await;
    let admin = db.queue().await.admin();
    db.plant(40_000, "topic, payload", "IF(n < 12000, 'old', 'new'), ''").await;
    let (mut listed, mut after) = (Vec::new(), None);
    while listed.is_empty() || after.is_some() {
        let page = admin.list(&Filter::new().topic("old"), after, 1000).await.unwrap();
        listed.extend(page.entries.iter().map(|entry| entry.id));
        after = page.next;
    }
    assert!(listed == Vec::from_iter((1..=12_000).rev()));
}

#[tokio::test]
async fn each_count_has_a_filter_that_finds_exactly_its_messages() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    // Rows for every lane. `@` stands for one group or the other.
    let columns =
        "topic, payload, status, state, group_id, ordering_key, holds_key, callbacks_left";
    let rows = [
        "0, 2, 0, NULL, 0, 0",
        "0, 4, 0, 'k', 0, 0",
        "0, 7, @, NULL, 0, 0",
        "0, 9, @, NULL, 0, 0",
        "0, 10, @, NULL, 0, 0",
        "0, 4, @, 'k', 0, 0",
        "0, 7, @, 'k', 1, 0",
        "0, 5, @, 'k', 0, 0",
        "1, 11, @, NULL, 0, 0",
        "2, 12, @, 'k', 1, 0",
        "3, 21, @, NULL, 0, 0",
        "3, 22, @, NULL, 0, 0",
        "3, 13, @, NULL, 0, 1",
        "3, 14, @, NULL, 0, 1",
        "3, 12, @, 'k', 1, 0",
    ];
    for row in rows {
        db.plant(7, columns, &format!("'jobs', n, {}", row.replace('@', "IF(n < 2, 1, 2)"))).await;
    }
    db.run(format!(
        "UPDATE mq_message SET {} WHERE status = 0 AND payload % 3 = 0",
        state::due("'2999-01-01'")
    ))
    .await;

    let admin = queue.admin();
    for stats in admin.stats().await.unwrap() {
        let group = || Filter::new().topic("jobs").group(stats.group.clone().unwrap());
        for (count, filter) in [
            (stats.ready, group().phase(Phase::Ready)),
            (stats.delayed, group().phase(Phase::Delayed)),
            (stats.blocked, group().phase(Phase::Blocked)),
            (stats.running, group().status(Status::Running)),
            (stats.dead, group().status(Status::Dead)),
        ] {
            assert!(count.value > 0, "{filter}");
            assert_eq!(
                ids(&admin, &filter, async || ()).await.len() as u64,
                count.value,
                "{filter}"
            );
        }
    }
    let closed = admin.close(Filter::new().group("a").phase(Phase::Blocked), &by()).await.unwrap();
    assert_eq!((closed.changed, db.count("status = 4").await), (2, 2));
}

#[tokio::test]
async fn replayed_ordered_messages_count_only_in_their_own_group() {
    let db = Db::new().await;
    let queue = db.queue().await;
    queue.declare(&JOBS, ["a", "b"]).await.unwrap();
    record(queue.subscribe(&JOBS).group("a")).await;
    record(queue.subscribe(&JOBS).group("b")).await;
    send_all(&queue, (0..5).map(|n| Outgoing::new(&n).ordering_key("k"))).await;
    db.wait_count("status = 2 AND holds_key = 0", 10).await;
    queue.shutdown().await;

    let admin = queue.admin();
    admin.replay(Filter::new().topic("jobs").group("b"), &by()).await.unwrap();
    let stats = admin.stats().await.unwrap();
    assert_eq!(Vec::from_iter(stats.iter().map(|it| it.ready.value)), [0, 5]);
    assert_eq!((stats[0].oldest.is_some(), stats[1].oldest.is_some()), (false, true));
    admin.remove_group("jobs", "a", false, &by()).await.unwrap();
}

#[tokio::test]
async fn a_topic_that_no_subscription_can_name_is_counted_listed_and_closed() {
    let db = Db::new().await;
    let admin = db.queue().await.admin();
    let longest = r"\xff".repeat(128);
    let topics = [
        ("X'636166e9'", r"caf\xe9"),
        ("X'636166e8'", r"caf\xe8"),
        ("X'5c783431ff'", r"\x5cx41\xff"),
        ("CONCAT('jobs', CHAR(10))", r"jobs\x0a"),
        ("REPEAT(X'ff', 128)", &longest),
        // A valid name that only looks like an escape.
        ("X'615c786666'", r"a\xff"),
    ];
    for (stored, _) in topics {
        db.plant(2, "topic, payload", &format!("{stored}, n")).await;
    }
    let (stats, findings) = (admin.stats().await.unwrap(), admin::doctor(&db.pool).await.unwrap());
    for (stored, name) in topics {
        let ready = stats.iter().find(|stats| stats.topic == name).map(|stats| stats.ready.value);
        assert_eq!(ready, Some(2), "{name}");
        assert!(findings.iter().any(|finding| finding.text.contains(name)), "{findings:?}");

        let topic = Filter::new().topic(name);
        let listed = admin.list(&topic, None, 10).await.unwrap().entries;
        assert_eq!(Vec::from_iter(listed.iter().map(|entry| &*entry.topic)), [name; 2]);
        let closed = admin.close(topic.clone().status(Status::Pending), &by()).await.unwrap();
        assert_eq!(closed.changed, 2);
        assert_eq!(db.count(&format!("status = 4 AND topic = {stored}")).await, 2);
        assert_eq!(ids(&admin, &topic.status(Status::Closed), async || ()).await.len(), 2);
    }
}

#[tokio::test]
async fn groups_and_keys_that_are_not_utf8_are_told_apart() {
    let db = Db::new().await;
    let admin = db.queue().await.admin();
    db.run("INSERT INTO mq_group (topic, name, retention_ms) VALUES ('jobs', X'fe', 1), ('jobs', X'ff', 1)")
        .await;
    db.plant(3, "topic, payload, ordering_key", "'jobs', n, IF(n = 0, X'6bfe', X'6bff')").await;
    let stats = admin.stats().await.unwrap();
    let groups = Vec::from_iter(stats.iter().map(|stats| stats.group.as_deref().unwrap()));
    assert_eq!(groups, [r"\xfe", r"\xff"]);

    let key = admin.message(3).await.unwrap().unwrap().ordering_key.unwrap();
    assert_eq!(key, r"k\xff");
    let some = Filter::new().group(r"\xff").ordering_key(key).status(Status::Pending);
    assert_eq!(admin.close(some, &by()).await.unwrap().changed, 2);
    assert_eq!(db.count("status = 4 AND group_id = 2 AND ordering_key = X'6bff'").await, 2);
    assert_eq!(db.count("status = 0").await, 3);
}
