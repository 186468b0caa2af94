//! What release 0.2 stored, with tenants and runs in every state, opens whole and is finished.

mod make;
mod program;

use program::*;
use reliable_mq::admin::{Filter, LimitChange, Status, TenantView};

use crate::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/schema-2.sql");
const EFFECTS: &str =
    "CREATE TABLE effects (seq SERIAL, grp VARCHAR(20) NOT NULL DEFAULT '', n BIGINT NOT NULL)";
/// Thirty years, so that what waits in the fixture still does whenever it is opened.
const WAIT: Duration = Duration::from_secs(30 * 365 * 86_400);
const PAUSED: [&str; 2] = ["workflow:flow", "workflow-signal:flow"];

/// Each run's key, its status in the fixture, and its result in the end.
const RUNS: [(&str, RunStatus, Option<u64>); 14] = [
    ("done", RunStatus::Done, Some(100)),
    ("failed", RunStatus::Failed, None),
    ("cancelled", RunStatus::Cancelled, None),
    ("stuck", RunStatus::Stuck, Some(100)),
    ("cannot compensate", RunStatus::Stuck, None),
    ("running", RunStatus::Running, Some(100)),
    ("compensating", RunStatus::Running, None),
    ("retrying", RunStatus::Waiting, Some(100)),
    ("waiting", RunStatus::Waiting, Some(101)),
    ("signalled", RunStatus::Waiting, Some(102)),
    ("sleeping", RunStatus::Waiting, Some(103)),
    ("fan-out", RunStatus::Waiting, Some(102)),
    ("parent", RunStatus::Waiting, Some(105)),
    ("pending", RunStatus::Pending, Some(200)),
];

/// What [`messages`] gives for the fixture.
const MESSAGES: [&str; 23] = [
    "audited.only acme kept 0",
    "audited.only acme kept 2",
    "parts acme 0 2",
    "parts acme 1 3",
    "parts acme 2 1",
    "tasks acme blocked 0",
    "tasks acme dead 3 given up",
    "tasks acme debounced 0",
    "tasks acme delayed 0",
    "tasks acme done 2",
    "tasks acme retrying 0 retried",
    "tasks acme superseded 4",
    "tasks busy high 0",
    "tasks busy low 0",
    "tasks busy running 1",
    "tasks busy unique 0",
    "tasks done without a tenant 2",
    "tasks held postponed 0",
    "tasks held queued 0",
    "tasks paused  0",
    "unconsumed acme new 0",
    "unconsumed new and keyed 0",
    "unconsumed new and ordered 0",
];

/// The topic, tenant, payload and status of the messages that are not those of runs.
async fn messages(db: &Db) -> Vec<String> {
    let sql = r#"SELECT CONCAT_WS(' ', topic, tenant, TRIM('"' FROM payload), status,
        IF(status = 0 AND retry_count > 0, 'retried', NULL), IF(state = 22, 'given up', NULL))
        FROM mq_message WHERE topic NOT LIKE 'workflow%'"#;
    sorted(db.texts(sql, 0).await)
}

fn sorted(mut texts: Vec<String>) -> Vec<String> {
    texts.sort();
    texts
}

fn tenant(name: &str) -> Filter {
    Filter::new().topic("tasks").tenant(name)
}

fn large() -> String {
    "x".repeat(8200)
}

