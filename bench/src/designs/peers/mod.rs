//! Other queues on MySQL, from crates.io.

pub mod apalis;
pub mod ruststream;

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use sqlx::MySqlPool;

use super::End;

const LONGEST_SETTLE: Duration = Duration::from_secs(30);

/// Finds the last settle of a peer, whose rows keep no precise time of it.
#[derive(Default)]
struct LastSettle(OnceLock<Instant>);

impl LastSettle {
    /// Polls until `unsettled` finds no row. It starts after the last handler, so it slows nothing.
    async fn watch(&self, pool: &MySqlPool, unsettled: &'static str) -> Result<()> {
        let mut connection = pool.acquire().await?;
        let start = Instant::now();
        while start.elapsed() < LONGEST_SETTLE {
            let asked = Instant::now();
            if sqlx::query(unsettled).fetch_optional(&mut *connection).await?.is_none() {
                self.0.get_or_init(|| asked);
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    fn end(&self) -> End {
        End::Seen(self.0.get().copied())
    }
}
