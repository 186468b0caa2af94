//! Changes, their guards and their audit.

use reliable_mq::{Failure, Queue};

use crate::support::*;

#[tokio::test]
async fn messages_are_changed_by_id() {
    let f = Fixture::new().await;
    f.handle(["ok", "no", "no"].map(message)).await;
    f.run("resend 1").await.fails(4, "it is done");
    f.run("close 9").await.fails(3, "no message 9");
    assert_eq!(f.run("close 2 --dry-run").await.ok(), "Would close message 2.\n");
    f.run("replay 1").await.fails(2, "group");
    assert_eq!(f.statuses().await, [2, 3, 3]);

    let ran = f.run("close 2 1 3").await.fails(4, "1 of 3 ids");
    assert_eq!(ran.stdout, "Closed message 2.\nClosed message 3.\n");
    assert_eq!(f.statuses().await, [2, 4, 4]);
    assert_eq!(f.json("resend 2 --by on-call --reason fixed").await[0]["changed"], 1);
    f.run("replay 1 --group g").await.ok();
    assert_eq!(f.statuses().await, [0, 0, 4]);

    let audit = f.json("audit").await;
    assert_eq!(audit.len(), 4);
    let host = format!("@{}", gethostname::gethostname().to_string_lossy());
    assert!(audit[0]["who"].as_str().unwrap().ends_with(&host), "{audit:?}");
    has(
        &f.run(&format!("audit -n 1 --before {}", audit[0]["id"])).await.ok(),
        &["on-call resend 1 id=2 fixed"],
    );

    // Its reader is gone before the first line, and each id must still have its turn.
    let mut child = f.command("close 1 2").spawn().unwrap();
    drop(child.stdout.take());
    finish(child).await.ok();
    assert_eq!(f.statuses().await, [4, 4, 4]);
}

#[tokio::test]
async fn a_bulk_change_needs_a_scope_a_reason_and_a_yes() {
    let f = Fixture::new().await;
    f.handle(
        (0..1100).map(|n| message(format!("timeout {n}"))).chain(["bad card", "ok"].map(message)),
    )
    .await;
    let before = f.statuses().await;
    f.run("resend --yes --reason x").await.fails(2, "--all");
    f.run("resend --all --yes").await.fails(2, "--reason");
    f.run("resend --yes --reason x --error=").await.fails(2, "--error");
    let refused = f.feed("resend --all --reason x", "y\n").await.fails(4, "--yes");
    has(&refused.stderr, &["resend 1,101 messages", &f.db.name]);
    f.run("close -s done -y -r x").await.fails(4, "cannot close done");
    has(&f.run("resend -t jobs --dry-run").await.ok(), &["Would resend 1,101 messages"]);
    has(&f.run("resend -t typo -r x").await.ok(), &["No message matches"]);
    assert_eq!(f.statuses().await, before);
    assert!(f.json("audit").await.is_empty());

    has(
        &f.run("resend --error timeout --yes --reason it~is~back").await.ok(),
        &["Resent 1,100 messages"],
    );
    assert_eq!(f.statuses().await, [vec![0; 1100], vec![3, 2]].concat());
    assert_eq!(f.json("close --all -y -r x").await[0]["changed"], 1);
    assert_eq!(f.json("replay -t jobs -g g -y -r x").await[0]["changed"], 1);
    assert_eq!(f.statuses().await[1100..], [4, 0]);
    has(&f.run("audit").await.ok(), &["resend 1,100", "it is back"]);
}

#[tokio::test]
async fn groups_are_paused_resumed_and_removed() {
    let f = Fixture::new().await;
    f.handle([message("no")]).await;
    let paused = async || {
        let stats = &f.queue.admin().stats().await.unwrap()[0];
        (stats.topic_paused, stats.paused)
    };
    f.run("pause jobs").await.fails(2, "--reason");
    f.run("pause typo -r x").await.fails(3, "no topic");
    f.run("pause jobs -g g -r x").await.ok();
    assert_eq!(paused().await, (false, true));
    has(&f.run("stats").await.ok(), &["paused, no instance"]);
    has(&f.run("doctor").await.ok(), &["nobody runs group", "is paused"]);
    f.run("pause jobs -r x").await.ok();
    has(&f.run("stats").await.ok(), &["topic paused"]);
    f.run("resume jobs -g g -r x").await.fails(4, "whole topic");
    f.run("resume jobs -r x").await.fails(0, "still paused");
    assert_eq!(paused().await, (false, true));
    f.run("resume jobs -g g -r x").await.ok();
    assert_eq!(paused().await, (false, false));

    f.run("remove-group jobs -g g -r x --force").await.fails(4, "--yes");
    f.run("remove-group jobs -g g -r x --yes")
        .await
        .fails(4, "unfinished messages: 1")
        .fails(4, "--force");
    assert_eq!(f.statuses().await, [3]);
    assert_eq!(f.json("remove-group jobs -g g -r x --yes --force").await[0]["closed"], 1);
    assert!(f.json("stats").await.is_empty());
    has(&f.run("show 1").await.ok(), &["the group is gone"]);
    f.run("resend 1").await.fails(4, "a group that was removed");
}

