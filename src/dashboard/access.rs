//! Who may enter.

use std::fmt;
use std::sync::Arc;

use axum::http::Method;
use axum::http::request::Parts;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::future::BoxFuture;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::headers::{bearer, cookies};
use super::query;

/// What the audit log calls whoever has the token.
const TOKEN_HOLDER: &str = "dashboard";

/// Decides who may enter a [`Dashboard`](super::Dashboard). Everyone else gets a 401.
#[derive(Clone)]
pub struct Access(Rule);

#[derive(Clone)]
enum Rule {
    Nobody,
    Token(Token),
    Check(Arc<dyn Fn(Parts) -> BoxFuture<'static, Option<String>> + Send + Sync>),
}

pub(super) enum Verdict {
    Refuse,
    Admit {
        who: String,
    },
    /// The address holds the token, which is to be traded for this `name=value`.
    SignIn {
        cookie: String,
    },
}

impl Access {
    /// Lets in whoever knows `secret`, which should be long and random. An empty one lets nobody in.
    ///
    /// A browser opens `?token=SECRET` once and is given a cookie. A program sends
    /// `Authorization: Bearer SECRET`. The audit log calls both `dashboard`.
    pub fn token(secret: impl Into<String>) -> Self {
        let secret = secret.into();
        Self(if secret.is_empty() { Rule::Nobody } else { Rule::Token(Token::new(&secret)) })
    }

    /// Asks the application about each request: a name for the audit log, or `None` to refuse.
    ///
    /// The request has the extensions that the application's own middleware gave it.
    pub fn check<F, Fut>(check: F) -> Self
    where
        F: Fn(Parts) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Option<String>> + Send + 'static,
    {
        Self(Rule::Check(Arc::new(move |request| Box::pin(check(request)))))
    }

    pub(super) async fn judge(&self, request: &Parts) -> Verdict {
        match &self.0 {
            Rule::Nobody => Verdict::Refuse,
            Rule::Token(token) => token.judge(request),
            Rule::Check(check) => {
                check(request.clone()).await.map_or(Verdict::Refuse, |who| Verdict::Admit { who })
            }
        }
    }

    pub(super) fn takes_token(&self) -> bool {
        !matches!(self.0, Rule::Check(_))
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}

/// Only digests are compared, so the time that it takes does not even tell the secret's length.
#[derive(Clone)]
struct Token {
    secret: String,
    cookie_name: String,
    cookie_value: String,
}

impl Token {
    fn new(secret: &str) -> Self {
        // All ports of a host share their cookies, so two dashboards need two names.
        let suffix: String = digest("name", secret).chars().take(8).collect();
        Self {
            secret: digest("secret", secret),
            cookie_name: format!("mq_access_{suffix}"),
            cookie_value: digest("cookie", secret),
        }
    }

    fn judge(&self, request: &Parts) -> Verdict {
        let is_secret = |offered: &str| same(&digest("secret", offered), &self.secret);
        let pairs = query::pairs(request.uri.query().unwrap_or_default());
        if let Some((_, offered)) = pairs.iter().find(|(name, _)| name == "token") {
            if request.method != Method::GET || !is_secret(offered) {
                return Verdict::Refuse;
            }
            let cookie = format!("{}={}", self.cookie_name, self.cookie_value);
            return Verdict::SignIn { cookie };
        }
        let has_cookie = cookies(&request.headers, &self.cookie_name)
            .any(|value| same(value, &self.cookie_value));
        if has_cookie || bearer(&request.headers).is_some_and(is_secret) {
            return Verdict::Admit { who: TOKEN_HOLDER.into() };
        }
        Verdict::Refuse
    }
}

fn digest(purpose: &str, secret: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(format!("reliable-mq {purpose} {secret}")))
}

fn same(one: &str, other: &str) -> bool {
    one.as_bytes().ct_eq(other.as_bytes()).into()
}
