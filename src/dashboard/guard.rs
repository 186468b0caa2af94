//! What every request passes through: access, the cross-site check, and the headers of the answer.

use axum::extract::{OriginalUri, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::access::Verdict;
use super::headers::{bearer, is_page, see_other, set_cookie, text};
use super::notice::Notice;
use super::problem::Problem;
use super::visit::Visit;
use super::{App, query, refusal, watchdog};

const HEADERS: [(HeaderName, &str); 6] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
        form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::CACHE_CONTROL, "no-store"),
    // With `no-referrer`, browsers would hide the origin of our own forms too.
    (header::REFERRER_POLICY, "same-origin"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::X_FRAME_OPTIONS, "DENY"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

pub(super) async fn guard(app: App, request: Request, next: Next) -> Response {
    let mut response = answer(app, request, next).await;
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

async fn answer(State(app): App, request: Request, next: Next) -> Response {
    let (mut request, body) = request.into_parts();
    let (base, path) = (base(&request), request.uri.path().to_owned());
    let who = match app.access.judge(&request).await {
        Verdict::Admit { who } => who,
        Verdict::SignIn { cookie } => return sign_in(&request, &base, &cookie),
        Verdict::Refuse => return refusal::locked(&path, app.access.takes_token()),
    };
    let notice = Notice::read(&request.headers);
    let visit =
        Visit { base, path, who, read_only: app.read_only, notice, jobs: app.jobs.running() };

    request.extensions.insert(visit.clone());
    let mut response = if request.method.is_safe() {
        watchdog::watch(&app.admin, next.run(Request::from_parts(request, body))).await
    } else if !app.read_only && is_ours(&request) {
        next.run(Request::from_parts(request, body)).await
    } else if app.read_only {
        Problem::read_only().into_response()
    } else {
        let text = "a change must come from the dashboard's own pages, or from a program as JSON";
        Problem::new(StatusCode::FORBIDDEN, text).into_response()
    };
    if notice.is_some() && is_page(&response) {
        set_cookie(&mut response, &visit.base, &Notice::cleared());
    }
    refusal::dress(response, visit).await
}

/// The path that the router is mounted under, as the browser sees it and with no slash at its end.
fn base(request: &Parts) -> String {
    let whole = request.extensions.get::<OriginalUri>().map_or(&request.uri, |uri| &uri.0).path();
    let base = whole.strip_suffix(request.uri.path()).unwrap_or(whole);
    // What a proxy has taken off the path. A caller who sets it alters only the links in its own answer.
    let prefix = text(&request.headers, "x-forwarded-prefix").unwrap_or_default();
    local(&format!("{}{base}", prefix.trim_end_matches('/'))).trim_end_matches('/').to_owned()
}

/// To a browser, a path that begins with two slashes of either kind names another host.
fn local(path: &str) -> String {
    format!("/{}", path.trim_start_matches('/').replace('\\', "%5C"))
}

fn sign_in(request: &Parts, base: &str, cookie: &str) -> Response {
    let mut pairs = query::pairs(request.uri.query().unwrap_or_default());
    pairs.retain(|(name, _)| name != "token");
    let path = local(format!("{base}{}", request.uri.path()).trim_end_matches('/'));
    let mut response = see_other(&query::address(path, &pairs));
    let https = request.uri.scheme_str() == Some("https")
        || text(&request.headers, "x-forwarded-proto")
            .is_some_and(|list| list.starts_with("https"));
    set_cookie(&mut response, base, &format!("{cookie}{}", if https { "; Secure" } else { "" }));
    response
}

/// Whether no other site can have made this request. `SameSite` alone would trust every port of
/// this host, and says nothing of the application's own cookies.
fn is_ours(request: &Parts) -> bool {
    let headers = &request.headers;
    if let Some(site) = headers.get("sec-fetch-site") {
        return site == "same-origin";
    }
    // Over plain HTTP, browsers send only this.
    if headers.contains_key(header::ORIGIN) {
        let host = text(headers, "host").or(request.uri.authority().map(|host| host.as_str()));
        let origin = text(headers, "origin").and_then(|origin| origin.split_once("://"));
        return origin
            .zip(host)
            .is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host));
    }
    // A program. No form can send either of these.
    bearer(headers).is_some()
        || text(headers, "content-type").is_some_and(|kind| kind.starts_with("application/json"))
}
