//! The limits of groups and tenants: those in force, and changes to them.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use humantime_serde::re::humantime::{format_duration, parse_duration};
use serde::{Deserialize, Deserializer, Serialize};

use super::seconds;
use crate::Error;

/// So many messages in so long. It prints as `100 per 1s`, and parses from that or from `100/s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RateLimit {
    /// How many.
    pub messages: u32,
    /// In how long.
    #[serde(rename = "period_seconds", with = "seconds")]
    pub period: Duration,
}

impl RateLimit {
    /// At most `messages` start in any span of `period`.
    pub fn new(messages: u32, period: Duration) -> Self {
        Self { messages, period }
    }
}

impl Display for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} per {}", self.messages, format_duration(self.period))
    }
}

impl FromStr for RateLimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts = text.split_once('/').or(text.split_once(" per "));
        let rate = parts.and_then(|(messages, period)| {
            let one = if period.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = parse_duration(&format!("{one}{}", period.trim())).ok()?;
            Some(Self::new(messages.trim().parse().ok()?, period))
        });
        rate.ok_or_else(|| Error::invalid("write a rate such as 10/s or 500/15m"))
    }
}

/// Who set a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SetBy {
    /// The group's latest subscription.
    Code,
    /// An operator, in place of that.
    Operator,
    /// Of one tenant's limit: an operator, for every tenant of the group.
    OperatorForGroup,
}

/// One limit in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Limit<T> {
    /// The limit.
    pub value: T,
    /// Who set it.
    pub set_by: SetBy,
}

impl Display for SetBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Code => "code",
            Self::Operator => "operator",
            Self::OperatorForGroup => "operator, for the group",
        })
    }
}

/// The limits that hold for a group or a tenant, over all instances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct LimitsInForce {
    /// How many messages may run at once.
    pub concurrency: Option<Limit<u32>>,
    /// How many may start in a period.
    pub rate_limit: Option<Limit<RateLimit>>,
}

impl LimitsInForce {
    /// Each in words, such as `100 per 1s`, or `5 at once (operator)` if code did not set it.
    pub fn words(&self) -> impl Iterator<Item = String> + use<> {
        let rate = self.rate_limit.map(|it| (it.value.to_string(), it.set_by));
        let slots = self.concurrency.map(|it| (format!("{} at once", it.value), it.set_by));
        rate.into_iter().chain(slots).map(|(limit, set_by)| match set_by {
            SetBy::Code => limit,
            _ => format!("{limit} ({set_by})"),
        })
    }
}

/// What [`set_limits`](crate::admin::Admin::set_limits) changes.
///
/// A field that is `None`, or absent from JSON, is left alone. `Some(None)`, or `null`, clears what an
/// operator had set, so that the limit in the code holds again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LimitChange {
    /// How many messages of the group, or of the one tenant, may run at once.
    #[serde(deserialize_with = "given")]
    pub concurrency: Option<Option<u32>>,
    /// How many of them may start in a period.
    #[serde(deserialize_with = "given")]
    pub rate_limit: Option<Option<RateLimit>>,
    /// For one tenant: how many messages it starts for each of an ordinary tenant's, up to 1,000.
    #[serde(deserialize_with = "given")]
    pub weight: Option<Option<u32>>,
    /// For a group: the concurrency of each tenant that has none of its own.
    #[serde(deserialize_with = "given")]
    pub tenant_concurrency: Option<Option<u32>>,
    /// For a group: the rate limit of each tenant that has none of its own.
    #[serde(deserialize_with = "given")]
    pub tenant_rate_limit: Option<Option<RateLimit>>,
}

fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

macro_rules! changes {
    ($($field:ident: $type:ty,)*) => {
        impl LimitChange {
            /// Changes nothing.
            #[must_use]
            pub fn new() -> Self {
                Self::default()
            }
            $(
                #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), "), or with `None` clears it.")]
                #[must_use]
                pub fn $field(self, $field: impl Into<Option<$type>>) -> Self {
                    Self { $field: Some($field.into()), ..self }
                }
            )*
        }

        /// As the audit log shows it, such as `concurrency=5 weight=default`.
        impl Display for LimitChange {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let parts = [$(self.$field.map(|value| {
                    let value = value.map_or("default".into(), |it| it.to_string());
                    format!("{}={}", stringify!($field), value.replace(" per ", "/"))
                })),*];
                f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(" "))
            }
        }
    };
}

changes! {
    concurrency: u32,
    rate_limit: RateLimit,
    weight: u32,
    tenant_concurrency: u32,
    tenant_rate_limit: RateLimit,
}
