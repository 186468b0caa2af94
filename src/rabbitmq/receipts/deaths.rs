//! Logging journeys that die, which no handler sees, without a line for each.

use parking_lot::Mutex;

use crate::store::bridge::Forwarded;

/// The deaths since the last line: how many, and the id and reason of the first.
#[derive(Default)]
pub(crate) struct DeathLog(Mutex<Option<(usize, u64, String)>>);

impl DeathLog {
    pub(super) fn add(&self, dead: &[Forwarded]) {
        let Some(first) = dead.first() else { return };
        let start = || (0, first.id, first.reason.clone().unwrap_or_default());
        self.0.lock().get_or_insert_with(start).0 += dead.len();
    }

    pub(crate) fn flush(&self) {
        let Some((count, first_id, first_reason)) = self.0.lock().take() else { return };
        tracing::warn!(
            count,
            first_id,
            ?first_reason,
            "forwarded messages died after their confirm"
        );
    }
}
