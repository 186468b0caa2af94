//! The `marks` column: a set of bits that a message gets at its send, and that its copies inherit.

use std::fmt::{self, Display};
use std::ops::BitOr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Marks(pub(super) u8);

impl Marks {
    /// Its sender or the router has looked at its deduplication key. `init.sql` knows this bit.
    pub(super) const ADMITTED: Self = Self(1);
    /// Of a dead letter: its ending has left it its ordering key.
    pub(super) const KEEPS_ORDER: Self = Self(2);
    /// It holds its deduplication key only until it has started.
    pub(crate) const UNTIL_STARTED: Self = Self(4);
    /// It holds its deduplication key only until it has ended.
    pub(crate) const UNTIL_FINISHED: Self = Self(8);
    /// A later message with its deduplication key supersedes it. It holds that key until it has started.
    pub(crate) const DEBOUNCED: Self = Self(16);
    /// A workflow waits for the message to end: it is one of a fan-out, or a child run.
    pub(crate) const FAN_OUT: Self = Self(32);
    /// An operator has cancelled it while it ran, so it is closed where it would be pending again.
    pub(super) const CANCELLED: Self = Self(128);

    /// It gives up its deduplication key when it starts.
    pub(super) const YIELDS_KEY: Self = Self(Self::UNTIL_STARTED.0 | Self::DEBOUNCED.0);
    /// Its deduplication key is freed before the purge.
    pub(super) const FREES_KEY: Self = Self(Self::YIELDS_KEY.0 | Self::UNTIL_FINISHED.0);
    /// The values of the column `dedup_until`, by which plain SQL asks for a mark.
    pub(super) const DEDUP_UNTIL: [(&str, Self); 3] = [
        ("started", Self::UNTIL_STARTED),
        ("finished", Self::UNTIL_FINISHED),
        ("quiet", Self::DEBOUNCED),
    ];
    /// A message with any of these goes through [`FollowUp`](super::State::FollowUp) whenever it ends.
    pub(crate) const DEBTS: Self = Self(Self::FREES_KEY.0 | Self::FAN_OUT.0);

    /// Without those that tell what became of it in one group.
    pub(super) fn as_sent(self) -> Self {
        Self(self.0 & !(Self::KEEPS_ORDER.0 | Self::CANCELLED.0))
    }

    /// Whether it has any of these.
    pub(crate) fn has(self, any: Self) -> bool {
        self.0 & any.0 != 0
    }

    /// A condition for the rows that have any of these.
    pub(super) fn sql(self) -> String {
        format!("(marks & {self} <> 0)")
    }
}

impl BitOr for Marks {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// As SQL.
impl Display for Marks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
