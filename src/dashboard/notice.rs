//! Telling the next page what a change did.

use axum::http::HeaderMap;
use axum::response::Response;
use serde::{Deserialize, Serialize};

use super::action::Action;
use super::headers::{cookies, see_other, set_cookie};
use super::query::{pack, unpack};
use super::show::*;
use crate::admin::{Outcome, Skipped};

/// It goes in a cookie, and holds no text that could be planted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Notice {
    Changed { action: Action, changed: u64, skipped: Skipped },
    LimitsSet,
    RunCancelled,
    RunRetried,
    RunSignalled,
}

impl Notice {
    const COOKIE: &str = "mq_notice";

    pub(super) fn new(action: Action, outcome: Outcome) -> Self {
        Self::Changed { action, changed: outcome.changed, skipped: outcome.skipped_because }
    }

    pub(super) fn read(headers: &HeaderMap) -> Option<Self> {
        cookies(headers, Self::COOKIE).find_map(unpack)
    }

    /// Sends the browser to a page that will show it. The cookie is for the pages under `base`.
    pub(super) fn at(self, base: &str, address: &str) -> Response {
        let mut response = see_other(address);
        set_cookie(&mut response, base, &format!("{}={}; Max-Age=60", Self::COOKIE, pack(&self)));
        response
    }

    pub(super) fn cleared() -> String {
        format!("{}=; Max-Age=0", Self::COOKIE)
    }

    /// Whether it did all that was asked, and that was something.
    pub(super) fn is_success(self) -> bool {
        let Self::Changed { action, changed, skipped } = self else { return true };
        skipped == Skipped::default() && (changed > 0 || !action.is_on_messages())
    }

    pub(super) fn text(self) -> String {
        let (action, messages, skipped) = match self {
            Self::Changed { action, changed, skipped } => (action, changed.of("message"), skipped),
            Self::RunCancelled => return "The run starts no further step.".into(),
            Self::RunRetried => return "The run goes on from where it stopped.".into(),
            Self::RunSignalled => return "Sent the signal.".into(),
            Self::LimitsSet => return "The limits hold on every instance.".into(),
        };
        let mut text = match action {
            Action::Resend => format!("Resent {messages}."),
            Action::Close => format!("Closed {messages}."),
            Action::Replay => format!("Replayed {messages}."),
            Action::Cancel => format!("Cancelled {messages}. Handlers stop within a few seconds."),
            Action::RerunCallback => format!("Queued the callback of {messages}."),
            Action::Pause => "Paused on every instance.".into(),
            Action::Resume => "Resumed on every instance.".into(),
            Action::RemoveGroup => format!("Removed the group, and closed {messages}."),
            Action::RemovePattern => format!("Removed the pattern, and closed {messages}."),
            Action::Backfill => format!("Gave the group {messages}."),
        };
        for (count, reason) in skipped.reasons() {
            text += &format!(" Skipped {}: {reason}.", count.show());
        }
        text
    }
}
