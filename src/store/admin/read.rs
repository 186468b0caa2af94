//! Reading messages for people.

use std::collections::HashMap;

use sqlx::mysql::MySqlRow;

use super::columns::{is_name, name, optional_key, optional_name};
use crate::Priority;
use crate::records::{Entry, GroupState, MessageInfo, Status};
use crate::store::payloads::PAYLOAD;
use crate::store::rows::{self, matching};
use crate::store::sql::{
    get, list, literal, micros, optional_micros, optional_text, optional_time, text, time,
};
use crate::store::{Result, RowId, State, Store};

fn entries_sql(condition: &str) -> String {
    format!(
        "SELECT id, copy, topic, status, holds_key, retry_count, priority, failures, dedup_key, ordering_key, tenant,
            {created} AS created_us, {due} AS due_us, {updated} AS updated_us, {expires} AS expires_us,
            state = {blocked} AS is_blocked, callbacks_left > 0 AS callback_owed, state = {given_up} AS given_up,
            (SELECT NULLIF(name, '') FROM mq_group g WHERE g.id = group_id) AS group_name,
            EXISTS (SELECT 1 FROM mq_group g WHERE g.id = group_id AND g.removed > 0) AS group_removed,
            (SELECT host FROM mq_instance i WHERE i.id = owner AND state = {running}) AS running_on,
            IF(LENGTH(payload) > 0, LENGTH(payload), COALESCE(apart, 0)) AS payload_bytes,
            LEFT({PAYLOAD}, {preview}) AS preview
        FROM mq_message FORCE INDEX (PRIMARY) WHERE {condition} ORDER BY id, group_id",
        blocked = State::Blocked,
        running = State::Running,
        given_up = State::CallbackGivenUp,
        due = micros("execute_at"),
        updated = micros("updated_at"),
        created = micros("created_at"),
        preview = Entry::PREVIEW_BYTES,
        expires = optional_micros("expires_at"),
    )
}

fn entry(row: &MySqlRow) -> Result<Entry> {
    Ok(Entry {
        id: get(row, "id")?,
        topic: name(row, "topic")?,
        state: GroupState {
            group: optional_name(row, "group_name")?,
            group_removed: get(row, "group_removed")?,
            status: Status::from_column(get(row, "status")?),
            blocked: get(row, "is_blocked")?,
            holds_key: get(row, "holds_key")?,
            callback_owed: get(row, "callback_owed")?,
            callback_given_up: get(row, "given_up")?,
            retry_count: get(row, "retry_count")?,
            execute_at: time(row, "due_us")?,
            updated_at: time(row, "updated_us")?,
            priority: Priority::from_column(get(row, "priority")?),
            expires_at: optional_time(row, "expires_us")?,
            host: optional_text(row, "running_on")?,
            failures: serde_json::from_str(&text(row, "failures")?).unwrap_or_default(),
        },
        dedup_key: optional_key(row, "dedup_key")?,
        ordering_key: optional_key(row, "ordering_key")?,
        tenant: optional_key(row, "tenant")?,
        created_at: time(row, "created_us")?,
        payload_bytes: get(row, "payload_bytes")?,
        preview: Entry::preview(get::<Option<&[u8]>>(row, "preview")?.unwrap_or_default()),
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
        let sql =
            format!("SELECT {PAYLOAD} AS bytes, headers FROM mq_message WHERE id = {id} LIMIT 1");
        let body = self.query(sql).await?;
        let (Some(first), Some(body)) = (entries.first().cloned(), body.first()) else {
            return Ok(None);
        };
        Ok(Some(MessageInfo {
            id,
            topic: first.topic,
            payload: get(body, "bytes")?,
            headers: crate::headers::parse(Some(&text(body, "headers")?)).unwrap_or_default(),
            dedup_key: first.dedup_key,
            ordering_key: first.ordering_key,
            tenant: first.tenant,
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
            "SELECT id, MAX(copy) AS copy FROM mq_message FORCE INDEX (PRIMARY)
            WHERE id > {after} AND id <= {last} AND {} GROUP BY id ORDER BY id",
            is_name("topic", topic)
        );
        rows::ids(&self.query(sql).await?)
    }
}
