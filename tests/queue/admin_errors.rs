//! Dead letters by their error, and what a change to them would cover.

use reliable_mq::admin::{Admin, ErrorGroup, Filter, Status};

use crate::admin_changes::by;
use crate::support::*;

/// A queue whose topic `jobs` has the groups `g1`, `g2` and so on, with those ids.
async fn with_groups(count: u32) -> (Db, Admin) {
    let db = Db::new().await;
    let queue = db.queue().await;
    for group in 1..=count {
        queue.declare(&JOBS, [format!("g{group}")]).await.unwrap();
    }
    (db, queue.admin())
}

fn counts(errors: &[ErrorGroup]) -> Vec<(&str, u64)> {
    errors.iter().map(|error| (&*error.pattern, error.count.value)).collect()
}

#[tokio::test]
async fn errors_that_differ_in_a_code_or_far_into_their_text_stay_apart() {
    let (db, admin) = with_groups(1).await;
    let long = "x".repeat(1900);
    db.plant_dead(37, "1", "CONCAT('order ', n, ': HTTP ', IF(n < 30, 503, 402))").await;
    db.plant_dead(5, "1", &format!("CONCAT('{long}', IF(n < 3, ' busy', ' refused'))")).await;

    let errors = admin.dead_by_error().await.unwrap();
    let (busy, refused) = (format!("{long} busy"), format!("{long} refused"));
    assert_eq!(
        counts(&errors),
        [("order #: HTTP 503", 30), ("order #: HTTP 402", 7), (&busy, 3), (&refused, 2)]
    );
    for error in [&errors[0], &errors[2]] {
        let resent = admin.resend(Filter::new().error(&error.pattern), &by()).await.unwrap();
        assert_eq!(resent.changed, error.count.value);
    }
    assert_eq!(db.count("status = 3 AND failures RLIKE 'HTTP 402|refused'").await, 9);
    assert_eq!(db.count("status = 3").await, 9);
}

#[tokio::test]
async fn errors_that_differ_only_in_an_id_are_one() {
    let (db, admin) = with_groups(1).await;
    db.plant_dead(300, "1", "CONCAT('no order ', UUID(), ' in trace ', MD5(n))").await;
    let errors = admin.dead_by_error().await.unwrap();
    assert_eq!(counts(&errors), [("no order # in trace #", 300)]);
    let filter = Filter::new().status(Status::Dead).error(&errors[0].pattern);
    assert_eq!(admin.list(&filter, None, 1000).await.unwrap().entries.len(), 300);

    let one = admin.message(7).await.unwrap().unwrap().groups.remove(0).failures.remove(0).error;
    let part = Filter::new().error_contains(&one[9..45]);
    let listed = admin.list(&part, None, 10).await.unwrap().entries;
    assert_eq!(Vec::from_iter(listed.iter().map(|entry| entry.id)), [7]);
    assert_eq!(admin.errors(&part).await.unwrap().groups[0].count.value, 1);
    for text in ["%", "no_order", "NO ORDER"] {
        let closed = admin.close(Filter::new().error_contains(text), &by()).await.unwrap();
        assert_eq!(closed.changed, 0, "{text}");
    }
    assert_eq!(admin.close(part, &by()).await.unwrap().changed, 1);
}

#[tokio::test]
async fn a_preview_has_each_error_that_the_change_covers() {
    let (db, admin) = with_groups(2).await;
    db.plant_dead(37, "1", "CONCAT('HTTP ', IF(n < 30, 503, 402))").await;
    db.plant_dead(2, "2", "'in another group'").await;
    for filter in [Filter::new().group("g1"), Filter::new().error("HTTP #")] {
        let preview = admin.resend(filter, &by()).preview().await.unwrap();
        assert_eq!(preview.outcome.changed, 37);
        assert_eq!(counts(&preview.errors), [("HTTP 503", 30), ("HTTP 402", 7)]);
    }
    assert_eq!(db.count("status = 3").await, 39);
}

#[tokio::test]
async fn a_preview_skips_what_the_change_skips_and_both_say_why() {
    let (db, admin) = with_groups(3).await;
    db.plant_dead(4, "3", "'broken'").await;
    admin.remove_group("jobs", "g3", true, &by()).await.unwrap();
    db.plant(25, "topic, payload, execute_at", "'jobs', n, UTC_TIMESTAMP() + INTERVAL 1 DAY").await;
    db.plant(2, "topic, payload", "'jobs', n").await;
    let (pending, closed) = (Status::Pending, Status::Closed);

    let changes = || {
        [
            admin.resend(Filter::new().status(pending), &by()),
            admin.resend(Filter::new().status(closed), &by()),
            admin.close(Filter::new().group("g1").status(pending), &by()),
        ]
    };
    let mut outcomes = Vec::new();
    for (preview, change) in changes().into_iter().zip(changes()) {
        let would = preview.preview().await.unwrap().outcome;
        assert_eq!(would, change.await.unwrap());
        let why = would.skipped_because;
        outcomes.push([would.changed, why.not_retrying, why.group_removed, why.not_due]);
    }
    assert_eq!(outcomes, [[0, 27, 0, 0], [0, 0, 4, 0], [2, 0, 0, 25]]);

    let delayed = db.number("SELECT MIN(id) FROM mq_message WHERE status = 0").await;
    let refused = admin.close(Filter::from(delayed).group("g1"), &by()).dry_run().await;
    assert!(matches!(refused, Err(Error::Refused(text)) if text.contains("all groups")));
    assert!(admin.message(1).await.unwrap().unwrap().groups[0].group_removed);
}

#[tokio::test]
async fn an_old_error_is_listed_behind_a_flood_of_another() {
    let (db, admin) = with_groups(10).await;
    db.plant_dead(1500, "1", "'older'").await;
    db.plant_dead(10_500, "1", "'newer'").await;
    db.plant_dead(9, "n + 2", "'elsewhere'").await;
    let errors = admin.dead_by_error().await.unwrap();
    assert_eq!(counts(&errors[..3]), [("newer", 10_500), ("older", 1500), ("elsewhere", 1)]);
    assert!(errors.len() == 11 && errors.iter().all(|error| !error.count.capped));
}
