//! What has happened to a message, as its `failures` column keeps it: a JSON array of entries.
//!
//! The handler's entries come first, newest first, so the first says why the message is where it is.
//! Those of the dead-letter callback follow.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub(crate) use crate::records::FailureKind as Event;

/// How many failures are kept of the handler, and again of the callback.
pub(crate) const KEPT: usize = 5;
const MOST_DECLINERS: usize = 1000;

impl Event {
    fn is_failure(&self) -> bool {
        *self == Self::Failed
    }

    /// These can repeat without end, so they share one entry and push no failure out.
    fn is_counted(self) -> bool {
        matches!(self, Self::Postponed | Self::Interrupted | Self::Declined)
    }
}

/// Something to add to a history.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Note {
    pub(crate) event: Event,
    pub(crate) text: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    /// First, so that SQL can tell from the column's start that the newest entry is a decline.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    declined_by: Vec<u64>,
    #[serde(with = "humantime_serde")]
    at: SystemTime,
    error: String,
    #[serde(default, skip_serializing_if = "Event::is_failure")]
    kind: Event,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct History(Vec<Entry>);

impl History {
    /// A column that was edited into something else counts as empty, so that its row can be settled.
    pub(crate) fn parse(json: &str) -> Self {
        Self(serde_json::from_str(json).unwrap_or_default())
    }

    /// Why the message is where it is.
    pub(crate) fn reason(&self) -> String {
        self.0.first().map(|entry| entry.error.clone()).unwrap_or_default()
    }

    /// The instances that could not decode the message.
    pub(crate) fn declined_by(&self) -> &[u64] {
        let entry = self.0.iter().find(|entry| entry.kind == Event::Declined);
        entry.map_or(&[], |entry| &entry.declined_by)
    }

    pub(crate) fn add(&mut self, Note { event, text }: &Note, instance: u64, at: SystemTime) {
        let mut entry =
            Entry { declined_by: Vec::new(), at, error: text.clone(), kind: *event, count: None };
        if event.is_counted() {
            let earlier = self.0.extract_if(.., |earlier| earlier.kind == *event).last();
            let count = earlier.as_ref().and_then(|earlier| earlier.count).unwrap_or(0);
            entry.count = Some(count.saturating_add(1));
            entry.declined_by = earlier.map(|earlier| earlier.declined_by).unwrap_or_default();
        }
        if *event == Event::Declined && !entry.declined_by.contains(&instance) {
            entry.declined_by.insert(0, instance);
            entry.declined_by.truncate(MOST_DECLINERS);
        }
        self.0.insert(0, entry);
        self.0.sort_by_key(|entry| entry.kind == Event::CallbackFailed);
        let mut alike = 0;
        self.0.retain(|entry| {
            alike += usize::from(entry.kind == *event);
            entry.kind != *event || alike <= KEPT
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_repeats_is_counted_and_pushes_no_failure_out() {
        let mut json = "not JSON".to_owned();
        let mut add = |event: Event, text: String, instance: u64| {
            let mut history = History::parse(&json);
            history.add(&Note { event, text }, instance, SystemTime::now());
            json = serde_json::to_string(&history).unwrap();
        };
        for n in 0..7 {
            add(Event::Declined, "declined".into(), n % 2);
            add(Event::Postponed, format!("later {n}"), 0);
            add(Event::Failed, format!("failed {n}"), 0);
        }
        add(Event::CallbackFailed, "callback".into(), 0);

        let history = History::parse(&json);
        let texts: Vec<&str> = history.0.iter().map(|entry| &*entry.error).collect();
        assert_eq!(
            texts.join(", "),
            "failed 6, later 6, declined, failed 5, failed 4, failed 3, failed 2, callback"
        );
        assert_eq!((history.0[1].count, history.declined_by()), (Some(7), &[1, 0][..]));
    }
}
