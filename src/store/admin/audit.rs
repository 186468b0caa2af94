//! The audit log. An entry commits with the change that it tells of.

use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use crate::records::{AuditEntry, By};
use crate::store::sql::{execute, get, micros, string, text, time};
use crate::store::{Result, Store};

/// One change, which may take many transactions.
#[derive(Clone, Debug)]
pub(crate) struct Audit {
    pub(super) by: By,
    action: &'static str,
    target: String,
    /// Its entry, once that is committed.
    pub(in crate::store) id: Option<u64>,
}

impl Audit {
    pub(crate) fn new(by: &By, action: &'static str, target: String) -> Self {
        Self { by: by.clone(), action, target, id: None }
    }

    /// The statement that adds to an entry's count.
    pub(in crate::store) fn count_sql(id: u64, messages: usize) -> String {
        format!("UPDATE mq_audit SET messages = messages + {messages} WHERE id = {id}")
    }

    /// Writes the entry or adds to its count, and commits the open transaction. Returns its id.
    pub(in crate::store) async fn commit(
        &self,
        conn: &mut MySqlConnection,
        messages: usize,
    ) -> Result<u64> {
        if let Some(id) = self.id {
            let add = Self::count_sql(id, messages);
            execute(conn, format!("{add}; COMMIT")).await?;
            return Ok(id);
        }
        let id = self.insert(conn, messages).await?;
        execute(conn, "COMMIT").await.map(|_| id)
    }

    /// Writes the entry, and returns its id.
    pub(in crate::store) async fn insert(
        &self,
        conn: &mut MySqlConnection,
        messages: usize,
    ) -> Result<u64> {
        let values = [&self.by.who, &self.by.why, self.action, &self.target].map(string).join(", ");
        let sql = format!(
            "INSERT INTO mq_audit (who, why, action, target, messages) VALUES ({values}, {messages})"
        );
        Ok(conn.execute(AssertSqlSafe(sql)).await?.last_insert_id())
    }
}

impl Store {
    pub(crate) async fn audit_log(&self, before: u64, limit: usize) -> Result<Vec<AuditEntry>> {
        let sql = format!(
            "SELECT id, {at} AS created_us, who, why, action, target, messages FROM mq_audit
            WHERE id < {before} ORDER BY id DESC LIMIT {limit}",
            at = micros("created_at"),
        );
        let read = |row| {
            Ok(AuditEntry {
                id: get(row, "id")?,
                at: time(row, "created_us")?,
                who: text(row, "who")?,
                why: text(row, "why")?,
                action: text(row, "action")?,
                target: text(row, "target")?,
                messages: get(row, "messages")?,
            })
        };
        self.query(sql).await?.iter().map(read).collect()
    }
}
