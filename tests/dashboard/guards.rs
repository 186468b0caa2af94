//! Who gets in, and which requests may change anything.

use axum::Router;
use reliable_mq::dashboard::{Access, Dashboard};
use serde_json::json;

use crate::site::*;
use crate::support::*;

const FORM: &str = "application/x-www-form-urlencoded";
const PATHS: &str = "/messages /messages/1 /messages/1/payload /search?q=1 /dead /keys /instances \
    /audit /change/close?id=1 /jobs/1 /assets/app.js /api/stats /api/history /api/messages \
    /api/messages/1 /api/find?key=a /api/dead /api/keys /api/schedules /api/instances /api/audit \
    /api/change/close /unknown";

#[tokio::test]
async fn without_the_secret_everything_answers_401() {
    let site = Site::new().await;
    let cookie = site.cookie().await;
    let (name, value) = cookie.split_once('=').unwrap();
    for path in PATHS.split_whitespace().chain([""]) {
        let get = || client().get(site.at(path));
        let wrong = [
            get(),
            get().bearer_auth(&SECRET[1..]),
            get().bearer_auth(format!("{SECRET}x")),
            get().bearer_auth(value),
            get().header("cookie", format!("{name}=")),
            get().header("cookie", format!("{name}={}", &value[1..])),
            client().post(site.at(path)).json(&json!({})),
        ];
        for request in wrong {
            assert_eq!(status(request).await, 401, "{path}");
        }
        assert_ne!(status(site.get(path)).await, 401, "{path}");
        assert_ne!(
            status(get().header("cookie", [b"other=\xff; ", cookie.as_bytes()].concat())).await,
            401,
            "{path}"
        );
    }
    for query in ["?token=", "?token=wrong", "?token=%ff"] {
        assert_eq!(status(client().get(site.at(query))).await, 401);
    }
}

#[tokio::test]
async fn an_empty_secret_lets_nobody_in() {
    let site = Site::new().await;
    let url = serve(Dashboard::new(site.queue.admin(), Access::token("")).router()).await;
    assert_eq!(status(client().get(&url)).await, 401);
    assert_eq!(status(client().get(&url).bearer_auth("")).await, 401);
    assert_eq!(status(client().get(format!("{url}/?token="))).await, 401);
}

#[tokio::test]
async fn the_token_is_traded_for_a_cookie_wherever_it_is_mounted() {
    let site = Site::new().await;
    let router = || Dashboard::new(site.queue.admin(), Access::token("a b&c")).router();
    let alone = serve(router()).await;
    let nested = serve(Router::new().nest_service("/mq", router())).await;
    let cases = [
        (format!("{alone}/?"), "/", "/"),
        (format!("{alone}//dead?"), "/dead", "/"),
        (format!("{nested}/mq/?"), "/mq", "/mq"),
        (format!("{nested}/mq/messages?status=dead&"), "/mq/messages?status=dead", "/mq"),
    ];
    for (url, location, path) in cases {
        let request = client().get(url + "token=a+b%26c").header("x-forwarded-proto", "https");
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 303);
        assert_eq!(response.headers()["location"], location);
        let cookie = response.headers()["set-cookie"].to_str().unwrap();
        assert!(
            cookie.ends_with(&format!("; Secure; Path={path}; HttpOnly; SameSite=Lax")),
            "{cookie}"
        );
    }
}

#[tokio::test]
async fn a_change_must_be_posted_from_our_own_origin_with_a_reason() {
    let site = Site::new().await;
    let (id, cookie) = (send(&site.queue, 1).await, site.cookie().await);
    let url = site.at(&format!("/change/close?id={id}"));
    let post = |body| {
        client().post(&url).header("cookie", &cookie).header("content-type", FORM).body(body)
    };
    let origin = site.url.strip_suffix("/shop/queue").unwrap();

    let foreign = [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "null"),
        ("origin", "http://127.0.0.1"),
        ("origin", &format!("{origin}0")),
        ("accept", "text/html"),
    ];
    for (name, value) in foreign {
        assert_eq!(status(post("reason=x").header(name, value)).await, 403, "{value}");
    }
    for blank in ["", "reason=+"] {
        assert_eq!(status(post(blank).header("origin", origin)).await, 400);
    }
    assert_eq!(status(client().get(&url).header("cookie", &cookie)).await, 200);
    assert_eq!(status(site.get("/api/change/close")).await, 405);
    assert_eq!(site.db.count("status = 0").await, 1);

    assert_eq!(status(post("reason=x").header("origin", origin)).await, 303);
    site.db.wait_count("status = 4", 1).await;
}

#[tokio::test]
async fn read_only_refuses_changes_and_offers_none() {
    let site = Site::new().await;
    site.kill(1, |_| "broken".into()).await;
    let url =
        serve(Dashboard::new(site.queue.admin(), Access::token(SECRET)).read_only().router()).await;
    for path in ["", "?topic=jobs", "/dead", "/messages?status=dead", "/messages/1"] {
        let response =
            client().get(format!("{url}{path}")).bearer_auth(SECRET).send().await.unwrap();
        assert!(
            !response.error_for_status().unwrap().text().await.unwrap().contains("/change/"),
            "{path}"
        );
        assert!(site.text(path).await.contains("/change/"), "{path}");
    }
    let post = |path| client().post(format!("{url}{path}")).bearer_auth(SECRET);
    let body = json!({ "filter": {}, "reason": "x" });
    assert_eq!(status(post("/api/change/resend").json(&body)).await, 403);
    assert_eq!(
        status(post("/change/resend").header("content-type", FORM).body("reason=x")).await,
        403
    );
    assert_eq!(site.db.count("status = 3").await, 1);
}

#[tokio::test]
async fn the_applications_check_decides_and_names_who_made_a_change() {
    #[derive(Clone)]
    struct Team(&'static str);

    let site = Site::new().await;
    let id = send(&site.queue, 1).await;
    let access = Access::check(|request| async move {
        let role = request.headers.get("x-role").filter(|role| *role == "on-call")?;
        Some(format!("{} {}", request.extensions.get::<Team>()?.0, role.to_str().ok()?))
    });
    let app = Router::new().nest("/mq", Dashboard::new(site.queue.admin(), access).router());
    let url = serve(app.layer(axum::Extension(Team("billing")))).await + "/mq/api/change/close";
    let post = |role| {
        client()
            .post(&url)
            .header("x-role", role)
            .json(&json!({ "filter": { "id": id }, "reason": "stale" }))
    };

    assert_eq!(status(post("guest")).await, 401);
    assert_eq!(status(post("on-call").header("sec-fetch-site", "same-site")).await, 403);
    assert_eq!(status(post("on-call")).await, 200);
    let log = site.json("/api/audit").await;
    assert_eq!((&log[0]["who"], &log[0]["why"]), (&json!("billing on-call"), &json!("stale")));
}

#[tokio::test]
async fn every_answer_has_a_strict_policy() {
    let site = Site::new().await;
    for request in
        [site.get(""), site.get("/unknown"), site.get("/api/stats"), client().get(&site.url)]
    {
        let response = request.send().await.unwrap();
        let policy = response.headers()["content-security-policy"].to_str().unwrap();
        assert!(
            policy.starts_with("default-src 'none'") && policy.contains("frame-ancestors 'none'")
        );
        assert!(!policy.contains("unsafe"));
        assert_eq!(response.headers()["cache-control"], "no-store");
        assert_eq!(response.headers()["x-content-type-options"], "nosniff");
    }
}
