//! What a topic already has of the deliveries that a feed is about to store.

use std::collections::HashMap;
use std::time::SystemTime;

use sqlx::MySqlConnection;

use crate::records::Status;
use crate::store::payloads::PAYLOAD;
use crate::store::rows::{self, BY_ID};
use crate::store::sql::{NOW, execute, fetch, get, list, literal, micros, text, time};
use crate::store::state::has_status;
use crate::store::{Result, RowId, Store, Transition};

/// Keeps a statement of the longest keys within the smallest packet.
const KEYS_PER_STATEMENT: usize = 1500;

/// A message that has a deduplication key. All but the id are empty if it was deleted by hand.
#[derive(Debug)]
pub(crate) struct Received {
    pub(crate) id: u64,
    pub(crate) payload_sha256: String,
    pub(crate) headers: Option<String>,
    pub(crate) at: Option<SystemTime>,
}

impl Store {
    /// Stores a message in a transaction that it rolls back, to learn whether the database takes one.
    pub(crate) async fn try_storing(&self, topic: &str) -> Result<()> {
        let (topic, key) = (literal(topic), literal(uuid::Uuid::new_v4().to_string()));
        let sql = format!(
            "BEGIN; INSERT INTO mq_message (topic, payload) VALUES ({topic}, '');
            INSERT INTO mq_dedup (topic, dedup_key, message_id) VALUES ({topic}, {key}, 0); ROLLBACK"
        );
        self.work.execute(sql).await.map(drop)
    }

    /// The messages that have these keys. The purge leaves them until the transaction ends.
    pub(crate) async fn received(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        keys: &[&str],
    ) -> Result<HashMap<String, Received>> {
        let mut found = HashMap::new();
        for keys in keys.chunks(KEYS_PER_STATEMENT) {
            let sql = format!(
                "SELECT message_id, dedup_key FROM mq_dedup FORCE INDEX (PRIMARY)
                WHERE topic = {} AND dedup_key IN ({}) LOCK IN SHARE MODE",
                literal(topic),
                list(keys.iter().map(literal)),
            );
            let mut key_of = HashMap::new();
            for row in fetch(conn, sql).await? {
                let (id, key): (u64, _) = (get(&row, "message_id")?, text(&row, "dedup_key")?);
                let gone = Received { id, payload_sha256: String::new(), headers: None, at: None };
                found.insert(key.clone(), gone);
                key_of.insert(id, key);
            }
            if key_of.is_empty() {
                continue;
            }
            // Every group's copy has the same content, so one is read.
            let sql = format!(
                "SELECT id, SHA2({PAYLOAD}, 256) AS sha256, headers, {at} AS created_us FROM {BY_ID} WHERE id IN ({ids})
                AND copy = (SELECT MIN(c.copy) FROM mq_message c WHERE c.id = mq_message.id)",
                at = micros("created_at"),
                ids = list(key_of.keys()),
            );
            for row in fetch(conn, sql).await? {
                let id = get(&row, "id")?;
                let at = Some(time(&row, "created_us")?);
                let received = Received {
                    id,
                    payload_sha256: text(&row, "sha256")?,
                    headers: Some(text(&row, "headers")?),
                    at,
                };
                found.extend(key_of.remove(&id).map(|key| (key, received)));
            }
        }
        Ok(found)
    }

    /// Moves the message `new`, which this transaction has sent, into the rows of its stand-in, and
    /// makes those that are dead pending. Returns `false` if no group waits for the stand-in any more.
    pub(crate) async fn replace_stand_in(
        &self,
        conn: &mut MySqlConnection,
        topic: &str,
        (stand_in, stand_in_key): (u64, &str),
        (new, new_key): (u64, &str),
    ) -> Result<bool> {
        let sql = format!(
            "SELECT id, copy, {dead} AS is_dead FROM {BY_ID}
            WHERE id = {stand_in} AND {unfinished} FOR UPDATE",
            dead = has_status(&[Status::Dead]),
            unfinished = has_status(&[Status::Pending, Status::Running, Status::Dead]),
        );
        let unfinished = fetch(conn, sql).await?;
        if unfinished.is_empty() {
            return Ok(false);
        }
        let sql = format!(
            "UPDATE mq_message s FORCE INDEX (PRIMARY) JOIN mq_message n FORCE INDEX (PRIMARY)
            SET s.payload = n.payload, s.apart = n.apart, s.size = n.size, s.headers = n.headers, s.dedup_key = n.dedup_key
            WHERE s.id = {stand_in} AND n.id = {new} AND n.copy = 0;
            DELETE FROM mq_message WHERE id = {new} AND copy = 0;
            UPDATE mq_payload SET message_id = {stand_in} WHERE message_id = {new};
            UPDATE mq_dedup SET message_id = {stand_in} WHERE topic = {topic} AND dedup_key = {new_key};
            DELETE FROM mq_dedup WHERE topic = {topic} AND dedup_key = {stand_in_key}",
            topic = literal(topic),
            new_key = literal(new_key),
            stand_in_key = literal(stand_in_key),
        );
        execute(conn, sql).await?;
        let mut dead = Vec::new();
        for row in &unfinished {
            if get(row, "is_dead")? {
                dead.push(RowId::read(row)?);
            }
        }
        rows::update(conn, &Transition::Resend.sql_due(NOW), dead).await.map(|()| true)
    }
}
