//! The stylesheet, script and icon, compiled in.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::Dashboard;

const ASSETS: [(&str, &str, &str); 3] = [
    (
        "/assets/app.css",
        "text/css; charset=utf-8",
        concat!(
            include_str!("assets/frame.css"),
            include_str!("assets/parts.css"),
            include_str!("assets/tables.css")
        ),
    ),
    ("/assets/app.js", "text/javascript; charset=utf-8", include_str!("assets/app.js")),
    ("/assets/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// Goes into each asset's address, so that browsers can keep it and still see an upgrade.
pub(super) fn version() -> u64 {
    static VERSION: LazyLock<u64> = LazyLock::new(|| {
        let mut hasher = DefaultHasher::new();
        ASSETS.hash(&mut hasher);
        hasher.finish()
    });
    *VERSION
}

pub(super) fn routes() -> Router<Arc<Dashboard>> {
    ASSETS.into_iter().fold(Router::new(), |router, (path, kind, body)| {
        let headers =
            [(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "private, max-age=86400")];
        router.route(path, get((headers, body)))
    })
}
