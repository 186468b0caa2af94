//! The plain types of the admin API. They serialise with times in RFC 3339 and spans in seconds.

mod audit;
mod change;
mod filter;
mod limits;
mod message;
pub(crate) mod name;
mod overview;
mod page;
pub(crate) mod pattern;
#[cfg(feature = "workflow")]
mod run;
#[cfg(feature = "workflow")]
mod run_words;
mod seconds;
mod tenant;

pub use audit::{AuditEntry, By};
pub use change::{Outcome, Preview, Skipped};
pub use filter::Filter;
pub use limits::{Limit, LimitChange, LimitsInForce, RateLimit, SetBy};
pub use message::{
    Entry, ErrorGroup, ErrorReport, FailureKind, FailureRecord, GroupState, MessageInfo, Phase,
    Status,
};
pub use overview::{
    Count, Finding, GroupStats, InstanceInfo, Level, Minute, PatternInfo, ScheduleInfo,
};
pub use page::{Cursor, Page};
#[cfg(feature = "workflow")]
pub use run::{FanOut, RunInfo, RunPage, RunStatus, StepInfo, StepKind, StepStatus};
pub use tenant::{TenantReport, TenantStats, TenantView};
