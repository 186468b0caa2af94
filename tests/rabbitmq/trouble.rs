//! The broker's trouble is not the message's: it uses no retry, shows, and heals by itself.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::support::peer::wait_reported;
use crate::support::*;

/// With no retries, one that is used makes a dead letter.
fn strict(forward: ForwardBuilder<u64>) -> ForwardBuilder<u64> {
    forward.subscription(|options| options.max_retries(0))
}

async fn bare(rabbit: &Rabbit, queue: &Queue) -> Bridge {
    Bridge::to(queue, &rabbit.url).await.unwrap()
}

/// Sends a burst into a full queue on a fanout, and returns how many copies the other queue got.
async fn burst(kind: &str, count: u64, key: fn(&u64, &Message<Raw>) -> String) -> u64 {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let declare =
        "channel.exchange_declare(x, 'fanout'); channel.queue_declare(other, durable=True)";
    let bind = "channel.queue_bind(q, x); channel.queue_bind(other, x)";
    rabbit.peer(&format!("limited(q, 500, {kind:?}); {declare}; {bind}")).await;
    let queue = db.queue().await;
    send_range(&queue, 0..count).await;
    let bridge = bare(&rabbit, &queue).await;
    strict(bridge.forward(&JOBS, rabbit.name("x"))).routing_key_with(key).await.unwrap();
    wait_reported(&db, &queue, &bridge, "a queue is full", true).await;

    rabbit.peer(&format!("drain(q, {count}, pause=0.0002)")).await;
    db.wait_count("status = 2 AND retry_count = 0", count).await;
    rabbit.peer("print(depth(other))").await.parse().unwrap()
}

#[tokio::test]
async fn a_burst_into_a_full_queue_arrives_with_few_copies_for_other_queues() {
    let count = sized(3000, 10_000);
    let (classic, quorum, many_keys) = tokio::join!(
        burst("classic", count, |_, _| "jobs".into()),
        burst("quorum", count, |_, _| "jobs".into()),
        burst("classic", count, |job, _| job.to_string()),
    );
    assert!(classic < count * 2 && quorum < count * 2, "{classic} and {quorum} of {count}");
    // The first publish under each key is what shows that it leads to the full queue.
    assert!(many_keys < count * 5 / 2, "{many_keys} of {count}");
}

#[tokio::test]
async fn a_full_queue_uses_no_retry_shows_and_heals() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    rabbit.peer("limited(q, 3)").await;
    let queue = db.queue().await;
    let bridge = bare(&rabbit, &queue).await;
    // Holding a batch for longer than this timeout would use a retry too.
    let forward = strict(bridge.forward(&JOBS, "")).subscription(|it| it.timeout(ms(4000)));
    let forwarder = forward.routing_key(rabbit.name("q")).await.unwrap();
    let sent = send_range(&queue, 0..500).await;
    wait_reported(&db, &queue, &bridge, "a queue is full", true).await;
    db.wait_count("failures LIKE '%a queue is full%'", 497).await;
    let journey = reach(&forwarder, sent[499].id, JourneyStatus::Waiting).await;
    assert!(journey.reason.unwrap().contains("a queue is full"));
    assert!(!bridge.health().healthy && queue.health().await.healthy);

    rabbit.peer("channel.queue_delete(q); limited(q, 1000)").await;
    db.wait_count("status = 2 AND retry_count = 0", 500).await;
    wait_reported(&db, &queue, &bridge, "a queue is full", false).await;
}

#[tokio::test]
async fn a_full_queue_holds_up_no_other_routing_key() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    rabbit.peer("limited(q, 0); limited(other, 100)").await;
    let queue = db.queue().await;
    let (full, free) = (rabbit.name("q"), rabbit.name("other"));
    let route = move |job: &u64, _: &_| if *job < 2500 { full.clone() } else { free.clone() };
    send_range(&queue, 0..2510).await;
    let bridge = bare(&rabbit, &queue).await;
    strict(bridge.forward(&JOBS, "")).routing_key_with(route).await.unwrap();
    db.wait_status(DONE, 10).await;
    assert_eq!(rabbit.peer("print(depth(other))").await, "10");
    assert_eq!(db.count("status = 3 OR retry_count > 0").await, 0);
}

