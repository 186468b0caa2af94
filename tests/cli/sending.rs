//! `send`

use reliable_mq::testing::{self, SentMessage};
use reliable_mq::{Raw, Topic};
use tokio::io::AsyncWriteExt;

use crate::support::*;

const PAYLOAD_BYTES: usize = 4 << 20;

async fn sent(f: &Fixture, topic: &str) -> Vec<SentMessage<Raw>> {
    testing::sent(&f.queue, &Topic::parse(topic).unwrap()).await.unwrap()
}

#[tokio::test]
async fn files_as_people_save_them_keep_each_lines_bytes() {
    let f = Fixture::new().await;
    let (a, b) = (r#" {"b": 1.10, "a": "é\u00e9😀"} "#, "[1e299,\t12345678901234567890123]");
    let utf16 =
        format!("\u{feff}{a}\r\n{b}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (name, input) in [
        ("plain", format!("{a}\n{b}\n").into_bytes()),
        ("windows", format!("\u{feff}{a}\r\n{b}\r\n").into_bytes()),
        ("blank", format!("\n{a}\n\r\n \t\n{b}").into_bytes()),
        ("joined", format!("\u{feff}{a}\n\u{feff}{b}\n").into_bytes()),
        ("utf16", utf16),
    ] {
        has(&f.feed(&format!("send {name}"), input).await.ok(), &["Sent 2 messages"]);
        let payloads: Vec<Raw> =
            sent(&f, name).await.into_iter().map(|message| message.payload).collect();
        assert_eq!(payloads, [a, b].map(Raw::from), "{name}");
    }

    let path = format!("{}/{}.jsonl", env!("CARGO_TARGET_TMPDIR"), f.db.name);
    let largest = format!("\"{}\"", "x".repeat(PAYLOAD_BYTES - 2));
    std::fs::write(&path, format!("\u{feff}{largest}\r\n")).unwrap();
    let ran = run(f.command("send large").arg(&path)).await;
    std::fs::remove_file(&path).unwrap();
    ran.fails(0, "no group consumes \"large\"");
    assert!(*sent(&f, "large").await[0].payload == *largest.as_bytes());
    run(f.command("send large").arg(&path)).await.fails(2, "cannot open");
    has(&f.feed("send empty -", "\n").await.ok(), &["Sent nothing"]);
}

#[tokio::test]
async fn a_bad_line_is_named_and_nothing_is_sent() {
    let f = Fixture::new().await;
    let late = format!("{}\n{{\"é\": nope}}\n1\n", "1\n".repeat(2500));
    let long = |bytes: usize| format!("1\n\n\"{}\"\n", "x".repeat(bytes - 2)).into_bytes();
    let long_key = format!("{{\"id\":1}}\n\n{{\"id\":\"{}\"}}", "k".repeat(256));
    for (options, input, text) in [
        ("", late.into_bytes(), "line 2502: not JSON at column 8, near `{\"é\": nope}`"),
        ("", b"{\n  \"a\": 1\n}".to_vec(), "jq -c"),
        ("", b"1\n\"caf\xe9\"\n".to_vec(), "line 2: byte 5 is not UTF-8"),
        ("", b"1\n[1e999]".to_vec(), "line 2: no handler could decode it"),
        ("", br#"{"a": "\ud800"}"#.to_vec(), "line 1: no handler could decode it"),
        ("", ("[".repeat(128) + &"]".repeat(128)).into_bytes(), "recursion limit"),
        ("", long(PAYLOAD_BYTES + 1), "line 3: the payload has 4194305 bytes"),
        ("", long(PAYLOAD_BYTES + 100), "line 3: a payload has at most"),
        ("--dedup-key {id}", b"{\"id\":1}\n{\"id\":null}".to_vec(), "line 2: the key needs"),
        ("--dedup-key {id}", long_key.into_bytes(), "line 3: the deduplication key has 256 bytes"),
        ("--dedup-key same", b"1\n2".to_vec(), "line 2: it has the first line's"),
    ] {
        f.feed(&format!("send jobs {options}"), input)
            .await
            .fails(2, text)
            .fails(2, "Nothing was sent");
    }
    assert!(f.statuses().await.is_empty());
}

#[tokio::test]
async fn options_apply_to_every_line() {
    let f = Fixture::new().await;
    let orders = "{\"id\":12345678901234567890123,\"to\":{\"id\":\"\\u00e9\"}}\n{\"id\":2,\"to\":{\"id\":7}}\n";
    let send = "send jobs --json --dedup-key order:{id}! --ordering-key {to.id} -H a=b=c -H d=";
    let summary = f.feed(send, orders).await.objects();
    assert_eq!(summary, [json!({ "sent": 2, "duplicates": 0, "first_id": 1, "last_id": 2 })]);
    assert_eq!(f.feed(send, orders).await.objects()[0]["duplicates"], 2);
    let [first, second] = &sent(&f, "jobs").await[..] else { panic!() };
    assert_eq!(first.dedup_key.as_deref(), Some("order:12345678901234567890123!"));
    assert_eq!(
        [&first.ordering_key, &second.ordering_key].map(Option::as_deref),
        [Some("é"), Some("7")]
    );
    assert_eq!(json!(second.headers), json!({ "a": "b=c", "d": "" }));

    f.feed("send later --delay 15m", "1").await.ok();
    f.feed("send later --at 2040-01-01T01:00:00+01:00", "2").await.ok();
    f.feed("send later --at 2040-01-01~00:00", "3").await.ok();
    let later = sent(&f, "later").await;
    let year_2040 = std::time::UNIX_EPOCH + Duration::from_secs(2_208_988_800);
    assert_eq!(
        (later[0].delay.as_secs(), later[1].execute_at, later[2].execute_at),
        (900, year_2040, year_2040)
    );
}

#[tokio::test]
async fn lines_are_stored_as_they_come_and_a_kill_sends_none() {
    let f = Fixture::new().await;
    let mut child = f.command("send jobs").spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all("1\n".repeat(3000).as_bytes()).await.unwrap();

    let mut dirty = f.db.pool.acquire().await.unwrap().detach();
    sqlx::raw_sql("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        .execute(&mut dirty)
        .await
        .unwrap();
    let mut until = async |enough: fn(i64) -> bool| {
        while !enough(
            sqlx::query_scalar("SELECT COUNT(*) FROM mq_message")
                .fetch_one(&mut dirty)
                .await
                .unwrap(),
        ) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    in_time(until(|rows| rows >= 2000)).await;
    assert!(f.statuses().await.is_empty());
    child.kill().await.unwrap();
    in_time(until(|rows| rows == 0)).await;
}

#[tokio::test]
async fn a_slow_send_purges_nothing() {
    let f = Fixture::new().await;
    f.handle([message("ok")]).await;
    f.queue.shutdown().await;
    let expire = sqlx::query("UPDATE mq_message SET updated_at = '2020-01-01', sort_key = 0");
    expire.execute(&f.db.pool).await.unwrap();

    let mut child = f.command("send jobs").spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    // A queue makes its first purge after a second.
    tokio::time::sleep(Duration::from_secs(3)).await;
    input.write_all(b"1\n").await.unwrap();
    drop(input);
    finish(child).await.ok();
    assert_eq!(f.statuses().await, [2, 0]);
}

#[tokio::test]
async fn lines_can_be_debounced_or_hold_a_key_until_they_finish() {
    let f = Fixture::new().await;
    let topic = Topic::<Raw>::new("edits");
    f.queue.subscribe(&topic).handle(|_| async { Ok(()) }).await.unwrap();
    let idle = async || {
        testing::run_until_idle(&f.queue, std::time::Duration::from_secs(30)).await.unwrap()
    };
    let lines = "{\"id\": 1}\n{\"id\": 1}\n{\"id\": 2}\n";
    f.feed("send edits --debounce {id} --quiet-for 2h --max-wait 1h", lines).await.ok();
    assert_eq!(idle().await.pending, 2);
    assert_eq!(sent(&f, "edits").await[2].delay.as_secs(), 3600);
    has(
        &run(&mut f.command("show 1")).await.ok(),
        &["closed", "Reason", "superseded by message 2"],
    );

    for done in 1..=2 {
        f.feed("send edits --dedup-key k --dedup-until finished", "1\n").await.ok();
        assert_eq!(idle().await.done, done);
    }
}
