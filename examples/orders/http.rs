//! Errors as responses, and who may do what.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use reliable_mq::Error;
use reliable_mq::dashboard::Access;
use serde_json::json;
use subtle::ConstantTimeEq;

pub(super) type Reply<T> = Result<Json<T>, Problem>;

pub(super) struct Problem(pub(super) StatusCode, pub(super) String);

impl Problem {
    pub(super) fn bad_request(reason: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, reason.into())
    }

    pub(super) fn not_found(what: &str) -> Self {
        Self(StatusCode::NOT_FOUND, format!("there is no such {what}"))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidInput(reason) => Self::bad_request(reason),
            Error::NotFound(reason) => Self(StatusCode::NOT_FOUND, reason),
            Error::Refused(reason) => Self(StatusCode::CONFLICT, reason),
            Error::CommitUnknown(_) => Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
            error => {
                tracing::error!(?error, "a request failed");
                Self(StatusCode::SERVICE_UNAVAILABLE, "the database failed: try again".into())
            }
        }
    }
}

impl From<sqlx::Error> for Problem {
    fn from(error: sqlx::Error) -> Self {
        Error::from(error).into()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

#[derive(Clone)]
pub(super) struct Guard {
    token: Option<Arc<str>>,
}

impl Guard {
    pub(super) fn new(token: Option<String>) -> Self {
        Self { token: token.map(Arc::from) }
    }

    pub(super) fn access(&self) -> Access {
        match &self.token {
            Some(token) => Access::token(&**token),
            None => Access::check(|_| async { Some("local user".to_owned()) }),
        }
    }

    /// Makes these routes need the token, if there is one.
    pub(super) fn restrict<S: Clone + Send + Sync + 'static>(
        &self,
        routes: Router<S>,
    ) -> Router<S> {
        routes.route_layer(from_fn_with_state(
            self.clone(),
            async |State(guard): State<Self>, request: Request, next: Next| {
                if guard.admits(request.headers()) {
                    return next.run(request).await;
                }
                let problem =
                    Problem(StatusCode::UNAUTHORIZED, "this needs the bearer token".into());
                ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response()
            },
        ))
    }

    /// With no token, loopback is the only guard, and any page in a local browser can reach it.
    pub(super) fn protect(&self, app: Router) -> Router {
        app.layer(from_fn_with_state(
            self.clone(),
            async |State(guard): State<Self>, request: Request, next: Next| {
                if guard.token.is_some() || is_local(request.headers()) {
                    return next.run(request).await;
                }
                Problem(StatusCode::FORBIDDEN, "other sites need ADMIN_TOKEN to be set".into())
                    .into_response()
            },
        ))
    }

    fn admits(&self, headers: &HeaderMap) -> bool {
        let Some(token) = &self.token else { return true };
        let given = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        given.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer") && given.as_bytes().ct_eq(token.as_bytes()).into()
        })
    }
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn is_local(headers: &HeaderMap) -> bool {
    let Some(host) = text(headers, header::HOST) else { return true };
    let loopback = host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    });
    loopback
        && text(headers, header::ORIGIN).is_none_or(|origin| origin == format!("http://{host}"))
}