#[tokio::test]
async fn a_deleted_exchange_and_lost_bindings_are_declared_again() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let bridge = rabbit.bridge(&queue).await;
    strict(bridge.forward(&JOBS, rabbit.name("x"))).await.unwrap();
    connected(&bridge).await;
    let damages = [
        "channel.exchange_delete(x); channel.exchange_declare(x, durable=True)",
        "channel.exchange_delete(x)",
        "channel.queue_delete(q)",
    ];
    for (round, damage) in (1..).zip(damages) {
        rabbit.peer(damage).await;
        send_range(&queue, 0..20).await;
        rabbit.peer("drain(q, 20)").await;
        db.wait_count("status = 2 AND retry_count = 0", 20 * round).await;
    }

    rabbit.peer("channel.exchange_delete(x); channel.exchange_declare(x, 'topic')").await;
    send(&queue, 7).await;
    wait_reported(&db, &queue, &bridge, "inequivalent arg", true).await;
    rabbit.peer("channel.exchange_delete(x); drain(q, 1)").await;
    db.wait_count("status = 2 AND retry_count = 0", 61).await;
}

#[tokio::test]
async fn a_binding_that_the_broker_lists_and_does_not_follow_is_made_anew() {
    for (kind, pattern) in [("direct", "jobs"), ("topic", "*.#"), ("fanout", "")] {
        let (db, rabbit) = (Db::new().await, Rabbit::new());
        let (queue, x) = (db.queue().await, rabbit.name("x"));
        rabbit.peer(&format!("spoil_binding(x, '{kind}', q, '{pattern}', 'jobs')")).await;
        let exchange = match kind {
            "direct" => Exchange::direct(&x),
            "topic" => Exchange::topic(&x),
            _ => Exchange::fanout(&x),
        };
        let bound = BrokerQueue::classic(rabbit.name("q")).bind(&x, pattern);
        let topology = Topology::new().exchange(exchange).queue(bound);
        let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
        strict(bridge.forward(&JOBS, x)).await.unwrap();
        send_range(&queue, 0..20).await;
        db.wait_count("status < 2", 0).await;
        assert_eq!(db.count("status = 2 AND retry_count = 0").await, 20, "{kind}");
        assert_eq!(rabbit.peer("print(depth(q))").await, "20", "{kind}");
    }
}

#[tokio::test]
async fn a_binding_that_only_the_consumer_declares_comes_back() {
    let (from, to, rabbit) = (Db::new().await, Db::new().await, Rabbit::new());
    let (sending, receiving) = (from.queue().await, to.queue().await);
    let feeding = rabbit.bridge(&receiving).await;
    feeding.feed(rabbit.name("q"), &JOBS).await.unwrap();
    connected(&feeding).await;
    let exchange = Topology::new().exchange(Exchange::direct(rabbit.name("x")));
    let bridge = Bridge::to(&sending, &rabbit.url).topology(exchange).await.unwrap();
    strict(bridge.forward(&JOBS, rabbit.name("x"))).await.unwrap();
    send(&sending, 1).await;
    from.wait_status(DONE, 1).await;

    rabbit.peer("channel.exchange_delete(x)").await;
    send(&sending, 2).await;
    to.wait_count("topic = 'jobs'", 2).await;
    from.wait_count("status = 2 AND retry_count = 0", 2).await;
}