#[tokio::test]
async fn a_change_shows_its_errors_first_and_takes_only_those_that_were_named() {
    let f = Fixture::new().await;
    f.handle(
        (0..37).map(|n| message(format!("order {n}: HTTP {}", if n < 30 { 503 } else { 402 }))),
    )
    .await;
    let rows = ["30 jobs g", "order #: HTTP 503", "7 jobs g", "order #: HTTP 402"];
    has(&f.run("errors").await.ok(), &rows);
    has(&f.run("resend --all --dry-run").await.ok(), &rows);
    has(&f.run("resend --all -r x").await.fails(4, "--yes").stderr, &rows);
    assert_eq!(f.json("resend --all --dry-run").await[0]["errors"][1]["count"]["value"], 7);
    assert_eq!(f.json("errors --error-contains 402").await.len(), 1);

    f.run("resend --error HTTP -y -r x").await.fails(2, "--error-contains");
    assert_eq!(f.json("close --error-contains order~36: -y -r x").await[0]["changed"], 1);
    assert_eq!(f.json("resend --error HTTP~503 -y -r x").await[0]["changed"], 30);
    assert_eq!(f.statuses().await, [vec![0; 30], vec![3; 6], vec![4]].concat());
}

#[tokio::test]
async fn each_count_of_stats_can_be_closed_or_says_why_not() {
    let f = Fixture::new().await;
    let delayed = || message("ok").delay(Duration::from_secs(3600));
    f.handle([message("no").ordering_key("k"), message("ok").ordering_key("k"), delayed()]).await;
    assert_eq!(f.json("close --phase blocked -y -r x").await[0]["changed"], 1);
    assert_eq!(f.statuses().await, [3, 4, 0]);

    f.queue.declare(&JOBS, ["second"]).await.unwrap();
    for how in ["--dry-run", "-r x", "-y -r x"] {
        let said = f.run(&format!("close -g g --phase delayed {how}")).await.ok();
        has(&said, &["0 messages", "1 message: not due yet", "all groups"]);
    }
    assert_eq!(f.json("close --phase delayed -y -r x").await[0]["changed"], 1);
}

#[tokio::test]
async fn a_topic_that_is_not_utf8_is_named_as_stats_prints_it() {
    let f = Fixture::new().await;
    let insert = "INSERT INTO mq_message (topic, payload) VALUES (X'636166e9', '1')";
    sqlx::query(insert).execute(&f.db.pool).await.unwrap();
    for command in ["stats", "doctor", r"list -t caf\xe9"] {
        has(&f.run(command).await.ok(), &[r"caf\xe9"]);
    }
    f.run(r"close -t caf\xe9 -s pending -y -r x").await.ok();
    assert_eq!(f.statuses().await, [4]);
}

#[tokio::test]
async fn a_callback_that_was_given_up_is_found_and_run_again() {
    let f = Fixture::new().await;
    let mut config = reliable_mq::Config::default();
    config.callback_attempts = 1;
    let queue = Queue::with_config(f.db.pool.clone(), config).await.unwrap();
    let subscription = queue.subscribe(&JOBS).on_dead_letter(|_| async { Err("no pager".into()) });
    subscription.handle(|_| async { Err(Failure::permanent("hopeless")) }).await.unwrap();
    f.send([message("1")]).await;
    in_time(async { while f.json("list --callback-given-up").await.is_empty() {} }).await;
    queue.shutdown().await;

    has(&f.run("stats").await.ok(), &["callbacks given up: 1"]);
    has(&f.run("doctor").await.ok(), &["gave up the callback of 1"]);
    has(&f.run("show 1").await.ok(), &["Callback was given up", "no pager"]);
    has(&f.run("rerun-callback --all -y -r mended").await.ok(), &["the callback of 1 message"]);
    has(&f.run("show 1").await.ok(), &["Callback is running, or has yet to"]);
    f.run("rerun-callback 1").await.fails(4, "a callback that was given up");
    has(&f.run("audit").await.ok(), &["rerun callback 1", "mended"]);
}

#[tokio::test]
async fn a_running_message_is_cancelled() {
    let f = Fixture::new().await;
    f.queue
        .subscribe(&JOBS)
        .handle(|it| async move { Err(it.stopping().await.into()) })
        .await
        .unwrap();
    f.send([message("slow")]).await;
    in_time(async { while f.statuses().await != [1] {} }).await;
    assert_eq!(f.run("cancel 1 --reason runaway").await.ok(), "Cancelled message 1.\n");
    f.queue.shutdown().await;
    assert_eq!(f.statuses().await, [4]);
    f.run("cancel 1").await.fails(4, "must be running");
    has(&f.run("audit").await.ok(), &["cancel 1 id=1 runaway"]);
}
