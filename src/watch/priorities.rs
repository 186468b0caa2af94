//! The watches of one kind of lane, for each priority.

use std::sync::Arc;

use super::Watch;
use crate::Priority;

#[derive(Debug)]
pub(crate) struct ByPriority([Arc<Watch>; 3]);

impl ByPriority {
    /// `watch` is called for the highest priority first, which is the order that scans answer in.
    pub(crate) fn new(watch: impl FnMut(Priority) -> Arc<Watch>) -> Self {
        Self(Priority::HIGHEST_FIRST.map(watch))
    }

    /// Waits until any has due work.
    pub(crate) async fn due(&self) {
        let [high, normal, low] = &self.0;
        tokio::select! { () = high.due() => {}, () = normal.due() => {}, () = low.due() => {} }
    }

    /// Waits until each has been scanned.
    pub(crate) async fn known(&self) {
        for watch in &self.0 {
            watch.known().await;
        }
    }

    pub(crate) fn highest_due(&self) -> Option<&Watch> {
        self.0.iter().map(|watch| &**watch).find(|watch| watch.due_from().is_some())
    }

    /// One is enough, since the scan takes a topic's priorities together.
    pub(crate) fn hurry(&self) {
        self[Priority::Normal].hurry();
    }
}

impl std::ops::Index<Priority> for ByPriority {
    type Output = Watch;

    fn index(&self, priority: Priority) -> &Watch {
        &self.0[(Priority::High as i8 - priority as i8) as usize]
    }
}
