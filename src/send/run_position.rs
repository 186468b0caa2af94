//! A message's position in an ordered run, and how far that run has come. Such a run is several messages
//! of one ordering key in one batch.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[derive(Clone, Debug)]
pub(crate) struct RunPosition {
    run: Arc<Run>,
    index: usize,
}

#[derive(Debug)]
struct Run {
    /// How many of its first messages the handler's own transactions have settled.
    committed: AtomicUsize,
    /// The last message that counts: the first to fail, or else the last of all.
    end: AtomicUsize,
}

impl RunPosition {
    /// The positions in one run of so many messages.
    pub(crate) fn all(messages: usize) -> impl Iterator<Item = Self> {
        let run = Arc::new(Run { committed: 0.into(), end: messages.saturating_sub(1).into() });
        (0..messages).map(move |index| Self { run: run.clone(), index })
    }

    /// The later messages go back in line, as they must if this one has failed.
    pub(crate) fn end_here(&self) {
        self.run.end.fetch_min(self.index, SeqCst);
    }

    pub(crate) fn is_end(&self) -> bool {
        self.index == self.run.end.load(SeqCst)
    }

    pub(crate) fn is_after_a_failure(&self) -> bool {
        self.index > self.run.end.load(SeqCst)
    }

    pub(super) fn commit(&self) {
        self.run.committed.fetch_max(self.index + 1, SeqCst);
    }

    /// Whether these distinct positions go on, in each of their runs, from where its commits have ended.
    pub(super) fn are_next<'a>(positions: impl Iterator<Item = &'a Self>) -> bool {
        let mut positions: Vec<&Self> = positions.collect();
        positions.sort_unstable_by_key(|it| (Arc::as_ptr(&it.run), it.index));
        positions.chunk_by(|a, b| Arc::ptr_eq(&a.run, &b.run)).all(|run| {
            let next = run[0].run.committed.load(SeqCst)..;
            next.zip(run).all(|(index, position)| position.index == index)
        })
    }
}
