//! What an operator sees of callbacks that were given up.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use reliable_mq::admin::{self, FailureKind, Filter, Level};

use crate::admin_changes::by;
use crate::support::*;

#[tokio::test]
async fn callbacks_that_were_given_up_are_counted_listed_and_run_again() {
    static MENDED: AtomicBool = AtomicBool::new(false);
    let db = Db::new().await;
    let queue = db.queue_with(|config| config.callback_attempts = 1).await;
    let (paged, log) = Log::pair();
    let page = |dead: DeadLetter| async move {
        if dead.id == 1 || MENDED.load(SeqCst) { log.push(dead.id) } else { Err("no pager".into()) }
    };
    let hopeless = |_| async { Err(Failure::permanent("hopeless")) };
    queue.subscribe(&JOBS).on_dead_letter(page).handle(hopeless).await.unwrap();
    // The last holds its key, with one more behind it.
    let keyed = |n: u64| Outgoing::new(&n).ordering_key("k");
    send_all(&queue, [Outgoing::new(&0), Outgoing::new(&1), keyed(2), keyed(3)]).await;
    let settled = async || db.wait_count("status = 3 AND callbacks_left = 0", 3).await;
    settled().await;

    let admin = queue.admin();
    let given_up = async || {
        let listed = admin.list(&Filter::new().callback_given_up(), None, 9).await.unwrap().entries;
        let findings = admin::doctor(&db.pool).await.unwrap();
        let level = findings.iter().find(|finding| finding.check == "callbacks").unwrap().level;
        let count = admin.stats().await.unwrap()[0].callbacks_given_up.value;
        (Vec::from_iter(listed.iter().map(|entry| entry.id)), count, level)
    };
    assert_eq!(given_up().await, (vec![3, 2], 2, Level::Warning));
    assert!(matches!(admin.rerun_callback(1, &by()).await, Err(Error::Refused(_))));

    admin.rerun_callback(2, &by()).await.unwrap();
    settled().await;
    let state = admin.message(2).await.unwrap().unwrap().groups.remove(0);
    let kinds = Vec::from_iter(state.failures.iter().map(|failure| failure.kind));
    assert_eq!(kinds, [&[FailureKind::Failed][..], &[FailureKind::CallbackFailed; 2]].concat());
    assert!(state.callback_given_up);

    MENDED.store(true, SeqCst);
    let outcome = admin.rerun_callback(Filter::new(), &by()).await.unwrap();
    assert_eq!((outcome.changed, outcome.skipped), (2, 0));
    settled().await;
    assert_eq!((paged.sorted(), given_up().await), (vec![1, 2, 3], (vec![], 0, Level::Ok)));
    assert_eq!(db.count("status = 0").await, 1);
    let entry = admin.audit_log(None, 1).await.unwrap().remove(0);
    assert_eq!((&*entry.action, entry.messages), ("rerun callback", 2));
}
