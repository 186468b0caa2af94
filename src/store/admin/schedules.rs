//! Listing and removing schedules, which needs no feature.

use std::collections::HashMap;

use serde::de::IgnoredAny;

use super::Audit;
use crate::records::ScheduleInfo;
use crate::store::sql::{NOW, get, literal, optional_micros, optional_time, text};
use crate::store::{Result, Store};

/// Deletes a schedule, and records that this was on purpose, or its instances would store it again.
/// The first statement tells whether there was one.
pub(in crate::store) fn removal(name: &str) -> [String; 2] {
    let name = literal(name);
    [
        format!("DELETE FROM mq_schedule WHERE name = {name}"),
        format!(
            "INSERT INTO mq_removed_schedule (name, removed_at) VALUES ({name}, {NOW})
            ON DUPLICATE KEY UPDATE removed_at = VALUES(removed_at)"
        ),
    ]
}

impl Store {
    pub(crate) async fn schedules(&self) -> Result<Vec<ScheduleInfo>> {
        let sql = format!(
            "SELECT name, topic, rule, zone, catch_up, skipped, {last} AS last_us, {next} AS next_us,
                next_at < {NOW} - INTERVAL 1 MINUTE AS overdue
            FROM mq_schedule ORDER BY name",
            last = optional_micros("last_at"),
            next = optional_micros("next_at"),
        );
        let rows = self.query(sql).await?;
        let holders = self.schedule_holders().await?;
        let read = |row| {
            let name = text(row, "name")?;
            Ok(ScheduleInfo {
                instances: holders.get(&name).copied().unwrap_or(0),
                name,
                topic: text(row, "topic")?,
                rule: text(row, "rule")?,
                zone: text(row, "zone")?,
                catch_up: get(row, "catch_up")?,
                last_at: optional_time(row, "last_us")?,
                next_at: optional_time(row, "next_us")?,
                overdue: get::<Option<bool>>(row, "overdue")?.unwrap_or(false),
                skipped: get(row, "skipped")?,
            })
        };
        rows.iter().map(read).collect()
    }

    /// How many live instances have registered each name.
    async fn schedule_holders(&self) -> Result<HashMap<String, u64>> {
        // A heartbeat far in the future was written before the clock stepped back.
        let sql = format!(
            "SELECT ranks FROM mq_scheduler
            WHERE ABS(TIMESTAMPDIFF(MICROSECOND, beat_at, {NOW})) DIV 1000 < timeout_ms"
        );
        let mut holders = HashMap::new();
        for row in self.query(sql).await? {
            let held: HashMap<String, IgnoredAny> =
                serde_json::from_slice(get(&row, 0)?).unwrap_or_default();
            held.into_keys().for_each(|name| *holders.entry(name).or_default() += 1);
        }
        Ok(holders)
    }

    pub(crate) async fn remove_schedule(&self, name: &str, audit: &Audit) -> Result<()> {
        self.audited(removal(name).join("; "), audit).await.map(drop)
    }
}
