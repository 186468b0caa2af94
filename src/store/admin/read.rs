//! Reading messages for people.

use std::collections::HashMap;

use sqlx::mysql::MySqlRow;

use super::columns::{error_pattern, optional_micros, optional_time, time};
use crate::Priority;
use crate::records::{Count, Entry, ErrorGroup, GroupState, MessageInfo, Status};
use crate::store::payloads::PAYLOAD;
use crate::store::rows::{self, matching};
use crate::store::sql::{get, list, literal, micros, optional_text, text};
use crate::store::{Kind, Lane, Position, Result, RowId, Store};

/// How many dead letters are looked at to group them, in all and at least for each lane.
const ERROR_SAMPLE: usize = 20_000;
const LEAST_ERROR_SAMPLE: usize = 100;

fn entries_sql(condition: &str) -> String {
    format!(
        "SELECT id, copy, topic, (SELECT name FROM mq_group g WHERE g.id = group_id), status,
            status = 0 AND stage = {waiting}, holds_key, retry_count, {due}, {updated},
            (SELECT host FROM mq_instance i WHERE i.id = owner AND status = 1), failures,
            dedup_key, ordering_key, {created}, IF(LENGTH(payload) > 0, LENGTH(payload), COALESCE(apart, 0)),
            LEFT({PAYLOAD}, {preview}), priority, {expires}
        FROM mq_message FORCE INDEX (PRIMARY) WHERE {condition} ORDER BY id, copy",
        waiting = Kind::Waiting,
        due = micros("execute_at"),
        updated = micros("updated_at"),
        created = micros("created_at"),
        preview = Entry::PREVIEW_BYTES,
        expires = optional_micros("expires_at"),
    )
}

fn entry(row: &MySqlRow) -> Result<Entry> {
    let status = Status::ALL.get(usize::from(get::<u8>(row, 4)?));
    Ok(Entry {
        id: get(row, 0)?,
        topic: text(row, 2)?,
        state: GroupState {
            group: optional_text(row, 3)?,
            status: status.copied().unwrap_or(Status::Closed),
            blocked: get::<u8>(row, 5)? == 1,
            holds_key: get::<u8>(row, 6)? == 1,
            retry_count: get(row, 7)?,
            execute_at: time(row, 8)?,
            updated_at: time(row, 9)?,
            priority: Priority::from_column(get(row, 17)?),
            expires_at: optional_time(row, 18)?,
            host: optional_text(row, 10)?,
            failures: serde_json::from_str(&text(row, 11)?).unwrap_or_default(),
        },
        dedup_key: optional_text(row, 12)?,
        ordering_key: optional_text(row, 13)?,
        created_at: time(row, 14)?,
        payload_bytes: get(row, 15)?,
        preview: text(row, 16)?,
    })
}

impl Store {
    /// In the order given, leaving out rows that are gone.
    pub(crate) async fn entries(&self, ids: &[RowId]) -> Result<Vec<Entry>> {
        let Some(condition) = matching(ids.iter().copied()) else {
            return Ok(Vec::new());
        };
        let mut entries = HashMap::new();
        for row in self.query(entries_sql(&condition)).await? {
            entries.insert(RowId::read(&row)?, entry(&row)?);
        }
        Ok(ids.iter().filter_map(|id| entries.remove(id)).collect())
    }

    pub(crate) async fn message(&self, id: u64) -> Result<Option<MessageInfo>> {
        let rows = self.query(entries_sql(&format!("id = {id}"))).await?;
        let entries = rows.iter().map(entry).collect::<Result<Vec<Entry>>>()?;
        let body = self
            .query(format!("SELECT {PAYLOAD}, headers FROM mq_message WHERE id = {id} LIMIT 1"))
            .await?;
        let (Some(first), Some(body)) = (entries.first().cloned(), body.first()) else {
            return Ok(None);
        };
        Ok(Some(MessageInfo {
            id,
            topic: first.topic,
            payload: get(body, 0)?,
            headers: crate::headers::parse(Some(&text(body, 1)?)).unwrap_or_default(),
            dedup_key: first.dedup_key,
            ordering_key: first.ordering_key,
            created_at: first.created_at,
            groups: entries.into_iter().map(|entry| entry.state).collect(),
        }))
    }

    /// The ids of the messages with this deduplication key, in any topic.
    pub(crate) async fn ids_of_key(&self, key: &str) -> Result<Vec<u64>> {
        let catalog = self.catalog().await?;
        let topics: Vec<&str> = catalog.topics.keys().map(|topic| &**topic).collect();
        let mut ids = Vec::new();
        for topics in topics.chunks(1000) {
            let (topics, key) = (list(topics.iter().map(literal)), literal(key));
            let sql = format!(
                "SELECT message_id FROM mq_dedup WHERE topic IN ({topics}) AND dedup_key = {key}"
            );
            for row in self.query(sql).await? {
                ids.push(get(&row, 0)?);
            }
        }
        Ok(ids)
    }

    pub(crate) async fn last_id(&self) -> Result<u64> {
        let rows = self.query("SELECT COALESCE(MAX(id), 0) FROM mq_message".into()).await?;
        rows.first().map_or(Ok(0), |row| get(row, 0))
    }

    /// A topic's messages, as sent, with ids in `after + 1..=last`.
    pub(crate) async fn sent_between(
        &self,
        topic: &str,
        after: u64,
        last: u64,
    ) -> Result<Vec<RowId>> {
        let sql = format!(
            "SELECT id, MIN(copy) FROM mq_message FORCE INDEX (PRIMARY)
            WHERE id > {after} AND id <= {last} AND topic = {} GROUP BY id ORDER BY id",
            literal(topic)
        );
        rows::ids(&self.query(sql).await?)
    }

    /// Groups the dead letters of each lane. Lanes of one group give separate results.
    pub(crate) async fn error_groups(&self, lanes: &[Lane]) -> Result<Vec<ErrorGroup>> {
        let sample = (ERROR_SAMPLE / lanes.len().max(1)).max(LEAST_ERROR_SAMPLE);
        let mut groups = Vec::new();
        for lane in lanes {
            let sql = format!(
                "SELECT (SELECT name FROM mq_group g WHERE g.id = d.group_id), pattern, COUNT(*), MAX(id), MAX(died)
                FROM (SELECT id, group_id, {pattern} AS pattern, {died} AS died {entries} AND status = 3
                    ORDER BY lane_at DESC, id DESC LIMIT {sample}) d
                GROUP BY d.group_id, pattern",
                pattern = error_pattern(),
                died = micros("updated_at"),
                entries = lane.entries(Position::HEAD),
            );
            let rows = self.query(sql).await?;
            let capped =
                rows.iter().map(|row| get::<u64>(row, 2)).sum::<Result<u64>>()? == sample as u64;
            for row in rows {
                groups.push(ErrorGroup {
                    topic: lane.topic.to_string(),
                    group: optional_text(&row, 0)?,
                    pattern: text(&row, 1)?,
                    count: Count { value: get(&row, 2)?, capped },
                    example: get(&row, 3)?,
                    latest: time(&row, 4)?,
                });
            }
        }
        Ok(groups)
    }
}
