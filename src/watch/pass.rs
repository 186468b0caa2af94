//! Serving a lane: one pass at a time, each from where the last one ended.

use tokio::time::Instant;

use super::{SLACK, Watch};
use crate::store::{Kind, Position, Progress};

/// One pass over a lane. If it is dropped unfinished, the lane is due again from the same place.
#[derive(Debug)]
pub(crate) struct Pass<'a> {
    watch: &'a Watch,
    pub(crate) from: Position,
    resume: Option<Position>,
}

impl Watch {
    /// Begins a pass over the lane, if it has due work and no other pass runs.
    pub(crate) fn take(&self) -> Option<Pass<'_>> {
        let mut state = self.state.lock();
        let from = state.due_from(Instant::now())?;
        state.ready = None;
        if state.turn % 2 == 1 {
            // The scan finds this work again if that pass misses it.
            return None;
        }
        state.turn += 1;
        state.began = if self.lane.kind == Kind::Unsorted { Position::HEAD } else { from };
        Some(Pass { watch: self, from, resume: Some(from) })
    }
}

impl Pass<'_> {
    pub(crate) fn finish(mut self, progress: &Progress) {
        self.resume = progress.more;
        let caught_up = progress.now.minus(SLACK);
        let reached = progress.more.map_or(caught_up, |more| more.at);
        let mut state = self.watch.state.lock();
        state.floor = progress.avoided.map_or(reached, |avoided| avoided.min(reached));
        state.crowded = progress.crowded;
        drop(state);
        if progress.rows > 0 {
            self.watch.hurry();
        }
    }

    /// Leaves the work for the scan to report again.
    pub(crate) fn pass_over(mut self) {
        self.resume = None;
    }

    /// The same, for work that can be done in a moment.
    pub(crate) fn put_off(self) {
        self.watch.hurry();
        self.pass_over();
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.watch.state.lock().turn += 1;
        if let Some(from) = self.resume {
            self.watch.merge(from, Instant::now());
        }
    }
}
