//! A dashboard that is served on loopback, over a database of its own.

use axum::Router;
use reliable_mq::dashboard::{Access, Dashboard};
use reqwest::{Client, RequestBuilder, redirect};
use serde_json::Value;

use crate::support::*;

pub(crate) const SECRET: &str = "correct-horse";

pub(crate) struct Site {
    pub(crate) db: Db,
    pub(crate) queue: Queue,
    /// The address of the overview.
    pub(crate) url: String,
}

/// Returns its origin. It ends with the test's runtime.
pub(crate) async fn serve(app: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    origin
}

pub(crate) fn client() -> Client {
    let builder = Client::builder().no_proxy().redirect(redirect::Policy::none());
    builder.timeout(Duration::from_secs(60)).build().unwrap()
}

pub(crate) async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

impl Site {
    /// Nested in an application that has a state, under a path that has a capture.
    pub(crate) async fn new() -> Self {
        let db = Db::new().await;
        let queue = db.queue().await;
        let dashboard = Dashboard::new(queue.admin(), Access::token(SECRET));
        let app = Router::new().nest("/{id}/queue", dashboard.router()).with_state(7);
        Self { url: serve(app).await + "/shop/queue", db, queue }
    }

    pub(crate) fn at(&self, path: &str) -> String {
        format!("{}{path}", self.url)
    }

    pub(crate) fn get(&self, path: &str) -> RequestBuilder {
        client().get(self.at(path)).bearer_auth(SECRET)
    }

    pub(crate) fn change(&self, action: &str, body: Value) -> RequestBuilder {
        client().post(self.at(&format!("/api/change/{action}"))).bearer_auth(SECRET).json(&body)
    }

    pub(crate) async fn text(&self, path: &str) -> String {
        self.get(path).send().await.unwrap().text().await.unwrap()
    }

    pub(crate) async fn json(&self, path: &str) -> Value {
        self.get(path).send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
    }

    /// The `name=value` that a browser is given for the token.
    pub(crate) async fn cookie(&self) -> String {
        let response = client().get(self.at(&format!("?token={SECRET}"))).send().await.unwrap();
        response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().into()
    }

    /// Makes dead letters of `0..count`, and leaves their group with no instance.
    pub(crate) async fn kill(&self, count: u64, error: fn(u64) -> String) {
        let fail = move |message: Message<u64>| async move {
            Err(Failure::permanent(error(message.payload)))
        };
        self.queue.subscribe(&JOBS).concurrency(100).handle(fail).await.unwrap();
        send_range(&self.queue, 0..count).await;
        self.db.wait_status(DEAD, count).await;
        self.queue.unsubscribe(&JOBS, DEFAULT_GROUP).await;
    }

    /// Keeps any change from committing until it is closed, since each writes to the audit log.
    pub(crate) async fn hold_changes(&self) -> sqlx::MySqlConnection {
        // On the server itself, since vtgate ignores `LOCK TABLES`.
        let options = server().database(&self.db.name);
        let mut conn = sqlx::MySqlConnection::connect_with(&options).await.unwrap();
        conn.execute("LOCK TABLES mq_audit READ").await.unwrap();
        conn
    }
}
