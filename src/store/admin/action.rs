//! The changes that an operator can make to a message: when each is allowed, and what it writes.

use super::Audit;
use super::selection::Selection;
use crate::records::Status;
use crate::store::failures::{close, with};
use crate::store::sql::{NOW, join, string};
use crate::store::state::{AMENDABLE, has_status};
use crate::store::{Marks, State, Transition, workflow};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Resend,
    Close,
    Cancel,
    Replay,
    RerunCallback,
}

/// Why an action cannot change a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    WrongStatus = 1,
    NotRetrying,
    GroupRemoved,
    NotDue,
    RunBegun,
}

impl Obstacle {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        let all = [
            Self::WrongStatus,
            Self::NotRetrying,
            Self::GroupRemoved,
            Self::NotDue,
            Self::RunBegun,
        ];
        all.into_iter().find(|obstacle| *obstacle as u8 == code)
    }
}

impl Action {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Resend => "resend",
            Self::Close => "close",
            Self::Cancel => "cancel",
            Self::Replay => "replay",
            Self::RerunCallback => "rerun callback",
        }
    }

    /// [`verb`](Self::verb), as it stands before the word "message".
    pub(crate) fn transitive(self) -> &'static str {
        if self == Self::RerunCallback { "rerun the callback of" } else { self.verb() }
    }

    /// The messages that it may change, as a refusal puts it.
    pub(crate) fn allowed_in_words(self) -> &'static str {
        match self {
            Self::Resend => "dead, closed or waiting for a retry",
            Self::Close => "pending or dead",
            Self::Cancel => "running",
            Self::Replay => "done",
            Self::RerunCallback => "dead, with a callback that was given up",
        }
    }

    /// An expression for the code of what keeps it from changing a row, or 0.
    pub(super) fn obstacle(self, selection: &Selection) -> String {
        use Obstacle::*;
        let removed = "group_id IN (SELECT g.id FROM mq_group g WHERE g.removed > 0)";
        // Copying a message before it is due would put it out of the reach of a cancel.
        let shared = format!(
            "{one_group} AND {AMENDABLE} AND
            (SELECT COUNT(*) FROM mq_group g WHERE g.topic = mq_message.topic AND g.removed = 0) > 1",
            one_group = selection.groups.is_some(),
        );
        let suspended = workflow::cancel::is_suspended();
        let not_given_up = format!("state <> {}", State::CallbackGivenUp);
        let [running_or_done, pending, closable, done] = {
            use Status::*;
            [&[Running, Done][..], &[Pending], &[Pending, Dead], &[Done]].map(has_status)
        };
        let not_retrying = format!("{pending} AND retry_count = 0");
        let (not_closable, not_done) = (format!("NOT {closable}"), format!("NOT {done}"));
        let not_running = format!("NOT {}", has_status(&[Status::Running]));
        let cases: &[(&str, Obstacle)] = match self {
            Self::Resend => &[
                (&running_or_done, WrongStatus),
                (&not_retrying, NotRetrying),
                (removed, GroupRemoved),
            ],
            Self::Close => {
                &[(&not_closable, WrongStatus), (&shared, NotDue), (&suspended, RunBegun)]
            }
            Self::Cancel => &[(&not_running, WrongStatus)],
            Self::Replay => &[(&not_done, WrongStatus), (removed, GroupRemoved)],
            Self::RerunCallback => &[(&not_given_up, WrongStatus), (removed, GroupRemoved)],
        };
        let cases = cases.iter().map(|(when, then)| format!("WHEN {when} THEN {}", *then as u8));
        format!("CASE {} ELSE 0 END", join(cases, " "))
    }

    pub(super) fn assignments(self, audit: &Audit) -> String {
        match self {
            Self::Close => close(&format!("closed by {}: {}", audit.by.who, audit.by.why)),
            // It stays running until its handler has stopped, and so keeps its keys and its slots.
            Self::Cancel => {
                let reason = string(&format!("cancelled by {}: {}", audit.by.who, audit.by.why));
                format!(
                    "marks = marks | {}, failures = {}",
                    Marks::CANCELLED,
                    with("failures", &reason)
                )
            }
            Self::Resend | Self::Replay => Transition::Resend.sql_due(NOW),
            // One attempt, since only the instances know how many they are set to make.
            Self::RerunCallback => format!(
                "{}, callbacks_left = 1, crash_count = 0",
                Transition::QueueCallback.sql_due(NOW)
            ),
        }
    }
}
