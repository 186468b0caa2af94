//! Which rules are read, what they mean, and what is said of the others.

use humantime_serde::re::humantime::format_rfc3339_seconds;

use crate::support::*;

/// Has the schedule catch up on all of January 2021, and returns its first ticks as `DDTHH:MM`.
/// That month began on a Friday.
async fn first_ticks(db: &Db, count: u64) -> String {
    // This time is sent as a tick whatever the rule, so the first message is left out.
    db.run("UPDATE mq_schedule SET next_at = '2020-12-31 23:59:59'").await;
    wait_for(true, async || db.count("TRUE").await > count).await;
    let sql = format!(
        "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', execute_at) DIV 1000000 FROM mq_message ORDER BY id LIMIT 1, {count}"
    );
    let text =
        |second| format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(second));
    let ticks = db.numbers(sql).await.into_iter().map(|tick| text(tick).to_string()[8..16].into());
    ticks.collect::<Vec<String>>().join(" ")
}

async fn register(queue: &Queue, expression: &str, zone: &str) -> Result<(), Error> {
    queue.schedule("s", &OTHER, &0).catch_up(CatchUp::UpTo(10_000)).cron(expression, zone).await
}

#[tokio::test]
async fn what_other_schedulers_accept_ticks_as_it_does_there() {
    let check = async |(expression, expected): (&str, &str)| {
        let db = Db::new().await;
        register(&db.queue().await, expression, "UTC").await.unwrap();
        let count = expected.split(' ').count() as u64;
        assert_eq!(first_ticks(&db, count).await, expected, "{expression}");
    };
    let cases = [
        ("0/15 0 1 1 *", "01T00:00 01T00:15 01T00:30 01T00:45"),
        ("0 3/5 0 1 1 ?", "01T00:03 01T00:08 01T00:13"),
        ("0 9 * 1 fri-mon", "01T09:00 02T09:00 03T09:00 04T09:00 08T09:00"),
        ("0 0 10 ? 1 MON-FRI", "01T10:00 04T10:00 05T10:00"),
        ("0 0 10 ? 1 FRI#2", "08T10:00"),
        ("0 0 10 * 1 2-6", "01T10:00 02T10:00 05T10:00"),
    ];
    futures_util::future::join_all(cases.map(check)).await;
}

#[tokio::test]
async fn a_refused_rule_gets_its_rewrite_or_its_fault() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let refusal = async |expression, zone| match register(&queue, expression, zone).await {
        Err(Error::InvalidInput(text)) => text.to_string(),
        other => panic!("{expression}: {other:?}"),
    };
    for (expression, zone, reason) in [
        ("61 * * * *", "UTC", "the minute (0 to 59) cannot be \"61\""),
        ("0 0 * * 9", "UTC", "the weekday"),
        ("0 22-2/0 * * *", "UTC", "the hour"),
        ("* * *", "UTC", "between 5 and 7 fields"),
        ("0 0 30 2 *", "UTC", "never ticks"),
        ("0 0 * * *", "Europe/Berln", "not a time zone"),
        ("0 0 * * *", "../../etc/passwd", "not a time zone"),
        ("every 1d", "Nowhere/Land", "not a time zone"),
        ("every 1d", "Europe/Berlin", ".every(Duration::from_secs(86400))"),
        ("@every 5m", "UTC", ".every(Duration::from_secs(300))"),
    ] {
        let text = refusal(expression, zone).await;
        assert!(text.contains(reason), "{text}");
    }
    assert!(queue.schedule("s", &JOBS, &0).every(Duration::ZERO).await.is_err());
    assert!(queue.admin().schedules().await.unwrap().is_empty());

    for (expression, rewrites) in [
        ("0 0 10 ? * 2-6", &["0 0 10 ? * MON-FRI", "0 0 10 ? * TUE-SAT"][..]),
        ("0 0 10 ? * 6-2", &["0 0 10 ? * FRI-MON", "0 0 10 ? * SAT-TUE"]),
        ("0 0 10 ? * 6L,1#3", &["0 0 10 ? * FRIL,SUN#3", "0 0 10 ? * SATL,MON#3"]),
        ("0 10 ? * 0-7", &["0 10 ? * SUN-SAT"]),
        ("0 22-2 * * *", &["0 22-23,0-2 * * *"]),
        ("0 12,21-4/2 * dec-feb 5-1", &["0 12,21,23,1,3 * DEC,JAN-FEB FRI-SAT,SUN-MON"]),
        ("0 0 L-1 * *", &["0 0 27-30 * *"]),
        ("0 10 ? * MON *", &["0 0 10 ? * MON *"]),
    ] {
        let text = refusal(expression, "UTC").await;
        let offered: Vec<&str> = text.split('"').skip(3).step_by(2).collect();
        assert_eq!(offered, rewrites, "{text}");
        for rewrite in rewrites {
            register(&queue, rewrite, "UTC").await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_rule_that_an_earlier_release_stored_fires_as_it_did() {
    for (rule, zone, expected) in [
        ("0 0 10 ? 1 2-6", "UTC", "01T10:00 02T10:00 05T10:00"),
        ("every 1d", "Nowhere/Land", "01T00:00 02T00:00"),
    ] {
        let db = Db::new().await;
        db.run(format!(
            "INSERT INTO mq_schedule (name, topic, payload, rule, zone, catch_up, next_at)
            VALUES ('s', 'other', '0', '{rule}', '{zone}', 10000, '2100-01-01')"
        ))
        .await;
        let queue = db.queue().await;
        register(&queue, rule, zone).await.unwrap();
        assert_eq!(first_ticks(&db, expected.split(' ').count() as u64).await, expected);
        assert!(queue.schedule("new", &OTHER, &0).cron(rule, zone).await.is_err());
    }
}
