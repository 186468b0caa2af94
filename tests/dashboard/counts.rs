//! Each count opens what it counts, and each list pages through all of it.

use crate::browser::Browser;
use crate::site::*;
use crate::support::*;

#[tokio::test]
async fn each_count_opens_exactly_its_messages() {
    let site = Site::new().await;
    site.queue.declare(&JOBS, ["mail", "points"]).await.unwrap();
    let fail = |_| async { Err(Failure::permanent("no")) };
    site.queue.subscribe(&JOBS).group("mail").handle(fail).await.unwrap();
    send_all(&site.queue, (0..3).map(|n| Outgoing::new(&n).ordering_key("k"))).await;
    site.db.wait_status(DEAD, 1).await;
    site.queue.shutdown().await;
    site.db.plant(10, "topic, payload, execute_at", "'jobs', n, '2999-01-01'").await;
    site.db.plant(5, "topic, payload", "'jobs', n").await;

    let browser = Browser::signed_in(&site).await;
    browser.assert_fits("counts").await;
    let links = "[...document.querySelectorAll('a.tile, td.number a')]
        .map((a) => [a.href, Number((a.querySelector('strong') ?? a).textContent)])";
    let links: Vec<(String, u64)> = serde_json::from_value(browser.eval(links).await).unwrap();
    let counts = Vec::from_iter(links.iter().map(|(_, count)| *count));
    assert_eq!(counts, [&[6, 0, 10, 4, 1][..], &[5, 10, 2, 1], &[6, 10, 2]].concat());
    for (link, count) in links {
        browser.open(&link).await;
        assert_eq!(browser.count(".entries tbody tr").await, count, "{link}");
    }

    browser.click("Overview").await;
    browser.click_path("//td[@data-label='Blocked']/a").await;
    browser.see(".segments [aria-current]", "Blocked").await;
    browser.assert_fits("blocked").await;
    browser.click("Close all matching").await;
    browser.see("h1", "Close 2 messages?").await;
    browser.submit("reason", "out of date").await;
    browser.see("#notice.done", "Closed 2 messages.").await;
    assert_eq!(site.db.count("status = 4").await, 2);
    browser.assert_quiet().await;
}

#[tokio::test]
async fn paging_shows_every_message_once_while_the_topic_is_consumed() {
    let site = Site::new().await;
    send_range(&site.queue, 0..200).await;
    let browser = Browser::signed_in(&site).await;
    browser.open(&site.at("/messages?topic=jobs")).await;
    let mut seen = Vec::new();
    loop {
        let ids =
            "[...document.querySelectorAll('.entries .id')].map((a) => Number(a.textContent))";
        seen.extend(serde_json::from_value::<Vec<u64>>(browser.eval(ids).await).unwrap());
        if seen.len() == 50 {
            record(site.queue.subscribe(&JOBS)).await;
            site.db.wait_status(DONE, 200).await;
        }
        let next = browser.eval("document.querySelector('[rel=next]')?.href").await;
        let Some(next) = next.as_str() else { break };
        browser.open(next).await;
    }
    assert_eq!(seen, Vec::from_iter((1..=200).rev()));
    browser.assert_fits("paging").await;
}

#[tokio::test]
async fn a_topic_that_is_not_utf8_is_opened_and_closed() {
    let site = Site::new().await;
    site.db.plant(3, "topic, payload", "IF(n = 0, X'636166e8', X'636166e9'), n").await;
    let browser = Browser::signed_in(&site).await;
    browser.assert_fits("not-utf8").await;
    browser.click(r"caf\xe9").await;
    browser.see("h1", r"caf\xe9").await;
    browser.click("2").await;
    browser.click("Close all matching").await;
    browser.submit("reason", "a script's mistake").await;
    browser.see("#notice.done", "Closed 2 messages.").await;
    assert_eq!(site.db.count("status = 0 AND topic = X'636166e8'").await, 1);
}

#[tokio::test]
async fn a_flood_hides_no_older_error_and_a_replay_counts_in_no_other_group() {
    let site = Site::new().await;
    site.queue.declare(&JOBS, (0..10).map(|n| format!("g{n}"))).await.unwrap();
    site.db.plant_dead(1500, "1", "'the older error'").await;
    site.db.plant_dead(2100, "1", "'the newer error'").await;
    site.db.plant_dead(9, "n + 2", "'elsewhere'").await;
    let columns = "topic, payload, status, group_id, ordering_key";
    site.db.plant(4, columns, "'jobs', n, 2, 2, 'k'").await;

    let browser = Browser::signed_in(&site).await;
    browser.click("Dead letters").await;
    for text in ["1,500", "the older error"] {
        browser.see("#errors tbody tr:nth-child(2)", text).await;
    }
    browser.assert_fits("flood").await;

    browser.open(&site.at("/messages?topic=jobs&group=g1&status=done")).await;
    browser.click("Replay all matching").await;
    browser.submit("reason", "the template was wrong").await;
    browser.see("#notice.done", "Replayed 4 messages.").await;
    browser.open(&site.at("?utm_source=x")).await;
    browser.see("tbody tr:nth-child(2) [data-label=Ready]", "4").await;
    assert_eq!(browser.count("[data-label=Ready] a").await, 1);
    browser.assert_fits("replayed").await;
}