#[tokio::test]
async fn with_no_topology_a_missing_exchange_waits_and_a_missing_binding_shows() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    send_range(&queue, 0..50).await;
    let bridge = bare(&rabbit, &queue).await;
    let forwarder = strict(bridge.forward(&JOBS, rabbit.name("x"))).await.unwrap();
    wait_reported(&db, &queue, &bridge, "no exchange", true).await;
    db.wait_count("failures LIKE '%NOT_FOUND - no exchange%'", 50).await;

    queue.admin().pause("jobs", None, &by()).await.unwrap();
    db.wait_status(PENDING, 50).await;
    let bind = "channel.queue_bind(q, x, 'jobs')";
    rabbit.peer(&format!("limited(q, 99); channel.exchange_declare(x); {bind}")).await;
    queue.admin().resume("jobs", None, &by()).await.unwrap();
    db.wait_count("status = 2 AND retry_count = 0", 50).await;
    wait_reported(&db, &queue, &bridge, "no exchange", false).await;

    rabbit.peer("channel.queue_unbind(q, x, 'jobs')").await;
    let id = send(&queue, 7).await;
    wait_reported(&db, &queue, &bridge, "NO_ROUTE", true).await;
    reach(&forwarder, id, JourneyStatus::Dead).await;
    rabbit.peer(bind).await;
    forwarder.resend(id, &by()).await.unwrap();
    wait_reported(&db, &queue, &bridge, "NO_ROUTE", false).await;
}

/// A step of a test with a private broker, since it changes the account.
pub(crate) async fn a_missing_permission_waits(broker: &private::PrivateBroker) {
    let (db, rabbit) = (Db::new().await, Rabbit::at(broker.url.clone()));
    rabbit.peer("limited(q, 99)").await;
    broker.control(&["set_permissions", "mq", ".*", "^$", ".*"]).await;
    let queue = db.queue().await;
    let bridge = bare(&rabbit, &queue).await;
    strict(bridge.forward(&JOBS, "")).routing_key(rabbit.name("q")).await.unwrap();
    send_range(&queue, 0..20).await;
    wait_reported(&db, &queue, &bridge, "ACCESS_REFUSED", true).await;
    broker.control(&["set_permissions", "mq", ".*", ".*", ".*"]).await;
    db.wait_count("status = 2 AND retry_count = 0", 20).await;
    wait_reported(&db, &queue, &bridge, "ACCESS_REFUSED", false).await;
}

#[tokio::test]
async fn a_bridge_that_has_shut_down_reports_nothing() {
    let (db, rabbit) = (Db::new().await, Rabbit::new());
    let queue = db.queue().await;
    let bridge = bare(&rabbit, &queue).await;
    bridge.feed(rabbit.name("q"), &JOBS).await.unwrap();
    wait_reported(&db, &queue, &bridge, "no queue", true).await;
    bridge.shutdown().await;
    assert_eq!(queue.health().await.warnings, [""; 0]);
    let findings = admin::doctor(&db.pool).await.unwrap();
    assert!(findings.iter().all(|finding| finding.check != "destination"), "{findings:?}");
}

/// Counts the warnings and errors of the whole process, by the line of code that logs them.
struct Warnings(Arc<Mutex<HashMap<&'static str, u64>>>);

impl<S: tracing::Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        *self.0.lock().entry(event.metadata().name()).or_default() += 1;
    }
}

#[tokio::test]
async fn unroutable_messages_do_not_flood_the_log() {
    // For the whole process, because lapin logs from a thread of its own.
    let counts = Arc::default();
    let layer = Warnings(Arc::clone(&counts));
    let warnings = tracing_subscriber::filter::LevelFilter::WARN;
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(warnings).with(layer),
    )
    .unwrap();
    let (db, rabbit, count) = (Db::new().await, Rabbit::new(), sized(2000, 6000));
    let queue = db.queue().await;
    send_range(&queue, 0..count).await;
    let bridge = rabbit.bridge(&queue).await;
    let forward = strict(bridge.forward(&JOBS, rabbit.name("x")));
    forward.routing_key_with(|job, _| job.to_string()).await.unwrap();
    db.wait_count("status = 3 AND failures LIKE '%NO_ROUTE%'", count).await;
    wait_problem(&bridge, "NO_ROUTE").await;
    let loudest = counts.lock().clone().into_iter().max_by_key(|(_, lines)| *lines).unwrap();
    assert!(loudest.1 < count / 4, "{loudest:?}");
}