async fn assert_opens_whole(db: &Db) {
    let queue = db.queue().await;
    let admin = queue.admin();
    assert_eq!(messages(db).await, MESSAGES);
    for (key, status, _) in RUNS {
        let mut run = info(&queue, key).await;
        // These look for news once a day, so they are due in any older fixture.
        if ["fan-out", "parent"].contains(&key) && run.status == RunStatus::Pending {
            run.status = RunStatus::Waiting;
        }
        let (has_begun, is_undone) = (key != "pending", key.contains("compensat"));
        assert_eq!((run.status, run.compensating), (status, is_undone), "{key}");
        assert_eq!(run.tenant.as_deref(), has_begun.then_some("acme"), "{key}");
        assert_eq!(run.progress, has_begun.then(|| "reserved".into()), "{key}");
    }
    let steps = ["price done", "reserve done", "release registered", "parts waiting"];
    assert_eq!(timeline(&queue, "fan-out").await, steps);

    let tasks = Filter::new().topic("tasks");
    let tenants = admin.tenants(&tasks, TenantView::Backlog, 10).await.unwrap().tenants;
    let of = |name| tenants.iter().find(|it| it.tenant.as_deref() == Some(name)).unwrap();
    let busy = of("busy");
    assert_eq!((busy.weight, busy.ready.value, busy.at_concurrency), (3, 3, true));
    assert_eq!(busy.limits.rate_limit.as_ref().unwrap().value.messages, 50);
    assert!(of("paused").paused && of("held").held_until.is_some());
    assert_eq!(admin.patterns().await.unwrap()[0].topics, ["audited.only"]);
    assert_eq!(admin.schedules().await.unwrap()[0].name, "rarely");
    assert_eq!(admin.audit_log(None, 10).await.unwrap().len(), 5);
    let done = admin.find_by_key("once").await.unwrap().remove(0);
    assert_eq!(done.headers["language"], "de");
    for key in ["once", "unique"] {
        assert!(queue.publish(&TASKS, &String::new()).dedup_key(key).await.unwrap().duplicate);
    }
}

#[tokio::test]
async fn every_tenant_and_run_of_version_2_is_finished() {
    let db = Db::restored(&std::fs::read_to_string(FIXTURE).unwrap()).await;
    assert_opens_whole(&db).await;

    let (seen, log) = Log::pair();
    let queue = Program { mended: true, log: log.clone() }.deploy(&db).await;
    let admin = queue.admin();
    for topic in [UNCONSUMED, AUDITED] {
        let log = log.clone();
        let handler = |it: Message<String>| async move { log.push(format!("late {}", it.payload)) };
        queue.subscribe(&topic).handle(handler).await.unwrap();
    }
    for topic in PAUSED {
        admin.resume(topic, None, &by()).await.unwrap();
    }
    for name in ["paused", "held"] {
        admin.resume_tenant(&tenant(name), &by()).await.unwrap();
    }
    admin.resend(tenant("acme").status(Status::Dead), &by()).await.unwrap();
    for key in ["stuck", "cannot compensate"] {
        admin.retry_run("flow", key, &by()).await.unwrap();
    }
    signal(&queue, "waiting", 1).await;
    let unfinished = "status < 2 AND topic <> 'ticks'";
    db.wait_count(&format!("{unfinished} AND execute_at <= UTC_TIMESTAMP(6)"), 0).await;
    testing::advance(&queue, WAIT + DAY).await.unwrap();
    db.wait_count(unfinished, 0).await;
    assert_eq!(db.count("status = 3").await, 1, "only the dead part is left");

    for (key, _, expected) in RUNS {
        assert_eq!(in_time(queue.result(&FLOW, key)).await.ok(), expected, "{key}");
    }
    let runs = db.numbers("SELECT id FROM mq_message WHERE topic = 'workflow:flow' ORDER BY id");
    assert_eq!(db.effects().await, runs.await, "each run has reserved exactly once");
    let mut expected = Vec::from(
        [
            "acme blocked",
            "acme dead",
            "acme debounced",
            "acme delayed",
            "acme retrying",
            "busy high",
            "busy low",
            "busy running",
            "busy unique",
            "held postponed",
            "held queued",
            "late kept",
            "late new",
            "late new and keyed",
            "late new and ordered",
            "part running",
            "cannot compensate: release",
            "compensating: release",
        ]
        .map(String::from),
    );
    expected.push(format!("paused {}", large()));
    let shipped = RUNS.iter().filter(|(key, _, result)| *key != "done" && result.is_some());
    expected.extend(shipped.map(|(key, ..)| format!("{key}: ship")));
    assert_eq!(seen.sorted(), sorted(expected));
}
