//! Each group's counts for each minute, in `mq_minute`.

use std::time::Duration;

use crate::store::sql::{NOW, list};
use crate::store::{GroupId, Result, Store};

/// What one group did in one instance since its counts were last written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) done: u64,
    pub(crate) failed: u64,
    pub(crate) lag: Duration,
}

impl Store {
    /// Adds to this minute's statistics.
    pub(crate) async fn add_tallies(&self, tallies: &[(GroupId, Tally)]) -> Result<()> {
        let mut tallies = tallies.to_vec();
        // In one order, so that two instances cannot deadlock.
        tallies.sort_unstable_by_key(|(group, _)| *group);
        let minute = format!("DATE_FORMAT({NOW}, '%Y-%m-%d %H:%i:00')");
        let row = |(group, Tally { done, failed, lag }): &(GroupId, Tally)| {
            format!("({minute}, {}, {done}, {failed}, {})", group.0, lag.as_millis())
        };
        let sql = format!(
            "INSERT INTO mq_minute (minute, group_id, done, failed, lag_ms) VALUES {}
            ON DUPLICATE KEY UPDATE done = done + VALUES(done), failed = failed + VALUES(failed),
                lag_ms = GREATEST(lag_ms, VALUES(lag_ms))",
            list(tallies.iter().map(row))
        );
        self.work.execute(sql).await.map(drop)
    }
}
