//! Which messages an admin call is about, and who asks.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Status;
use crate::Error;
use crate::limits::{self, check_bytes, check_name};

/// Selects messages. Every field that is set must match, and an id converts into one.
///
/// A message that has not been given to its groups yet counts as being in each of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Filter {
    /// The id that `send` returned.
    pub id: Option<u64>,
    /// The topic's name.
    pub topic: Option<String>,
    /// The group's name.
    pub group: Option<String>,
    /// The status.
    pub status: Option<Status>,
    /// The ordering key.
    pub ordering_key: Option<String>,
    /// Sent at or after this time.
    #[serde(with = "humantime_serde")]
    pub since: Option<SystemTime>,
    /// Sent before this time.
    #[serde(with = "humantime_serde")]
    pub until: Option<SystemTime>,
    /// The [`pattern`](super::ErrorGroup::pattern) of the last failure.
    pub error: Option<String>,
    /// Only messages that hold their ordering key.
    pub holds_key: bool,
}

macro_rules! setters {
    ($($field:ident: $type:ty,)*) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(self, $field: impl Into<$type>) -> Self {
            Self { $field: Some($field.into()), ..self }
        }
    )*};
}

impl Filter {
    /// Matches every message.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        topic: String,
        group: String,
        status: Status,
        ordering_key: String,
        since: SystemTime,
        until: SystemTime,
        error: String,
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.topic.iter().try_for_each(|name| check_name("topic name", name))?;
        self.group.iter().try_for_each(|name| check_name("group name", name))?;
        let length = |text: &Option<String>| text.as_ref().map_or(1, String::len);
        check_bytes("ordering key", length(&self.ordering_key), 1..=limits::KEY_BYTES)?;
        check_bytes("error pattern", length(&self.error), 0..=2000)?;
        let mut times = self.since.iter().chain(&self.until);
        if times.any(|time| crate::time::Micros::from_system(*time).is_none()) {
            return Err(Error::InvalidInput("a time must lie in the years 1970 to 9999".into()));
        }
        Ok(())
    }
}

impl From<u64> for Filter {
    fn from(id: u64) -> Self {
        Self { id: Some(id), ..Self::default() }
    }
}

/// As the audit log shows it, such as `topic="orders" status="dead"`.
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = self.check().ok().and_then(|()| serde_json::to_value(self).ok());
        let fields = fields.iter().filter_map(serde_json::Value::as_object).flatten();
        let set = fields.filter(|(_, value)| !value.is_null() && **value != false);
        let set: Vec<String> = set.map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&set.join(" "))
    }
}

/// Where a list goes on. It is a place in an index, so a deep page costs no more than the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pub(crate) at: i64,
    pub(crate) id: u64,
    pub(crate) copy: u32,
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

/// Who makes a change and why, for the audit log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct By {
    pub(crate) who: String,
    pub(crate) why: String,
}

impl By {
    /// `who` has 1 to 255 bytes, and `why` 1 to 1,000.
    pub fn new(who: impl Into<String>, why: impl Into<String>) -> Self {
        Self { who: who.into(), why: why.into() }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_bytes("name of who makes the change", self.who.len(), 1..=255)?;
        check_bytes("reason for the change", self.why.len(), 1..=1000)
    }
}
