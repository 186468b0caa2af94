//! Errors, as a page for people and as JSON for programs.

use askama::Template;
use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::headers::is_page;
use super::show::*;
use super::visit::Visit;

const LONGEST_TEXT_BYTES: usize = 1 << 20;

#[derive(Template)]
#[template(path = "problem.html")]
struct ProblemPage {
    v: Visit,
    title: &'static str,
    text: String,
}

fn is_api(path: &str) -> bool {
    path.starts_with("/api/")
}

/// Gives an error the form that its caller reads, and lets any other answer through.
pub(super) async fn dress(response: Response, v: Visit) -> Response {
    if response.status() < StatusCode::BAD_REQUEST || is_page(&response) {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    parts.headers.remove(header::CONTENT_TYPE);
    parts.headers.remove(header::CONTENT_LENGTH);
    let body = axum::body::to_bytes(body, LONGEST_TEXT_BYTES).await.unwrap_or_default();
    let text = match String::from_utf8_lossy(&body) {
        text if text.is_empty() => parts.status.to_string(),
        text => text.into_owned(),
    };
    if is_api(&v.path) {
        return (parts, Json(json!({ "error": text }))).into_response();
    }
    let title = match parts.status {
        StatusCode::NOT_FOUND => "Not found",
        StatusCode::FORBIDDEN => "Not allowed",
        StatusCode::CONFLICT => "Nothing was changed",
        StatusCode::SERVICE_UNAVAILABLE => "The database call failed",
        status if status.is_client_error() => "That request is not valid",
        _ => "Something went wrong",
    };
    (parts, Html(ProblemPage { v, title, text }.render().unwrap_or_default())).into_response()
}

/// The stylesheet is behind the guard too, so the 401 page carries its own, allowed by its hash.
const LOCKED_STYLE: &str = ":root{color-scheme:light dark}\
    body{font:15px/1.6 system-ui,sans-serif;max-width:28rem;margin:28vh auto 0;padding:0 1rem}\
    h1{font-size:1.3rem;margin:0}p{opacity:.75}";

#[derive(Template)]
#[template(path = "locked.html")]
struct LockedPage {
    takes_token: bool,
}

/// The answer to whoever may not enter. It tells nothing about the queue.
pub(super) fn locked(path: &str, takes_token: bool) -> Response {
    let mut response = if is_api(path) {
        Json(json!({ "error": "access is refused" })).into_response()
    } else {
        Html(LockedPage { takes_token }.render().unwrap_or_default()).into_response()
    };
    *response.status_mut() = StatusCode::UNAUTHORIZED;
    let headers = response.headers_mut();
    headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    let hash = BASE64_STANDARD.encode(Sha256::digest(LOCKED_STYLE));
    let policy = format!("default-src 'none'; style-src 'sha256-{hash}'; frame-ancestors 'none'");
    if let Ok(policy) = policy.try_into() {
        headers.insert(header::CONTENT_SECURITY_POLICY, policy);
    }
    response
}
