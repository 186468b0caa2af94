//! What keeps each RabbitMQ bridge or HTTP push from working, written down for `doctor`.
//!
//! Reading is in every build, because `doctor` need not have those features.

use std::collections::BTreeSet;

use super::sql::{NOW, text};
use super::{Result, Store};

const MOST_BRIDGES: usize = 1000;

impl Store {
    /// Replaces the problems of one running bridge or push. They count for `lasts`.
    #[cfg(any(feature = "push", feature = "rabbitmq"))]
    pub(crate) async fn record_problems(
        &self,
        bridge: u64,
        problems: &[String],
        lasts: std::time::Duration,
    ) -> Result<()> {
        use super::sql::string;

        let json = string(&serde_json::Value::from(problems).to_string());
        let expiry = format!("{NOW} + INTERVAL {} SECOND", lasts.as_secs());
        let write = match problems {
            [] => format!("DELETE FROM mq_problem WHERE bridge = {bridge}"),
            _ => format!(
                "REPLACE INTO mq_problem (bridge, problems, expires_at) VALUES ({bridge}, {json}, {expiry})"
            ),
        };
        let sql = format!(
            "{write}; DELETE FROM mq_problem WHERE expires_at < {NOW} LIMIT {MOST_BRIDGES}"
        );
        self.work.execute(sql).await.map(drop)
    }

    /// Each once, however many instances have it.
    pub(crate) async fn bridge_problems(&self) -> Result<BTreeSet<String>> {
        let sql = format!(
            "SELECT problems FROM mq_problem WHERE expires_at > {NOW} LIMIT {MOST_BRIDGES}"
        );
        let mut all = BTreeSet::new();
        for row in self.query(sql).await? {
            let json = text(&row, 0)?;
            all.extend(serde_json::from_str::<Vec<String>>(&json).unwrap_or_else(|_| vec![json]));
        }
        Ok(all)
    }
}
