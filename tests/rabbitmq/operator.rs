//! A dead journey is a dead letter, whoever learns of the death and whichever tool looks.

use JourneyStatus::{Closed, Consumed, Dead, Sent};
use reliable_mq::dashboard::{Access, Dashboard};

use crate::support::service::{TOKEN, url_of};
use crate::support::*;

const CLOSED: u8 = 4;

struct Sender {
    db: Db,
    queue: Queue,
    bridge: Bridge,
    forwarder: Forwarder,
    /// The reasons that its dead-letter callback got.
    called_back: Log<String>,
}

impl Sender {
    async fn new(rabbit: &Rabbit, topology: Topology) -> Self {
        let db = Db::new().await;
        let queue = db.queue().await;
        let topology = topology.queue(BrokerQueue::classic(rabbit.name("receipts")));
        let bridge = Bridge::to(&queue, &rabbit.url).topology(topology).await.unwrap();
        let (called_back, log) = Log::pair();
        let callback = |dead: DeadLetter| async move { log.push(dead.reason) };
        let forward = bridge.forward(&JOBS, rabbit.name("x"));
        let forward = forward.subscription(|options| options.on_dead_letter(callback));
        let forwarder = forward.receipts(Receipts::on(rabbit.name("receipts"))).await.unwrap();
        connected(&bridge).await;
        Self { db, queue, bridge, forwarder, called_back }
    }

    /// Waits until both the journey and the message's row say so.
    async fn reach(&self, id: u64, journey: JourneyStatus, status: u8) -> Journey {
        reach(&self.forwarder, id, journey).await;
        self.db.wait_count(&format!("id = {id} AND status = {status}"), 1).await;
        reach(&self.forwarder, id, journey).await
    }

    /// Returns once every receipt that was published before this call has had its effect.
    async fn take_receipts(&self, rabbit: &Rabbit) {
        let marker = send_all(&self.queue, [Outgoing::new(&0).delay(HOUR)]).await[0].id.to_string();
        let unreadable = vec![(marker.clone().into_bytes(), BasicProperties::default())];
        rabbit.publish("", &rabbit.name("receipts"), unreadable).await;
        self.db
            .wait_count(&format!("topic LIKE '%dead_letters' AND payload = '{marker}'"), 1)
            .await;
    }
}

fn fanout(rabbit: &Rabbit) -> Topology {
    let queues =
        ["q", "other"].map(|it| BrokerQueue::classic(rabbit.name(it)).bind(rabbit.name("x"), ""));
    queues
        .into_iter()
        .fold(Topology::new().exchange(Exchange::fanout(rabbit.name("x"))), Topology::queue)
}

