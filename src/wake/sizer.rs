//! How many rows to ask for. Fewer when they are large, since the server reads all that it passes.

use crate::store::{Position, Progress, Window};

pub(crate) const BATCH_ROWS: usize = 2000;
pub(crate) const BATCH_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct Sizer {
    rows: usize,
    crowded: bool,
}

impl Default for Sizer {
    fn default() -> Self {
        Self { rows: 32, crowded: false }
    }
}

impl Sizer {
    pub(crate) fn window(&self, from: Position, rows: usize) -> Window {
        Window { from, rows: rows.min(self.rows), bytes: BATCH_BYTES, crowded: self.crowded }
    }

    /// Takes a pass's progress, or `None` if it failed, perhaps by taking too long.
    pub(crate) fn learn(&mut self, progress: Option<&Progress>) {
        self.crowded = progress.is_some_and(|progress| progress.crowded);
        match progress {
            None => self.rows = (self.rows / 2).clamp(1, Self::default().rows),
            Some(Progress { rows: 0, .. }) => {}
            Some(Progress { rows, bytes, .. }) => {
                let fit = BATCH_BYTES / (bytes / rows).max(1);
                self.rows = fit.clamp(1, self.rows * 4).min(BATCH_ROWS);
            }
        }
    }
}
