//! The options of `reliable-mq push`, from the command line and from a file.

use serde_json::{Value, json};

use crate::program::*;
use crate::service::*;
use crate::support::*;

async fn check_file(bytes: impl AsRef<[u8]>) -> (i32, String) {
    let dir = Scratch::new();
    std::fs::write(dir.0.join("routes.toml"), bytes).unwrap();
    let mut command = program(None, "push --config routes.toml --check --json");
    finish(command.current_dir(&dir.0).env("SECRET", SECRET).spawn().unwrap()).await
}

#[tokio::test]
async fn each_route_of_a_file_gets_the_backlog_with_its_own_options() {
    let (db, dir, down) = (Db::new().await, Scratch::new(), Port::new());
    let (billing, mail) = (Service::new(|_| ok()), Service::new(|_| reply("500 No", "")));
    db.plant(20, "topic, payload", "'jobs', n").await;
    let file = format!(
        r#"
        [[route]]
        topic = "jobs"
        group = "down"
        to = "{}"

        [[route]]
        topic = "jobs"
        group = "billing"
        to = "${{BILLING}}/in"
        secret = "${{SECRET}}"
        headers = {{ authorization = "Bearer ${{TOKEN}}" }}
        rate_limit = "500/s"
        global_concurrency = 7
        tenant_rate_limit = "400/2s"
        tenant_concurrency = 6

        [[route]]
        topic = "jobs"
        group = "mail"
        to = "{}"
        retry = "1ms"
        max_retries = 1
        "#,
        down.url, mail.url
    );
    std::fs::write(dir.0.join("routes.toml"), file).unwrap();
    let mut command = program(Some(&db), "push --config routes.toml");
    command.envs([("BILLING", &*billing.url), ("SECRET", SECRET), ("TOKEN", "t")]);
    let _child = command.current_dir(&dir.0).spawn().unwrap();
    db.wait_status(DONE, 20).await;
    db.wait_status(DEAD, 20).await;

    assert_eq!((billing.requests.len(), mail.requests.len()), (20, 40));
    let (signed, unsigned) = (&billing.requests.all()[0], &mail.requests.all()[0]);
    assert_eq!((&*signed.line, signed.header("authorization")), ("POST /in HTTP/1.1", "Bearer t"));
    assert!(signed.header("webhook-signature").starts_with("v1,"));
    assert!(unsigned.headers.iter().all(|(name, _)| name != "webhook-signature"));
    let limits = db.texts("SELECT limits FROM mq_group WHERE name = 'billing'", 0).await;
    let limit = |most, secs, at_once| json!({ "rate": [most, { "secs": secs, "nanos": 0 }], "concurrency": at_once });
    let expected = json!({ "group": limit(500, 1, 7), "tenant": limit(400, 2, 6) });
    assert_eq!(serde_json::from_str::<Value>(&limits[0]).unwrap(), expected);
}

#[tokio::test]
async fn a_pattern_posts_the_messages_of_every_topic_that_it_matches() {
    let (db, service) = (Db::new().await, Service::new(|_| ok()));
    let send = async |topic: &str| db.plant(1, "topic, payload", &format!("'{topic}', n")).await;
    send("order.created").await;
    let arguments = format!("push order.* --group g --take-backlog --to {}", service.url);
    let mut child = program(Some(&db), &arguments).spawn().unwrap();
    first_line(&mut child).await;
    send("order.line.added").await;
    send("order.paid").await;
    let requests = service.requests.take(2).await;
    let mut topics: Vec<_> = requests.iter().map(|request| request.header("mq-topic")).collect();
    topics.sort();
    assert_eq!(topics, ["order.created", "order.paid"]);
    db.wait_count("status = 0", 1).await;

    let arguments = format!("push order.paid --group late --start-from 1h --to {}", service.url);
    let _child = program(Some(&db), &arguments).spawn().unwrap();
    assert_eq!(service.requests.take(1).await[0].header("mq-group"), "late");
}

#[tokio::test]
async fn a_file_in_any_common_encoding_means_what_the_flags_do() {
    let flags = "push jobs --check --json --group café --to http://localhost/x --concurrency 3 \
        --timeout 90s --retry 1s,1m --max-retries 4 --rate-limit 5/1h --global-concurrency 6 \
        --retention 2d --move-on-after-dead-letter";
    let expected =
        finish(program(None, flags).env("RELIABLE_MQ_SECRET", SECRET).spawn().unwrap()).await;
    let route: Value = serde_json::from_str(&expected.1).expect(&expected.1);
    let shown = json!([route["to"], route["signed"], route["retry"], route["timeout"]]);
    assert_eq!(shown, json!(["http://localhost", true, ["1s", "1m"], "1m 30s"]));

    let file =
        "[[route]]\ntopic = 'jobs'\ngroup = 'café'\nto = 'http://localhost/x'\nconcurrency = 3
        timeout = '90s'\nretry = ['1s', '1m']\nmax_retries = 4\nrate_limit = '5/1h'
        global_concurrency = 6\nretention = '2d'\nmove_on_after_dead_letter = true
        secret = ['${SECRET}']";
    let windows = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [file.as_bytes(), windows.as_bytes(), &utf16] {
        assert_eq!(check_file(bytes).await, expected);
    }
}

