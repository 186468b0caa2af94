//! The plain types of the admin API. They serialise with times in RFC 3339 and spans in seconds.

mod filter;
mod message;
mod overview;

pub use filter::{By, Cursor, Filter};
pub use message::{Entry, ErrorGroup, FailureRecord, GroupState, MessageInfo, Page, Status};
pub use overview::{
    AuditEntry, Count, Finding, GroupStats, InstanceInfo, Level, Minute, RateLimit, ScheduleInfo,
};
