//! Who changed what, and why.

use std::time::SystemTime;

use serde::Serialize;

use crate::Error;
use crate::limits::check_bytes;

/// Who makes a change and why, for the audit log.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct By {
    pub(crate) who: String,
    pub(crate) why: String,
}

impl By {
    /// `who` has 1 to 255 bytes, and `why` 1 to 1,000, or the change is refused.
    pub fn new(who: impl Into<String>, why: impl Into<String>) -> Self {
        Self { who: who.into(), why: why.into() }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_bytes("name of who makes the change", self.who.len(), 1..=255)?;
        check_bytes("reason for the change", self.why.len(), 1..=1000)
    }
}

/// One change in the audit log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct AuditEntry {
    /// Its place in the log.
    pub id: u64,
    /// When it began.
    #[serde(with = "humantime_serde")]
    pub at: SystemTime,
    /// Who made it.
    pub who: String,
    /// Why.
    pub why: String,
    /// Such as `resend`, `close`, `replay`, `pause`, `resume` or `remove group`.
    pub action: String,
    /// What it was done to.
    pub target: String,
    /// How many messages it changed.
    pub messages: u64,
}
