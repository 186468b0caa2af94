//! Reading what instances have reported.

use std::collections::HashMap;
use std::time::Duration;

use super::Catalog;
use crate::records::{InstanceInfo, Minute};
use crate::store::sql::{NOW, NOW_MICROS, get, list, micros, text, time};
use crate::store::{GroupId, Result, Store, Tally};
use crate::time::Micros;

impl Store {
    pub(crate) async fn last_hour(&self) -> Result<HashMap<GroupId, Tally>> {
        let sql = format!(
            "SELECT group_id, CAST(SUM(done) AS UNSIGNED) AS all_done, CAST(SUM(failed) AS UNSIGNED) AS all_failed
            FROM mq_minute WHERE minute > {NOW} - INTERVAL 1 HOUR GROUP BY group_id"
        );
        let read = |row| {
            Ok((
                GroupId(get(row, "group_id")?),
                Tally {
                    done: get(row, "all_done")?,
                    failed: get(row, "all_failed")?,
                    lag: Duration::ZERO,
                },
            ))
        };
        self.query(sql).await?.iter().map(read).collect()
    }

    /// The last `count` minutes of these groups together, oldest first and with no gaps.
    pub(crate) async fn minutes(&self, groups: &[GroupId], count: u32) -> Result<Vec<Minute>> {
        const MINUTE: i64 = 60_000_000;
        let sql = format!(
            "SELECT {minute} AS minute_us, CAST(SUM(done) AS UNSIGNED) AS all_done, CAST(SUM(failed) AS UNSIGNED) AS all_failed,
                MAX(lag_ms) AS longest_lag FROM mq_minute
            WHERE minute > {NOW} - INTERVAL {count} MINUTE AND group_id IN ({groups}) GROUP BY minute;
            SELECT {NOW_MICROS}",
            minute = micros("minute"),
            groups = list(groups.iter().map(|group| group.0).chain([0])),
        );
        let mut rows = self.query(sql).await?;
        let now: i64 = get(&rows.pop().ok_or(sqlx::Error::RowNotFound)?, 0)?;
        let mut reported = HashMap::new();
        for row in rows {
            reported.insert(
                get::<i64>(&row, "minute_us")?,
                (get(&row, "all_done")?, get(&row, "all_failed")?, get(&row, "longest_lag")?),
            );
        }
        let minute = |ago: i64| {
            let at = (now / MINUTE - ago) * MINUTE;
            let (done, failed, lag_ms) = reported.get(&at).copied().unwrap_or_default();
            Minute { at: Micros(at).to_system(), done, failed, lag: Duration::from_millis(lag_ms) }
        };
        Ok((0..i64::from(count)).rev().map(minute).collect())
    }

    pub(crate) async fn instances(&self, catalog: &Catalog) -> Result<Vec<InstanceInfo>> {
        let mut names = HashMap::new();
        for (topic, entry) in &catalog.topics {
            let live = entry.groups.iter().filter(|group| !group.removed);
            names.extend(live.map(|group| (group.id.0, (topic.to_string(), group.name.clone()))));
        }
        let sql = format!(
            "SELECT id, host, pid, {started} AS started_us, {expires} AS expires_us, expires_at > {NOW} AS is_live,
                group_ids FROM mq_instance ORDER BY host, started_at",
            started = micros("started_at"),
            expires = micros("expires_at"),
        );
        let read = |row| {
            let groups: Vec<u32> =
                serde_json::from_str(&text(row, "group_ids")?).unwrap_or_default();
            let mut subscriptions: Vec<_> =
                groups.iter().filter_map(|id| names.get(id).cloned()).collect();
            subscriptions.sort();
            Ok(InstanceInfo {
                id: format!("{:016x}", get::<u64>(row, "id")?),
                host: text(row, "host")?,
                pid: get(row, "pid")?,
                started_at: time(row, "started_us")?,
                expires_at: time(row, "expires_us")?,
                live: get(row, "is_live")?,
                subscriptions,
            })
        };
        self.query(sql).await?.iter().map(read).collect()
    }
}
