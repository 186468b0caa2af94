//! Errors, as a page for people and as JSON for programs.

use askama::Template;
use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::show::*;
use super::visit::Visit;
use crate::Error;

/// A handler's error. It leaves as plain text, like axum's own rejections, and [`dress`] does both.
#[derive(Clone, Debug)]
pub(super) struct Problem {
    status: StatusCode,
    pub(super) text: String,
}

impl Problem {
    pub(super) fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, text: text.into() }
    }

    pub(super) fn invalid(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }

    pub(super) fn not_found(text: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, text)
    }

    pub(super) fn read_only() -> Self {
        Self::new(StatusCode::FORBIDDEN, "this dashboard is read-only")
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::InvalidInput(_) => StatusCode::BAD_REQUEST,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Refused(_) => StatusCode::CONFLICT,
            _ => {
                tracing::warn!(%error, "a dashboard request failed");
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, error.to_string())
    }
}

impl From<askama::Error> for Problem {
    fn from(error: askama::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, self.text).into_response()
    }
}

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
    if response.status() < StatusCode::BAD_REQUEST {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    parts.headers.remove(header::CONTENT_TYPE);
    parts.headers.remove(header::CONTENT_LENGTH);
    let body = axum::body::to_bytes(body, 1 << 20).await.unwrap_or_default();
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
