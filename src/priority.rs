//! The levels of urgency.

use serde::{Deserialize, Serialize};

/// Among a group's due messages, the higher goes first. The numbers are those of the column.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// Runs only when nothing higher is due.
    Low = -1,
    /// The default.
    #[default]
    Normal = 0,
    /// Runs before everything else that is due.
    High = 1,
}

impl Priority {
    pub(crate) const HIGHEST_FIRST: [Self; 3] = [Self::High, Self::Normal, Self::Low];

    pub(crate) fn from_column(value: i8) -> Self {
        match value {
            ..0 => Self::Low,
            0 => Self::Normal,
            1.. => Self::High,
        }
    }
}

impl std::fmt::Display for Priority {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Low => "low",
            Self::Normal => "normal",
            Self::High => "high",
        })
    }
}
