//! Learning that a lane has work, from a commit, a timer or the scan, and waking the loop that serves it.
//!
//! A `Watch` holds the `Cursor` of one lane, and a *pass* is one read of that lane by the loop that serves
//! it. News comes in three ways: `expect` names a row's due time, `nudge` says that a row has just been
//! committed, and `hurry` only makes the scan look more often.
//!
//! All of it is hints. The database decides what is due, and the scan repairs whatever is missed.

mod channel;
mod cursor;
mod handoff;
mod lanes;
mod scan;
mod sizer;
mod watch;

pub(crate) use handoff::Handoff;
pub(crate) use lanes::{GroupLanes, TopicLanes};
pub(crate) use scan::Scan;
pub(crate) use sizer::{BATCH_BYTES, BATCH_ROWS, Sizer};
pub(crate) use watch::{Watch, sleep_until_any};