/// The command line's JSON output.
async fn cli(db: &Db, arguments: &str) -> Vec<Value> {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_reliable-mq"));
    command.args(arguments.split(' ')).arg("--json").env("DATABASE_URL", url_of(db));
    let output = in_time(command.output()).await.unwrap();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

async fn dead_count(db: &Db, topic: &str) -> Value {
    let stats = cli(db, "stats").await;
    stats.iter().find(|group| group["topic"] == topic).unwrap()["dead"]["value"].clone()
}

#[tokio::test]
async fn the_command_line_shows_resends_and_closes_a_dead_journey() {
    let rabbit = Rabbit::new();
    let sender = Sender::new(&rabbit, rabbit.topology()).await;
    let (db, keyed) = (&sender.db, |job| Outgoing::new(&job).ordering_key("key"));
    let ids: Vec<u64> =
        send_all(&sender.queue, [7, 8].map(keyed)).await.iter().map(|it| it.id).collect();
    rabbit.peer("for _ in 1, 2: answer(q, 'dead', reason='no such account')").await;
    assert_eq!(sender.called_back.take(2).await, ["no such account"; 2]);

    assert_eq!(dead_count(db, "jobs").await, 2);
    assert_eq!(cli(db, "list --topic jobs --status dead").await.len(), 2);
    let shown = &cli(db, &format!("show {}", ids[0])).await[0]["groups"][0];
    assert_eq!([&shown["status"], &shown["failures"][0]["error"]], ["dead", "no such account"]);

    cli(db, &format!("close {}", ids[1])).await;
    sender.reach(ids[1], Closed, CLOSED).await;
    assert_eq!(sender.forwarder.dead(0, 10).await.unwrap(), [ids[0]]);
    for id in ids {
        cli(db, &format!("resend {id}")).await;
        assert_eq!(rabbit.peer("print(answer(q, 'done'))").await, "1");
        assert_eq!(sender.reach(id, Consumed, DONE).await.resends, 1);
    }
    assert_eq!(dead_count(db, "jobs").await, 0);
}

#[tokio::test]
async fn the_dashboard_shows_resends_and_closes_a_dead_journey() {
    let (rabbit, to) = (Rabbit::new(), Db::new().await);
    let sender = Sender::new(&rabbit, rabbit.topology()).await;
    let (receiving, repaired) = (to.queue().await, Gate::new());
    let is_repaired = repaired.clone();
    let handler = |message| async move {
        if is_repaired.is_cancelled() {
            apply(message).await
        } else {
            Err(Failure::permanent("no account"))
        }
    };
    receiving.subscribe(&JOBS).group("points").handle(handler).await.unwrap();
    let feeding = rabbit.bridge(&receiving).await;
    feeding.feed(rabbit.name("q"), &JOBS).receipts_from("points").await.unwrap();
    let sent = send_range(&sender.queue, 0..200).await;
    sender.db.wait_status(DEAD, 200).await;
    repaired.cancel();

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let site = format!("http://{}", listener.local_addr().unwrap());
    let app = Dashboard::new(sender.queue.admin(), Access::token(TOKEN)).router();
    tokio::spawn(axum::serve(listener, app).into_future());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for page in
        ["/dead".into(), "/messages?status=dead".into(), format!("/messages/{}", sent[0].id)]
    {
        let response = client.get(format!("{site}{page}")).bearer_auth(TOKEN).send().await.unwrap();
        let html = response.text().await.unwrap();
        assert!(html.contains("/jobs/points") && html.contains("no account"), "{page}: {html}");
    }
    let changes = [("close", json!({ "id": sent[0].id })), ("resend", json!({ "topic": "jobs" }))];
    for (action, filter) in changes {
        let request = client.post(format!("{site}/api/change/{action}")).bearer_auth(TOKEN);
        let response = request.json(&json!({ "filter": filter, "reason": "a test" })).send().await;
        response.unwrap().error_for_status().unwrap();
    }
    wait_for((1..200).collect(), async || to.effects().await).await;
    sender.reach(sent[199].id, Consumed, DONE).await;
    sender.reach(sent[0].id, Closed, CLOSED).await;

    // A repair at the consumer clears the sender's record too.
    receiving.admin().resend(Filter::new().topic("jobs"), &by()).await.unwrap();
    sender.reach(sent[0].id, Consumed, DONE).await;
}

#[tokio::test]
async fn journeys_that_release_0_1_ended_show_with_no_bridge_running() {
    for (state, status, failure) in
        [(3, "dead", "no such account"), (4, "closed", "closed by a: b")]
    {
        let dump = include_str!("../fixtures/schema-1.sql");
        let end = format!(
            "UPDATE mq_journey SET state = {state}, overdue_at = NULL, reason = '{failure}'"
        );
        let (db, rabbit) = (Db::restored(&format!("{dump}\n{end}")).await, Rabbit::new());
        let shown = &cli(&db, "show 17").await[0]["groups"][0];
        assert_eq!([&shown["status"], &shown["failures"][0]["error"]], [status, failure]);
        assert_eq!(dead_count(&db, "outbound").await, u8::from(status == "dead"));
        cli(&db, "resend 17").await;

        rabbit.peer("limited(q, 9); limited(receipts, 9)").await;
        let bridge = Bridge::to(&db.queue().await, &rabbit.url).await.unwrap();
        let forward =
            bridge.forward(&Topic::<Raw>::new("outbound"), "").routing_key(rabbit.name("q"));
        let forwarder = forward.receipts(Receipts::on(rabbit.name("receipts"))).await.unwrap();
        assert_eq!(rabbit.peer("print(answer(q, 'done'))").await, "1");
        reach(&forwarder, 17, Consumed).await;
    }
}

#[tokio::test]
async fn a_rejected_or_unrouted_message_is_one_dead_letter_that_one_resend_repairs() {
    let rabbit = Rabbit::new();
    let (x, ax, aq) = (rabbit.name("x"), rabbit.name("ax"), rabbit.name("aq"));
    let rejecting = BrokerQueue::quorum(rabbit.name("q"));
    let rejecting = rejecting.dead_letter(rabbit.name("dlx"), rabbit.name("dlq"), "dead");
    let topology =
        Topology::new().exchange(Exchange::direct(x).alternate(ax, &aq)).queue(rejecting);
    let sender = Sender::new(&rabbit, topology).await;
    sender.bridge.collect_dead_letters(aq).await.unwrap();
    sender.bridge.collect_dead_letters(rabbit.name("dlq")).await.unwrap();

    let id = send(&sender.queue, 7).await;
    assert!(sender.reach(id, Dead, DEAD).await.reason.unwrap().contains("had no route"));
    rabbit.peer("channel.queue_bind(q, x, 'jobs')").await;
    cli(&sender.db, &format!("resend {id}")).await;
    rabbit.peer("reject(q)").await;
    assert!(sender.reach(id, Dead, DEAD).await.reason.unwrap().ends_with("it: rejected"));
    assert_eq!(sender.db.count("TRUE").await, 1);

    // Another message that copies the headers is not ours, and must be kept.
    cli(&sender.db, &format!("resend {id}")).await;
    let derive =
        "channel.basic_publish('', dlq, 'derived', take(q)[1]); channel.basic_nack(0, True)";
    rabbit.peer(derive).await;
    sender.db.wait_count("payload = 'derived' AND status = 3", 1).await;
    sender.reach(id, Sent, DONE).await;
    rabbit.peer("answer(q, 'done')").await;
    assert_eq!(sender.reach(id, Consumed, DONE).await.resends, 2);
}

#[tokio::test]
async fn a_collector_in_another_database_tells_the_sender() {
    let (rabbit, to) = (Rabbit::new(), Db::new().await);
    let sender = Sender::new(&rabbit, rabbit.topology()).await;
    let collecting = to.queue().await;
    rabbit.bridge(&collecting).await.collect_dead_letters(rabbit.name("dlq")).await.unwrap();
    let id = send(&sender.queue, 7).await;
    rabbit.peer("reject(q)").await;
    assert!(sender.reach(id, Dead, DEAD).await.reason.unwrap().ends_with("it: rejected"));

    cli(&to, "resend --topic rabbitmq.dead_letters --yes --reason fixed").await;
    rabbit.peer("answer(q, 'done')").await;
    sender.reach(id, Consumed, DONE).await;
}

#[tokio::test]
async fn one_consumers_success_does_not_hide_anothers_failure() {
    let rabbit = Rabbit::new();
    let sender = Sender::new(&rabbit, fanout(&rabbit)).await;
    for (mail, points) in [("", ""), ("consumer='mail'", "consumer='points'")] {
        let done = format!("answer(other, 'done', {mail})");
        let dead = format!("answer(q, 'dead', reason='no account', {points})");
        for answers in [format!("{done}; {dead}"), format!("{dead}; {done}")] {
            let id = send(&sender.queue, 7).await;
            rabbit.peer(&answers).await;
            sender.take_receipts(&rabbit).await;
            assert_eq!(sender.reach(id, Dead, DEAD).await.reason.unwrap(), "no account");

            sender.forwarder.resend(id, &by()).await.unwrap();
            rabbit.peer(&done).await;
            if !points.is_empty() {
                sender.take_receipts(&rabbit).await;
                sender.reach(id, Sent, DONE).await;
            }
            rabbit.peer(&format!("answer(q, 'done', {points})")).await;
            sender.reach(id, Consumed, DONE).await;
        }
    }
}

#[tokio::test]
async fn two_feeds_on_a_fanout_each_have_their_say() {
    let rabbit = Rabbit::new();
    let sender = Sender::new(&rabbit, fanout(&rabbit)).await;
    let (services, (runs, run)) = ([Db::new().await, Db::new().await], Log::pair());
    for (db, name) in services.iter().zip(["q", "other"]) {
        let (queue, run) = (db.queue().await, run.clone());
        let handler = move |message| async move {
            if name == "q" && (run.push(()), run.len()).1 == 1 {
                return Err(Failure::permanent("no account"));
            }
            apply(message).await
        };
        queue.subscribe(&JOBS).handle(handler).await.unwrap();
        let bridge = Bridge::to(&queue, &rabbit.url).await.unwrap();
        bridge.feed(rabbit.name(name), &JOBS).receipts_from(DEFAULT_GROUP).await.unwrap();
    }
    let id = send(&sender.queue, 7).await;
    for db in &services {
        db.wait_count("topic = 'rabbitmq.receipts' AND status = 2", 1).await;
    }
    sender.take_receipts(&rabbit).await;
    sender.reach(id, Dead, DEAD).await;
    assert!(sender.db.failures(id).await[0].contains(&services[0].name));

    cli(&sender.db, &format!("resend {id}")).await;
    sender.reach(id, Consumed, DONE).await;
    assert_eq!([services[0].effects().await, services[1].effects().await], [[7], [7]]);
    assert_eq!(runs.len(), 2);
}

#[tokio::test]
async fn a_locked_message_holds_up_no_receipt_and_follows_its_journey_later() {
    let rabbit = Rabbit::new();
    let sender = Sender::new(&rabbit, rabbit.topology()).await;
    let id = send(&sender.queue, 7).await;
    sender.reach(id, Sent, DONE).await;
    let peek = "h = take(q)[1].headers; r = {'receipt_id': h['mq-receipt-id'], 'resend': 0, 'consumer': 'a'}";
    for (outcome, journey, status) in [("dead", Dead, DEAD), ("done", Consumed, DONE)] {
        let mut tx = sender.db.pool.begin().await.unwrap();
        let lock = sqlx::query("SELECT 1 FROM mq_message WHERE id = ? AND copy = 0 FOR UPDATE");
        lock.bind(id).execute(&mut *tx).await.unwrap();
        let report = format!(
            "channel.basic_publish('', receipts, json.dumps(dict(r, outcome={outcome:?})))"
        );
        rabbit.peer(&format!("{peek}; {report}")).await;
        reach(&sender.forwarder, id, journey).await;
        tx.rollback().await.unwrap();
        sender.reach(id, journey, status).await;
    }
}

#[tokio::test]
async fn a_receipts_time_may_be_a_number_and_a_strange_field_does_not_cost_it() {
    let rabbit = Rabbit::new();
    let sender = Sender::new(&rabbit, rabbit.topology()).await;
    let given = SystemTime::UNIX_EPOCH + Duration::from_secs(1_924_992_000);
    for (fields, time) in [
        ("at=1924992000", Some(given)),
        ("at=1924992000.5", Some(given + ms(500))),
        ("at=1924992000250", Some(given + ms(250))),
        ("at=-1, reason=404, consumer=7", None),
        ("at={}, reason=None", None),
    ] {
        let id = send(&sender.queue, 7).await;
        rabbit.peer(&format!("answer(q, 'done', {fields})")).await;
        let journey = reach(&sender.forwarder, id, Consumed).await;
        let consumed_at = journey.consumed_at.unwrap();
        assert!(time.map_or(consumed_at > journey.message.created_at, |time| time == consumed_at));
    }
}
