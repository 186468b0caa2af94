//! A change acts on what was shown, and says beforehand what it cannot do.

use serde_json::json;

use crate::browser::Browser;
use crate::site::*;
use crate::support::*;

#[tokio::test]
async fn refused_payments_are_not_resent_with_the_timeouts() {
    let site = Site::new().await;
    site.queue.declare(&JOBS, ["payments"]).await.unwrap();
    let long = "the provider sent a long page. ".repeat(8);
    let db = &site.db;
    db.plant_dead(37, "1", "CONCAT('charge ', n, ': HTTP ', IF(n < 30, 503, 402))").await;
    db.plant_dead(300, "1", "CONCAT('there is no customer ', UUID())").await;
    db.plant_dead(5, "1", &format!("CONCAT('{long}', IF(n < 3, 'Busy', 'Refused'))")).await;

    let browser = Browser::signed_in(&site).await;
    browser.click("Dead letters").await;
    browser.see("#errors tbody tr", "there is no customer #").await;
    assert_eq!(browser.count("#errors tbody tr").await, 5);
    browser.assert_fits("errors").await;

    browser.submit("error_contains", "HTTP").await;
    browser.see(".bulk", "List all 37").await;
    browser.click("Resend all").await;
    browser.see("h1", "Resend 37 messages?").await;
    browser.see("#covered li:nth-child(2):last-child", "charge #: HTTP 402").await;
    browser.assert_fits("preview").await;
    browser.click("Only these").await;
    browser.see("h1", "Resend 30 messages?").await;
    browser.submit("reason", "the provider is back").await;
    browser.see("#notice.done", "Resent 30 messages.").await;
    assert_eq!(db.count("status = 0 AND failures LIKE '%HTTP 503%'").await, 30);
    assert_eq!(db.count("status = 0").await, 30);

    browser.click_path("//tr[contains(., 'Refused')]//a[.='Close']").await;
    browser.see("h1", "Close 2 messages?").await;
    browser.assert_quiet().await;
}

#[tokio::test]
async fn a_close_that_cannot_work_says_why_and_offers_what_does() {
    let site = Site::new().await;
    site.queue.declare(&JOBS, ["mail", "points"]).await.unwrap();
    send_all(&site.queue, (0..25).map(|n| Outgoing::new(&n).delay(HOUR))).await;
    let browser = Browser::signed_in(&site).await;
    browser.click_path("//td[@data-label='Delayed']/a").await;
    browser.click("Close all matching").await;
    browser.see("h1", "Nothing to close").await;
    browser.see(".skips", "25 messages: not due yet").await;
    browser.assert_fits("not-due").await;

    browser.click("Close for all groups instead").await;
    browser.see("h1", "Close 25 messages?").await;
    // Someone else is quicker, so nothing is left, and that is no success.
    site.db.run("UPDATE mq_message SET status = 4, state = 23").await;
    browser.submit("reason", "the sale is off").await;
    browser.see("#notice.warn", "Closed 0 messages.").await;
    browser.assert_quiet().await;
}

#[tokio::test]
async fn a_replay_takes_the_range_that_the_fields_show() {
    let site = Site::new().await;
    site.queue.declare(&JOBS, ["g"]).await.unwrap();
    let columns = "topic, payload, status, group_id, created_at";
    site.db.plant(10, columns, "'jobs', n, 2, 1, '2020-01-01' + INTERVAL n DAY").await;
    let browser = Browser::signed_in(&site).await;
    browser.open(&site.at("/messages?status=done")).await;
    browser.see("#hint", "To replay").await;
    browser.assert_fits("replay-hint").await;

    let list = "/messages?status=done&topic=jobs&group=g";
    let field = "document.querySelector('[name=since]')";
    let pick = async |time: &str| {
        let event = "new Event('input', { bubbles: true })";
        browser.eval(&format!("({field}.value = '{time}', {field}.dispatchEvent({event}))")).await;
    };
    browser.open(&site.at(&format!("{list}&since=2020-01-03T00:00:00Z"))).await;
    pick("2020-01-08T00:00").await;
    assert_eq!(browser.count("#edited:not([hidden])").await, 1);
    browser.assert_fits("edited").await;
    browser.click("Replay all matching").await;
    browser.see("h1", "Replay 3 messages?").await;
    browser.see("dl", "2020-01-08").await;

    // Back must bring the fields of the earlier list with it.
    browser.open(&site.at(&format!("{list}&since=2020-01-03T00:00:00Z"))).await;
    pick("2020-01-10T00:00").await;
    browser.click("Filter").await;
    browser.see(".entries tbody tr:only-child", "9").await;
    browser.back().await;
    browser.see(".entries tbody tr:nth-child(8):last-child", "jobs").await;
    let shown = async || browser.eval(&format!("{field}?.value")).await;
    wait_for(json!("2020-01-03T00:00"), shown).await;
    browser.click("Replay all matching").await;
    browser.see("h1", "Replay 8 messages?").await;

    // No input can hold this time, and it must not be rounded or dropped.
    browser.open(&site.at(&format!("{list}&since=2020-01-03T00:00:00.000001Z"))).await;
    browser.click("Replay all matching").await;
    browser.see("h1", "Replay 7 messages?").await;
    browser.assert_quiet().await;
}

#[tokio::test]
async fn a_refused_removal_offers_its_force_and_leaves_nothing_to_resend() {
    let site = Site::new().await;
    site.kill(1, |_| "broken".into()).await;
    site.queue.shutdown().await;
    let browser = Browser::signed_in(&site).await;
    browser.click("Pause").await;
    browser.submit("reason", "a deploy").await;
    browser.see("td.state", "paused no instance").await;
    browser.assert_fits("paused").await;

    browser.click("default").await;
    browser.click("Remove group").await;
    browser.see("#warning", "unfinished messages: 1").await;
    browser.submit("reason", "retired").await;
    browser.see("#warning", "Not removed").await;
    browser.assert_fits("refused-removal").await;
    browser.tick("force").await;
    browser.click("Remove group").await;
    browser.see("#notice.done", "Removed the group, and closed 1 message.").await;
    assert_eq!(site.json("/api/audit").await[0]["why"], "retired");

    browser.open(&site.at("/messages/1")).await;
    browser.see("#groups", "group removed").await;
    assert_eq!(browser.count("#groups .button").await, 0);
    browser.assert_fits("removed").await;
    browser.open(&site.at("/change/resend?status=closed")).await;
    browser.see(".skips", "a group that was removed").await;
    browser.assert_quiet().await;
}
