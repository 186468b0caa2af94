//! A page is current, or says that it is not.

use reliable_mq::dashboard::{Access, Dashboard};

use crate::browser::Browser;
use crate::site::*;
use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

#[tokio::test]
async fn a_messages_page_follows_its_resend() {
    let site = Site::new().await;
    site.kill(1, |_| "broken".into()).await;
    let (_, gate) = record_and_wait(site.queue.subscribe(&JOBS)).await;
    let browser = Browser::signed_in(&site).await;
    browser.open(&site.at("/messages/1")).await;
    browser.click("Resend").await;
    browser.submit("reason", "it is mended").await;
    browser.see("#notice", "Resent 1 message.").await;
    gate.cancel();
    browser.see("#groups .badge", "done").await;
    browser.assert_fits("resent").await;
    browser.assert_quiet().await;
}

#[tokio::test]
async fn a_hung_database_is_noticed_before_any_call_gives_up() {
    let db = Db::new().await;
    let proxy = Proxy::to(&db).await;
    let admin = admin::Admin::new(proxy.pool.clone()).await.unwrap();
    let url = serve(Dashboard::new(admin, Access::token(SECRET)).router()).await;
    let browser = Browser::start().await;
    browser.open(&format!("{url}/?token={SECRET}")).await;
    browser.see("#pulse", "Live").await;

    proxy.rule(|_| Some(Fault::Swallow));
    // First from the page, while its request is still open, and then from the server's ping.
    browser.see("#stale:not([hidden])", "slow to answer").await;
    browser.see("#stale:not([hidden])", "no answer in 4s").await;
    browser.assert_fits("hung").await;

    proxy.up();
    browser.see("#pulse", "Live").await;
    assert_eq!(browser.count("#stale[hidden]").await, 1);
    browser.assert_quiet().await;
}
