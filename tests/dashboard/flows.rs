//! What someone on call does, in a real browser.

use axum::Router;
use axum::response::Html;
use axum::routing::get;

use crate::browser::Browser;
use crate::site::*;
use crate::support::*;

#[tokio::test]
async fn dead_letters_are_resent_by_their_error() {
    let site = Site::new().await;
    site.kill(70, |n| {
        if n < 60 { format!("timeout for {n}\ncaused by: a & b") } else { "declined".into() }
    })
    .await;
    let browser = Browser::start().await;
    browser.open(&site.url).await;
    browser.see("h1", "Access refused").await;
    browser.open(&site.at(&format!("?token={SECRET}"))).await;
    browser.see(".tile.dead", "70").await;
    assert_eq!(browser.eval("location.href + document.cookie").await, site.url);

    // The error stays in the filter through the form and through paging.
    browser.click("Dead letters").await;
    browser.click("60").await;
    browser.submit("ordering_key", "").await;
    wait_for(true, async || browser.eval("location.search.includes('keep')").await == true).await;
    browser.click("Next page").await;
    browser.see("tbody tr:nth-child(10):last-child", "timeout for").await;

    browser.click("Resend all matching").await;
    browser.see("h1", "Resend 60 messages?").await;
    assert_eq!(site.db.count("status = 3").await, 70);
    let hold = site.hold_changes().await;
    browser.submit("reason", "the provider is back").await;
    browser.see("h1", "Resend under way").await;
    hold.close().await.unwrap();
    browser.see("#job", "Resent 60 messages.").await;
    assert_eq!(site.db.count("status = 0 AND payload + 0 < 60").await, 60);

    browser.click("Continue").await;
    browser.click("Close").await;
    browser.see("h1", "Close 10 messages?").await;
    browser.submit("reason", "these cards are gone").await;
    browser.see("#notice", "Closed 10 messages.").await;
    browser.click("Audit log").await;
    browser.see("#audit tbody tr:nth-child(2)", "the provider is back").await;
    assert_eq!(browser.eval("document.querySelectorAll('#notice').length").await, 0);
    browser.assert_quiet().await;
}

#[tokio::test]
async fn a_message_is_found_and_its_key_is_freed_and_markup_stays_text() {
    const MARKUP: &str = "\"'><img id=planted src=x>";
    let site = Site::new().await;
    let topic = Topic::<Raw>::new(MARKUP);
    let handler = |message: Message<Raw>| async move {
        if *message.payload == *b"next" { Ok(()) } else { Err(Failure::permanent(MARKUP)) }
    };
    site.queue.subscribe(&topic).group(MARKUP).handle(handler).await.unwrap();
    let payload = format!(
        r#"{{"total":1.10,"id":12345678901234567890123,"note":{}}}"#,
        serde_json::json!(MARKUP)
    );
    let first = Outgoing::new(&Raw::from(payload)).dedup_key("order:42").header(MARKUP, MARKUP);
    let both =
        [first, Outgoing::new(&Raw::from("next"))].map(|message| message.ordering_key(MARKUP));
    let mut tx = site.queue.begin().await.unwrap();
    let id = site.queue.send_all(&mut tx, &topic, both).await.unwrap()[0].id;
    tx.commit().await.unwrap();
    site.db.wait_status(DEAD, 1).await;

    let browser = Browser::signed_in(&site).await;
    let is_text = async |selector| {
        browser.see(selector, MARKUP).await;
        assert_eq!(browser.eval("document.querySelectorAll('#planted').length").await, 0);
    };
    is_text("#overview").await;
    browser.submit("q", " order:42 ").await;
    browser.see("h1", &format!("Message {id}")).await;
    browser.see("#payload", "\"total\": 1.10,\n  \"id\": 12345678901234567890123,").await;
    is_text("#headers").await;
    is_text(".failures").await;
    browser.submit("q", MARKUP).await;
    is_text(".entries tbody tr:nth-child(2)").await;
    browser.submit("q", &id.to_string()).await;
    browser.see("h1", &format!("Message {id}")).await;
    for (label, selector) in
        [("Instances", "#instances"), ("Dead letters", "#errors"), ("Held keys", "td.name code")]
    {
        browser.click(label).await;
        is_text(selector).await;
    }

    browser.click("See what waits").await;
    browser.see(".entries tbody", "next").await;
    is_text(".entries").await;
    browser.click("Held keys").await;
    browser.click("Close").await;
    is_text(".dialog").await;
    browser.submit("reason", MARKUP).await;
    browser.see("#notice", "Closed 1 message.").await;
    site.db.wait_status(DONE, 1).await;
    browser.click("Audit log").await;
    is_text("#audit").await;
    browser.assert_quiet().await;
}

