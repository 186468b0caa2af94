use crate::admin_changes::by;
use crate::support::*;

#[tokio::test]
async fn a_paused_topic_or_group_claims_nothing_on_any_instance() {
    let db = Db::new().await;
    let (queue, other) = (db.queue().await, db.queue().await);
    let (admin, first) = (other.admin(), record(queue.subscribe(&JOBS)).await);
    assert!(matches!(admin.pause("job", None, &by()).await, Err(Error::NotFound(_))));
    assert!(matches!(admin.pause("jobs", Some("none"), &by()).await, Err(Error::NotFound(_))));

    admin.pause("jobs", None, &by()).await.unwrap();
    send(&queue, 0).await;
    db.round_trip(&queue).await;
    let second = record(other.subscribe(&JOBS).group("second")).await;
    db.round_trip(&other).await;
    assert_eq!((first.len(), second.len()), (0, 0));
    assert!(admin.stats().await.unwrap()[0].topic_paused);

    admin.pause("jobs", Some("second"), &by()).await.unwrap();
    admin.resume("jobs", None, &by()).await.unwrap();
    send(&queue, 1).await;
    first.reach(2).await;
    db.round_trip(&other).await;
    assert_eq!(second.len(), 0);
    admin.resume("jobs", Some("second"), &by()).await.unwrap();
    second.reach(2).await;

    let log = admin.audit_log(None, 10).await.unwrap();
    assert_eq!(
        log.iter().map(|entry| &*entry.action).collect::<Vec<_>>(),
        ["resume", "resume", "pause", "pause"]
    );
    assert_eq!(
        admin.audit_log(Some(log[1].id), 1).await.unwrap()[0].target,
        r#"group="second" topic="jobs""#
    );
}

#[tokio::test]
async fn a_group_is_removed_only_when_it_is_idle_and_empty() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let admin = queue.admin();
    let remove = async || admin.remove_group("jobs", "old", false, &by()).await;
    queue.declare(&JOBS, ["old", "kept"]).await.unwrap();
    send(&queue, 0).await;
    assert!(matches!(remove().await, Err(Error::Refused(text)) if text.contains("messages: 1")));
    record(queue.subscribe(&JOBS).group("old")).await;
    db.wait_status(DONE, 1).await;
    assert!(matches!(remove().await, Err(Error::Refused(text)) if text.contains("instances: 1")));
    queue.unsubscribe(&JOBS, "old").await;
    wait_for(true, async || remove().await.is_ok()).await;

    let kept = record(queue.subscribe(&JOBS).group("kept")).await;
    send(&queue, 1).await;
    db.wait_status(DONE, 3).await;
    assert_eq!((kept.sorted(), db.count("TRUE").await), (vec![0, 1], 3));
}

#[tokio::test]
async fn a_forced_removal_closes_the_groups_messages_and_ends_its_subscriptions() {
    let db = Db::new().await;
    let queue = db
        .queue_with(|config| (config.stuck_timeout, config.purge_interval) = (ms(1500), ms(50)))
        .await;
    queue.declare(&JOBS, ["doomed", "kept"]).await.unwrap();
    let (started, cancelled) = record_and_hang(queue.subscribe(&JOBS).group("doomed")).await;
    send_all(&queue, (0..1500).map(|n| Outgoing::new(&n).ordering_key((n % 3).to_string()))).await;
    started.reach(1).await;
    db.wait_count("TRUE", 3000).await;

    queue.admin().remove_group("jobs", "doomed", true, &by()).await.unwrap();
    db.wait_count("status = 4 AND failures LIKE '%group was removed%'", 1500).await;
    cancelled.reach(1).await;
    wait_for(vec![vec![]], async || {
        queue
            .admin()
            .instances()
            .await
            .unwrap()
            .into_iter()
            .map(|each| each.subscriptions)
            .collect()
    })
    .await;
    assert_eq!(db.number("SELECT COUNT(*) FROM mq_order").await, 3);

    let reborn = record(queue.subscribe(&JOBS).group("doomed")).await;
    send(&queue, 7).await;
    assert_eq!(reborn.take(1).await, [7]);

    db.run("UPDATE mq_group SET retention_ms = 0, changed_at = '2020-01-01' WHERE removed > 0")
        .await;
    wait_for(2, async || db.number("SELECT COUNT(*) FROM mq_group").await).await;
    assert_eq!(db.count("status = 4").await, 0);
}
