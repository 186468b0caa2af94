//! Telling the next page what a change did.

use axum::http::HeaderMap;
use serde::{Deserialize, Serialize};

use super::action::Action;
use super::headers::cookies;
use super::show::*;
use crate::admin::Outcome;

/// It goes in a cookie, and holds no text that could be planted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Notice {
    action: Action,
    changed: u64,
    skipped: u64,
}

impl Notice {
    const COOKIE: &str = "mq_notice";

    pub(super) fn new(action: Action, outcome: Outcome) -> Self {
        Self { action, changed: outcome.changed, skipped: outcome.skipped }
    }

    pub(super) fn read(headers: &HeaderMap) -> Option<Self> {
        cookies(headers, Self::COOKIE).find_map(|value| serde_urlencoded::from_str(value).ok())
    }

    pub(super) fn cookie(self) -> String {
        let value = serde_urlencoded::to_string(self).unwrap_or_default();
        format!("{}={value}; Max-Age=60", Self::COOKIE)
    }

    pub(super) fn cleared() -> String {
        format!("{}=; Max-Age=0", Self::COOKIE)
    }

    pub(super) fn text(self) -> String {
        let messages = self.changed.of("message");
        let done = match self.action {
            Action::Resend => format!("Resent {messages}."),
            Action::Close => format!("Closed {messages}."),
            Action::Replay => format!("Replayed {messages}."),
            Action::Pause => "Paused on every instance.".into(),
            Action::Resume => "Resumed on every instance.".into(),
            Action::RemoveGroup => format!("Removed the group, and closed {messages}."),
        };
        match self.skipped {
            0 => done,
            skipped => format!("{done} Skipped {} that could not be changed.", skipped.show()),
        }
    }
}
