//! Reading and writing HTTP headers.

use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Redirect, Response};

pub(super) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let value = str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?;
    let (scheme, token) = value.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

/// The values of every cookie called `name`. It splits bytes, since other cookies need not be UTF-8.
pub(super) fn cookies<'a>(headers: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    let cookies = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    cookies.filter_map(move |pair| {
        str::from_utf8(pair).ok()?.trim().strip_prefix(name)?.strip_prefix('=')
    })
}

pub(super) fn is_page(response: &Response) -> bool {
    text(response.headers(), "content-type").is_some_and(|kind| kind.starts_with("text/html"))
}

pub(super) fn see_other(address: &str) -> Response {
    let valid = HeaderValue::from_str(address).is_ok();
    Redirect::to(if valid { address } else { "/" }).into_response()
}

/// `Lax`, so that a link in an alert or a chat opens. No GET changes anything.
pub(super) fn set_cookie(response: &mut Response, base: &str, cookie: &str) {
    let path = if base.is_empty() || base.contains(';') { "/" } else { base };
    if let Ok(value) = format!("{cookie}; Path={path}; HttpOnly; SameSite=Lax").try_into() {
        response.headers_mut().append(header::SET_COOKIE, value);
    }
}
