//! Lists, a page at a time.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::Error;

/// Part of a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Page {
    /// The messages.
    pub entries: Vec<Entry>,
    /// Where to go on. A search that has run for a second returns what it has, which may be nothing.
    pub next: Option<Cursor>,
}

/// Where a list goes on. It names a row, so a deep page costs no more than the first.
///
/// It prints, parses and serialises as a short text, which is safe in a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cursor {
    pub(crate) at: i64,
    pub(crate) id: u64,
    pub(crate) copy: i32,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.id, self.copy, self.at)
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (id, rest) = text.split_once('.')?;
            let (copy, at) = rest.split_once('.')?;
            Some(Self { at: at.parse().ok()?, id: id.parse().ok()?, copy: copy.parse().ok()? })
        };
        parse().ok_or_else(|| Error::InvalidInput("that is not a cursor from a list".into()))
    }
}

impl Serialize for Cursor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cursor {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
