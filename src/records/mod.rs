//! The plain types of the admin API. They serialise with times in RFC 3339 and spans in seconds.

mod audit;
mod filter;
mod message;
mod overview;
mod page;

pub use audit::{AuditEntry, By};
pub use filter::Filter;
pub use message::{Entry, ErrorGroup, FailureRecord, GroupState, MessageInfo, Status};
pub use overview::{
    Count, Finding, GroupStats, InstanceInfo, Level, Minute, RateLimit, ScheduleInfo,
};
pub use page::{Cursor, Page};