#[tokio::test]
async fn the_overview_is_live_and_pauses_and_removes_a_group() {
    let site = Site::new().await;
    // Statistics are written with the heartbeat.
    let worker = site.db.queue_with(|config| config.stuck_timeout = Duration::from_secs(5)).await;
    let seen = record(worker.subscribe(&JOBS).group("mail")).await;
    let browser = Browser::signed_in(&site).await;
    browser.see("#throughput", "Nothing was handled").await;
    browser.click("Pause").await;
    browser.submit("reason", "a deploy").await;
    browser.see("#notice", "Paused").await;

    browser.click("Overview").await;
    send_range(&site.queue, 0..3).await;
    browser.see(".tile.ready", "3").await;
    assert_eq!(seen.len(), 0);
    browser.click("Resume").await;
    browser.submit("reason", "it is deployed").await;
    browser.see("#notice", "Resumed").await;
    browser.click("Overview").await;
    browser.see("#throughput .legend", "3 done").await;
    assert_eq!(
        browser.eval("document.querySelector('path.done').getBBox().height > 10").await,
        true
    );

    let background = async || browser.eval("getComputedStyle(document.body).backgroundColor").await;
    let before = background().await;
    browser.click("Switch between light and dark").await;
    browser.click("mail").await;
    browser.see("h1", "mail").await;
    assert_ne!(background().await, before);

    browser.click("Remove group").await;
    browser.tick("force").await;
    browser.submit("reason", "retired").await;
    browser.see("#notice", "Removed the group").await;
    assert_eq!(site.json("/api/stats").await, serde_json::json!([]));
    browser.assert_quiet().await;
}

#[tokio::test]
async fn done_messages_are_replayed_in_one_group() {
    let site = Site::new().await;
    site.queue.declare(&JOBS, ["mail", "points"]).await.unwrap();
    let mail = record(site.queue.subscribe(&JOBS).group("mail")).await;
    let points = record(site.queue.subscribe(&JOBS).group("points")).await;
    let id = send_range(&site.queue, 0..3).await[0].id;
    site.db.wait_status(DONE, 6).await;
    assert!(!site.text("/messages?topic=jobs&status=done").await.contains("Replay"));

    let browser = Browser::signed_in(&site).await;
    browser.open(&site.at("/messages?topic=jobs&group=mail&status=done")).await;
    browser.click("Replay all matching").await;
    browser.see("h1", "Replay 3 messages?").await;
    browser.submit("reason", "the template was wrong").await;
    browser.see("#notice", "Replayed 3 messages.").await;
    site.db.wait_status(DONE, 6).await;
    assert_eq!((mail.sorted(), points.sorted()), (vec![0, 0, 1, 1, 2, 2], vec![0, 1, 2]));

    browser.open(&site.at(&format!("/messages/{id}"))).await;
    browser.click("Replay").await;
    browser.see("h1", "Replay 1 message?").await;
    browser.submit("reason", "once more").await;
    browser.see("#notice", "Replayed 1 message.").await;
    site.db.wait_status(DONE, 6).await;
    assert_eq!(mail.len() + points.len(), 10);
    browser.assert_quiet().await;
}

#[tokio::test]
async fn a_page_on_another_port_cannot_make_a_change() {
    let site = Site::new().await;
    let id = send(&site.queue, 1).await;
    let action = site.at(&format!("/change/close?id={id}"));
    let form = Html(format!("<form method=post action='{action}'><input name=reason></form>"));
    let neighbour = serve(Router::new().route("/", get(form))).await;

    let browser = Browser::signed_in(&site).await;
    browser.open(&neighbour).await;
    browser.submit("reason", "not ours").await;
    // Not a 401: the browser did send the cookie.
    browser.see("#problem", "must come from the dashboard's own pages").await;
    assert_eq!(site.db.count("status = 0").await, 1);
}

#[tokio::test]
async fn postponements_and_a_callback_that_was_given_up_are_shown_and_it_is_run_again() {
    let site = Site::new().await;
    let worker = site.db.queue_with(|config| config.callback_attempts = 1).await;
    let ((calls, called), (_, runs)) = (Log::pair(), Log::pair());
    let page = |dead: DeadLetter| async move {
        called.push(dead.id)?;
        if called.len() == 1 { Err("no pager".into()) } else { Ok(()) }
    };
    let handler = |message: Message<u64>| async move {
        runs.push(message.id)?;
        Err(match runs.len() {
            run @ ..=3 => Failure::postpone(ms(1)).because(format!("no stock at look {run}")),
            _ => Failure::permanent("hopeless"),
        })
    };
    worker.subscribe(&JOBS).on_dead_letter(page).handle(handler).await.unwrap();
    send(&site.queue, 1).await;
    site.db.wait_count("status = 3 AND callbacks_left = 0", 1).await;

    let browser = Browser::signed_in(&site).await;
    browser.assert_fits("given-up").await;
    browser.click("callbacks given up: 1").await;
    browser.see(".entries", "callback given up").await;
    browser.assert_fits("given-up-list").await;
    browser.click("Rerun the callback of all matching").await;
    browser.see("h1", "Rerun the callback of 1 message?").await;

    browser.open(&site.at("/messages/1")).await;
    for text in ["postponed 3 times", "no stock at look 3", "no pager"] {
        browser.see(".failures", text).await;
    }
    browser.assert_fits("given-up-message").await;
    browser.click("Rerun callback").await;
    browser.submit("reason", "the pager is back").await;
    browser.see("#notice.done", "Queued the callback of 1 message.").await;
    calls.reach(2).await;
    wait_for(0, async || browser.count("#groups h2 .tag").await).await;
    assert_eq!(site.json("/api/audit").await[0]["action"], "rerun callback");
    browser.assert_quiet().await;
}
