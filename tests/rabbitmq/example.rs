//! The orders example, as real processes.

use lapin::options::QueueDeclareOptions;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::private::PrivateBroker;
use crate::support::service::{self, Service, TOKEN, url_of};
use crate::support::*;

pub(crate) async fn order(service: &Service, amount: &str) -> u64 {
    let body = format!(r#"{{"userId": 1, "amount": {amount}, "remark": "it's 💥"}}"#);
    let (status, id) = service.call("POST /orders", &body).await;
    assert_eq!(status, 200, "{id}");
    id.as_u64().unwrap()
}

pub(crate) async fn message(service: &Service, order: u64, status: &str) -> Value {
    let (line, mut last) = (format!("GET /messages/key/ORDER_CREATED:{order}"), Value::Null);
    wait_for(json!(status), async || {
        last = service.ok(&line).await;
        last["messageStatus"].clone()
    })
    .await;
    last
}

async fn point_status(service: &Service, order: u64) -> Value {
    service.ok(&format!("GET /orders/{order}")).await["pointStatus"].clone()
}

async fn assert_points(service: &Service, balance: u64, entries: u64) {
    let expected = json!({ "userId": 1, "balance": balance, "ledgerEntries": entries });
    assert_eq!(service.ok("GET /points/1").await, expected);
}

/// If both services declared at once, one could publish to a queue that the other is still starting.
async fn wait_for_topology(url: &str) {
    let connection = lapin::Connection::connect(url, Default::default()).await.unwrap();
    wait_for(true, async || {
        let (last, options) = ("reliable.order.receipt.queue", QueueDeclareOptions::default());
        let channel = connection.create_channel().await.unwrap();
        channel.queue_declare(last.into(), options.passive(), Default::default()).await.is_ok()
    })
    .await;
}

/// Leaves 119 points from two orders.
async fn grant_fail_resend_and_close(orders: &Service, points: &Service) {
    let first = order(orders, "99.90").await;
    let view = message(orders, first, "CONSUME_SUCCESS").await;
    assert_eq!([&view["bizType"], &view["bizId"]], ["ORDER_CREATED", &first.to_string()]);
    assert!(
        view["consumeTime"].is_string() && view["messageBody"].as_str().unwrap().contains("99.90")
    );
    for path in ["messages", "reliable-messages"] {
        assert_eq!(
            orders.ok(&format!("GET /{path}/{}", view["id"])).await["messageKey"],
            view["messageKey"]
        );
    }
    let shown = orders.ok(&format!("GET /orders/{first}")).await;
    assert_eq!([&shown["orderStatus"], &shown["pointStatus"]], ["CREATED", "GRANTED"]);
    assert!(view["messageBody"].as_str().unwrap().contains(shown["orderNo"].as_str().unwrap()));
    assert_eq!(
        orders.call(&format!("POST /reliable-messages/{}/resend", view["id"]), "").await.0,
        409
    );

    assert!(orders.ok("GET /dashboard").await.as_str().unwrap().contains("order.created"));

    points.ok("POST /test/consumer-failure/enable").await;
    assert_eq!(points.ok("GET /test/consumer-failure").await["enabled"], true);
    let (second, third) = (order(orders, r#""20""#).await, order(orders, "0.01").await);
    let (dead, unwanted) =
        (message(orders, second, "DEAD").await, message(orders, third, "DEAD").await);
    assert_eq!(dead["failReason"], "the failure switch is on");
    assert_eq!(point_status(orders, second).await, "WAIT_GRANT");
    assert_points(points, 99, 1).await;

    points.ok("POST /test/consumer-failure/disable").await;
    orders.ok(&format!("POST /reliable-messages/{}/resend", dead["id"])).await;
    let closed = orders.ok(&format!("POST /reliable-messages/{}/close", unwanted["id"])).await;
    assert_eq!(closed["messageStatus"], "CLOSED");
    let resent = message(orders, second, "CONSUME_SUCCESS").await;
    assert_eq!([&dead["resendCount"], &resent["resendCount"]], [0, 1]);
    let times = [&resent["createTime"], &dead["updateTime"], &resent["updateTime"]];
    let parse = humantime_serde::re::humantime::parse_rfc3339;
    assert!(times.map(|time| parse(time.as_str().unwrap()).unwrap()).is_sorted_by(|a, b| a < b));
    assert_eq!(point_status(orders, second).await, "GRANTED");
    assert_points(points, 119, 2).await;
}

#[tokio::test]
async fn the_flow_runs_with_no_broker() {
    service::run_if_child().await;
    let db = Db::empty().await;
    let service = Service::start("--no-broker", &[("DATABASE_URL", &url_of(&db))]).await;
    grant_fail_resend_and_close(&service, &service).await;

    let amounts = [
        "0", "0.009", "-1", "1.005", "1e30", "null", "true", r#""""#, r#""1.""#, r#""abc""#, "[1]",
        "1,",
    ];
    for amount in amounts {
        let (status, body) =
            service.call("POST /orders", &format!(r#"{{"userId": 1, "amount": {amount}}}"#)).await;
        assert!(status / 100 == 4 && body["error"].is_string(), "{amount}: {status} {body}");
    }
    assert_eq!(service.call("POST /orders", r#"{"amount": 1}"#).await.0, 422);
    assert_eq!(db.number("SELECT COUNT(*) FROM orders").await, 3);
    for line in [
        "GET /orders/99",
        "GET /messages/99",
        "GET /messages/key/x",
        "POST /reliable-messages/99/close",
    ] {
        assert_eq!(service.call(line, "").await.0, 404, "{line}");
    }
    let foreign = service.request("POST /test/consumer-failure/enable", "Origin: null\r\n", "");
    assert_eq!(foreign.await.0, 403);

    drop(service);
    let refusal = service::refusal("--only orders", &[("DATABASE_URL", &url_of(&db))]).await;
    assert!(refusal.contains("group order-point-consumer, of the other mode"), "{refusal}");
}

#[tokio::test]
async fn a_signal_stops_claiming_while_an_open_request_finishes() {
    let db = Db::empty().await;
    let service = Service::start("--no-broker", &[("DATABASE_URL", &url_of(&db))]).await;
    let instances = async || db.number("SELECT COUNT(*) FROM mq_instance").await;
    wait_for(1, &instances).await;
    let (body, mut reply) = (r#"{"userId": 1, "amount": 5}"#, String::new());
    let mut request = service.terminate_during_order(body.len()).await;
    wait_for(0, &instances).await;

    request.write_all(body.as_bytes()).await.unwrap();
    in_time(request.read_to_string(&mut reply)).await.unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    assert_eq!(db.count("topic = 'order.created' AND status = 0").await, 1);
}

/// As when one release has published an order, and the next publishes it again with another body.
#[tokio::test]
async fn an_order_that_is_stored_twice_earns_its_points_once() {
    let db = Db::empty().await;
    db.run(
        "CREATE TABLE point_ledger (id SERIAL PRIMARY KEY, user_id BIGINT UNSIGNED NOT NULL,
            order_id BIGINT UNSIGNED NOT NULL, points BIGINT UNSIGNED NOT NULL, KEY (user_id))",
    )
    .await;
    let service = Service::start("--no-broker", &[("DATABASE_URL", &url_of(&db))]).await;
    message(&service, order(&service, "5").await, "CONSUME_SUCCESS").await;
    db.run("INSERT INTO mq_message (topic, payload) SELECT topic, payload FROM mq_message").await;
    db.wait_status(DONE, 2).await;
    assert_points(&service, 5, 1).await;
}

#[tokio::test]
async fn it_will_not_listen_beyond_loopback_without_a_token() {
    // With no database to open, it could not get as far as listening even if the check were gone.
    let environment = [("LISTEN_ON", "0.0.0.0"), ("DATABASE_URL", "")];
    assert!(service::refusal("--no-broker", &environment).await.contains("set ADMIN_TOKEN"));
}

/// Needs the points service to be stopped. Returns the message's id.
async fn a_rejected_order_is_dead_at_once(orders: &Service, amqp_url: &str) -> Value {
    let order = order(orders, "3").await;
    let reject = "tag, _, body = take('reliable.order.point.queue')
channel.basic_reject(tag, requeue=False); print(body.decode())";
    let body = Rabbit::at(amqp_url.to_owned()).peer(reject).await;
    let view = message(orders, order, "DEAD").await;
    assert!(view["failReason"].as_str().unwrap().ends_with("dead-lettered it: rejected"));
    assert_eq!(view["messageBody"], body);
    let body: Value = serde_json::from_str(&body).unwrap();
    assert_eq!([&body["messageId"], &body["messageKey"]], [&view["id"], &view["messageKey"]]);
    view["id"].clone()
}

async fn the_manuals_sql_runs(orders: &Db, points: &Db) {
    let blocks = include_str!("../../docs/orders.md").split("```sql\n").skip(1);
    let statements: Vec<_> =
        blocks.flat_map(|it| it.split("```").next().unwrap().split(";\n")).collect();
    let selects: Vec<_> = statements.into_iter().filter(|sql| sql.contains("SELECT")).collect();
    assert!(selects.len() > 5);
    for sql in selects {
        let sql = sql.replace("demo_orders", &orders.name).replace("demo_points", &points.name);
        assert!(!orders.texts(&sql, 0).await.is_empty(), "{sql}");
    }
}

/// One test, because the example's names are fixed and each start of a broker takes seconds.
#[tokio::test]
async fn two_services_grant_points_once_whatever_fails() {
    let mut broker = PrivateBroker::new().await;
    let (orders_db, points_db) = (Db::empty().await, Db::empty().await);
    let (orders_url, points_url, amqp_url) =
        (url_of(&orders_db), url_of(&points_db), broker.url.clone());
    let environment = |points_url| {
        [
            ("DATABASE_URL", &*orders_url),
            ("POINTS_DATABASE_URL", points_url),
            ("AMQP_URL", &amqp_url),
            ("ADMIN_TOKEN", TOKEN),
        ]
    };
    let orders = Service::start("--only orders", &environment(&points_url)).await;
    wait_for_topology(&amqp_url).await;
    let points = Service::start("--only points", &environment(&points_url)).await;

    for (service, line) in [
        (&orders, "POST /reliable-messages/1/resend"),
        (&orders, "POST /reliable-messages/1/close"),
        (&points, "POST /test/consumer-failure/enable"),
        (&points, "GET /test/consumer-failure"),
        (&orders, "GET /dashboard"),
        (&points, "GET /points-dashboard"),
    ] {
        assert_eq!(service.request(line, "", "").await.0, 401);
        assert_eq!(service.request(line, "Authorization: Bearer wrong\r\n", "").await.0, 401);
    }
    grant_fail_resend_and_close(&orders, &points).await;
    assert_eq!(points_db.count("status = 3 AND retry_count = 2").await, 1);
    assert_eq!(orders_db.number("SELECT COUNT(*) FROM mq_audit").await, 2);

    let first = message(&orders, 1, "CONSUME_SUCCESS").await;
    assert_eq!(
        [&first["exchangeName"], &first["routingKey"]],
        ["reliable.order.exchange", "reliable.order.point.routing"]
    );
    assert!(first["confirmTime"].is_string());
    let receipts = "topic = 'rabbitmq.receipts'";
    let before = points_db.count(receipts).await;
    let duplicate = Filter::from(first["id"].as_u64().unwrap()).group("rabbitmq");
    admin::Admin::new(orders_db.pool.clone())
        .await
        .unwrap()
        .replay(duplicate, &by())
        .await
        .unwrap();
    points_db.wait_count(receipts, before + 1).await;
    assert_points(&points, 119, 2).await;

    broker.kill();
    let mut waiting = Vec::new();
    for _ in 0..5 {
        waiting.push(order(&orders, "10").await);
    }
    wait_for(true, async || {
        let view = message(&orders, waiting[4], "WAIT_SEND").await;
        assert!(view["nextRetryTime"].is_string() && view["maxRetryCount"] == 5, "{view}");
        view["failReason"].is_string()
    })
    .await;
    broker.start().await;
    for order in waiting {
        assert_eq!(message(&orders, order, "CONSUME_SUCCESS").await["retryCount"], 0);
    }
    assert_points(&points, 169, 7).await;
    points_db.wait_count(&format!("{receipts} AND status <> 2"), 0).await;
    drop(points);
    let rejected = a_rejected_order_is_dead_at_once(&orders, &amqp_url).await;

    // The proxy lets the feed's commit through and withholds the answer, so no ack can follow.
    let proxy = Proxy::to(&points_db).await;
    let mut proxied = url::Url::parse(&points_url).unwrap();
    proxied.set_port(Some(proxy.pool.connect_options().get_port())).unwrap();
    proxied.set_query(Some("ssl-mode=disabled"));
    let points = Service::start("--only points", &environment(proxied.as_str())).await;
    let (mut storing, committed) = (false, Gate::new());
    let frozen = committed.clone();
    proxy.rule(move |sql| {
        storing |= sql.contains("INSERT INTO mq_receipt");
        if frozen.is_cancelled() {
            return Some(Fault::Swallow);
        }
        (storing && sql == "COMMIT").then(|| (frozen.cancel(), Fault::LoseReply).1)
    });
    let last = order(&orders, "1000").await;
    in_time(committed.cancelled()).await;
    let stored = format!("dedup_key LIKE '%|ORDER_CREATED:{last}'");
    points_db.wait_count(&format!("{stored} AND status = 0"), 1).await;
    drop(points);
    proxy.down();
    let points = Service::start("--only points", &environment(&points_url)).await;
    message(&orders, last, "CONSUME_SUCCESS").await;
    let after = order(&orders, "1").await;
    message(&orders, after, "CONSUME_SUCCESS").await;
    assert_points(&points, 1170, 9).await;
    assert_eq!(points_db.count(&stored).await, 1);
    wait_for(9, async || {
        orders_db.number("SELECT COUNT(*) FROM orders WHERE point_status = 'GRANTED'").await
    })
    .await;

    orders.ok(&format!("POST /reliable-messages/{rejected}/resend")).await;
    wait_for(json!(1173), async || points.ok("GET /points/1").await["balance"].clone()).await;
    the_manuals_sql_runs(&orders_db, &points_db).await;

    drop(orders);
    let refusal = service::refusal("--no-broker", &environment(&points_url)).await;
    assert!(refusal.contains("group rabbitmq, of the other mode"), "{refusal}");
}
