//! Large claims from backlogs take turns within an instance, at the pace of its settles.
//!
//! Many backlogs would otherwise be claimed at once. Their outcomes would wait for seconds, and so
//! would those of every other topic.

use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::timeout;

/// A smaller claim takes no turn, so a short burst or a slow handler never waits behind backlogs.
pub(super) const LARGE_CLAIM: usize = 1000;
const CLAIMS_AT_ONCE: usize = 2;
/// The first in line goes on after this time anyway, so a hung claim or settle stops no other backlog.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Backlogs {
    line: Mutex<()>,
    claiming: Semaphore,
}

impl Backlogs {
    pub(super) fn new() -> Self {
        Self { line: Mutex::new(()), claiming: Semaphore::new(CLAIMS_AT_ONCE) }
    }

    /// Keep the result until the claim has ended.
    pub(super) async fn turn(
        &self,
        settles_caught_up: impl Future<Output = ()>,
    ) -> Option<SemaphorePermit<'_>> {
        let _first_in_line = self.line.lock().await;
        let turn = async {
            let permit = self.claiming.acquire().await.ok();
            settles_caught_up.await;
            permit
        };
        timeout(PATIENCE, turn).await.ok()?
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;

    /// Has four claims that never end wait in line. Returns which of them had their turn.
    async fn line_up<F: Future<Output = ()>>(settles_caught_up: fn() -> F) -> Vec<bool> {
        let (backlogs, start) = (Backlogs::new(), Instant::now());
        let turns = join_all((0..4).map(|_| backlogs.turn(settles_caught_up()))).await;
        let impatient = turns.iter().filter(|turn| turn.is_none()).count();
        assert!(start.elapsed() >= PATIENCE * impatient as u32, "they went on together");
        turns.iter().map(Option::is_some).collect()
    }

    #[tokio::test]
    async fn the_line_slows_down_but_moves_on_while_claims_or_settles_hang() {
        assert_eq!(line_up(|| ready(())).await, [true, true, false, false]);
        assert_eq!(line_up(pending).await, [false; 4]);
    }
}