#[tokio::test]
async fn a_mistake_in_a_file_is_named_by_its_line_and_quotes_no_value() {
    let start = "[[route]]\ntopic = 'jobs'\ngroup = 'g'\nto = 'http://localhost/hunter2'\n";
    for (rest, text) in [
        ("secret = hunter2", "line 5: "),
        ("secret = 'hunter2", "line 5: "),
        ("secrets = 'hunter2'", "line 5: unknown field `secrets`"),
        ("secret = 'hunter2'", "line 1: the secret is not"),
        ("secret = ''", "line 1: the decoded secret"),
        ("secret = '${UNSET}'", "line 1: the variable UNSET is not set"),
        ("headers = 'hunter2'", "line 5: write headers as"),
        ("concurrency = 'hunter2'", "line 5: invalid type: a string"),
        ("concurrency = 0", "line 5: "),
        ("timeout = 30", "line 5: "),
        ("rate_limit = '10'", "line 5: write a count and a span"),
        ("[[route]]\ntopic = 'jobs'", "line 5: missing field `group`"),
        (&start.replace("'g'", "''"), "line 5: a topic and a group each have"),
        (start, "line 5: an earlier route has this topic and group"),
    ] {
        let ran = check_file(format!("{start}{rest}")).await;
        assert!(
            ran.0 == 2 && ran.1.contains(text) && !ran.1.contains("hunter2"),
            "{rest}: {ran:?}"
        );
    }
    assert_eq!(check_file("").await, (2, "error: routes.toml has no [[route]]\n".into()));
}

#[tokio::test]
async fn a_mistake_in_the_arguments_quotes_no_secret() {
    for (arguments, text) in [
        ("", "<TOPIC>"),
        ("jobs --group g", "--to"),
        ("jobs --to http://localhost/hunter2", "--group"),
        ("jobs --group g http://localhost/hunter2", "unexpected argument"),
        ("jobs --group g --to localhost/hunter2", "the URL is not valid"),
        ("jobs --group g --to http://localhost whsec_hunter2", "unexpected argument"),
        ("jobs --group g --to http://localhost --secret=whsec_hunter2", "unexpected argument"),
        ("jobs --group g --to http://localhost --header hunter2", "NAME: VALUE"),
        ("--config routes.toml --concurrency 3", "cannot be used with"),
        ("--config missing.toml", "cannot read missing.toml"),
    ] {
        let ran =
            finish(program(None, &format!("push --check {arguments}")).spawn().unwrap()).await;
        assert!(
            ran.0 == 2 && ran.1.contains(text) && !ran.1.contains("hunter2"),
            "{arguments}: {ran:?}"
        );
    }
}

#[tokio::test]
async fn a_check_refuses_what_a_subscription_refuses() {
    let db = Db::new().await;
    let queue = db.queue().await;
    let (jobs, century) = (|| queue.subscribe(&JOBS).replace(), HOUR * 24 * 36_525);
    for over in [0, 1] {
        let (most, rate, days) = (1_000_000 + over as usize, 1_000_000_000 + over, 36_525 + over);
        let (long, micros) = (century + HOUR * 24 * over, u64::from(1000 - over));
        let (short, pattern) = (Duration::from_micros(micros), ["a.*", "a*"][over as usize]);
        for (arguments, subscription) in [
            (pattern.to_owned(), queue.subscribe_matching(pattern)),
            (format!("jobs --concurrency {most}"), jobs().concurrency(most)),
            (format!("jobs --tenant-concurrency {most}"), jobs().tenant_concurrency(most)),
            (format!("jobs --rate-limit {rate}/1h"), jobs().rate_limit(rate, HOUR)),
            (format!("jobs --tenant-rate-limit 1/{micros}us"), jobs().tenant_rate_limit(1, short)),
            (format!("jobs --timeout {micros}us"), jobs().timeout(short)),
            (format!("jobs --retention {days}d"), jobs().retention(long)),
            (format!("jobs --retry {days}d"), jobs().retry([long])),
        ] {
            let line = format!("push --check {arguments} --group g --to http://localhost");
            let checked = finish(program(None, &line).spawn().unwrap()).await;
            let started = subscription.handle(|_| async { Ok(()) }).await;
            let expected = [(0, true), (2, false)][over as usize];
            assert_eq!((checked.0, started.is_ok()), expected, "{arguments}: {checked:?}");
        }
    }
}
