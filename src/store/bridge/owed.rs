//! The receipts that this database owes to the senders of its messages.
//!
//! A row is written with its message and stays until the sender is told that it is done. So it does
//! not matter how the message ends, or which process ends it.

use std::collections::HashSet;
use std::time::SystemTime;

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::TopicGroup;
use crate::records::Status;
use crate::store::failures::LAST_ERROR;
use crate::store::sql::{Hex, execute, fetch, get, list, literal, micros, text, time};
use crate::store::{Error, GroupId, Result, Store};

const PAGE: usize = 500;

/// A delivery's request for a receipt.
#[derive(Debug)]
pub(crate) struct ReceiptRequest {
    pub(crate) id: u64,
    pub(crate) duplicate: bool,
    pub(crate) receipt_id: String,
    pub(crate) reply_to: String,
    pub(crate) resend: u32,
}

/// A row of `mq_receipt`, with the state of its message.
#[derive(Debug)]
pub(crate) struct OwedReceipt {
    pub(crate) id: u64,
    key: String,
    pub(crate) receipt_id: String,
    pub(crate) reply_to: String,
    topic: String,
    pub(crate) resend: u32,
    /// A manual resend has arrived, and has not had its effect.
    pub(crate) resent: bool,
    told_dead: bool,
    pub(crate) group: String,
    pub(crate) message_topic: String,
    /// `None` if the message is gone.
    pub(crate) status: Option<Status>,
    pub(crate) at: SystemTime,
    pub(crate) reason: String,
}

impl OwedReceipt {
    fn read(row: &MySqlRow) -> Result<Self> {
        let status = get::<Option<u8>>(row, "status")?;
        Ok(Self {
            id: get(row, "message_id")?,
            key: key(row)?,
            receipt_id: text(row, "receipt_id")?,
            reply_to: text(row, "reply_to")?,
            topic: text(row, "topic")?,
            resend: get(row, "resend")?,
            resent: get(row, "resent")?,
            told_dead: get(row, "told_dead")?,
            group: text(row, "group_name")?,
            status: status.and_then(|status| Status::ALL.get(usize::from(status)).copied()),
            at: time(row, "updated_us")?,
            reason: text(row, "reason")?,
            message_topic: text(row, "message_topic")?,
        })
    }

    /// There is something to tell the sender, or nothing left to wait for.
    pub(crate) fn is_ripe(&self) -> bool {
        match self.status {
            None | Some(Status::Done) => true,
            Some(Status::Dead | Status::Closed) => !self.told_dead && !self.resent,
            Some(Status::Pending | Status::Running) => false,
        }
    }
}

/// `rest` follows `FROM mq_receipt`.
async fn read(conn: &mut MySqlConnection, rest: &str) -> Result<Vec<OwedReceipt>> {
    let sql = format!(
        "SELECT r.message_id, r.group_id, r.receipt_id, r.reply_to, r.topic, r.resend, r.told_dead,
            r.resend > r.revived AS resent, m.status, {at} AS updated_us,
            IF(m.status > 2 AND r.told_dead = 0, LEFT({LAST_ERROR}, 2000), NULL) AS reason,
            (SELECT name FROM mq_group g WHERE g.id = r.group_id) AS group_name,
            (SELECT topic FROM mq_group g WHERE g.id = r.group_id) AS message_topic
        FROM (SELECT * FROM mq_receipt {rest}) r LEFT JOIN mq_message m FORCE INDEX (PRIMARY)
            ON m.id = r.message_id AND m.group_id IN (r.group_id, 0)
        ORDER BY r.message_id",
        at = micros("m.updated_at"),
    );
    fetch(conn, sql).await?.iter().map(OwedReceipt::read).collect()
}

/// The primary key of a row of `mq_receipt`, as a JSON array.
fn key(row: &MySqlRow) -> Result<String> {
    let (id, group, receipt_id): (u64, u32, &[u8]) =
        (get(row, "message_id")?, get(row, "group_id")?, get(row, "receipt_id")?);
    Ok(format!("[{id},{group},\"{}\"]", Hex(receipt_id)))
}

/// These rows as `r`. Each is looked up by its key, so that no other row is waited for.
fn listed<'a>(rows: impl IntoIterator<Item = &'a OwedReceipt>) -> String {
    format!(
        "JSON_TABLE('[{}]', '$[*]' COLUMNS (id BIGINT UNSIGNED PATH '$[0]',
            grp INT UNSIGNED PATH '$[1]', hex VARBINARY(512) PATH '$[2]')) j
        STRAIGHT_JOIN mq_receipt r FORCE INDEX (PRIMARY)
            ON r.message_id = j.id AND r.group_id = j.grp AND r.receipt_id = UNHEX(j.hex)",
        list(rows.into_iter().map(|row| &row.key)),
    )
}

impl Store {
    /// The group that reports on a feed's messages, or `None` if an operator has removed it.
    ///
    /// It fails while the group has no row, as after a restore, or its receipts would never be sent.
    pub(crate) async fn reporting_group(
        &self,
        conn: &mut MySqlConnection,
        TopicGroup { topic, group }: &TopicGroup,
    ) -> Result<Option<GroupId>> {
        let sql = format!(
            "SELECT id, removed = 0 AS is_live FROM mq_group WHERE topic = {} AND name = {} ORDER BY removed LIMIT 1",
            literal(topic),
            literal(group),
        );
        let row = fetch(conn, sql).await?.pop().ok_or_else(|| {
            Error::unexpected(format!("group {group:?} is not registered: subscribe or declare it"))
        })?;
        Ok(get::<bool>(&row, "is_live")?.then_some(GroupId(get(&row, "id")?)))
    }

    /// Records the requests in the transaction that stores their messages. `topic` carries the receipts.
    pub(crate) async fn owe_receipts(
        &self,
        conn: &mut MySqlConnection,
        group: GroupId,
        topic: &str,
        mut requests: Vec<ReceiptRequest>,
    ) -> Result<()> {
        requests.sort_by_key(|request| request.id);
        let row = |request: &ReceiptRequest| {
            let ReceiptRequest { id, resend, .. } = request;
            let revived = if request.duplicate { 0 } else { *resend };
            let names = [&request.receipt_id, &request.reply_to, topic].map(literal).join(", ");
            format!("({id}, {}, {names}, {resend}, {revived})", group.0)
        };
        for requests in requests.chunks(PAGE) {
            let sql = format!(
                "{}INSERT INTO mq_receipt (message_id, group_id, receipt_id, reply_to, topic, resend, revived)
                VALUES {} ON DUPLICATE KEY UPDATE told_dead = 0, reply_to = VALUES(reply_to),
                    resend = GREATEST(resend, VALUES(resend))",
                self.server.past_snapshot(),
                list(requests.iter().map(row)),
            );
            execute(conn, sql).await?;
        }
        Ok(())
    }

    /// The oldest rows of which nothing has been told, which are the likeliest to ripen next.
    pub(crate) async fn oldest_owed(&self) -> Result<Vec<OwedReceipt>> {
        let rest =
            format!("FORCE INDEX (by_told) WHERE told_dead = 0 ORDER BY message_id LIMIT {PAGE}");
        self.work.run(|conn| Box::pin(read(conn, &rest))).await
    }

    /// One page of all rows, and the message id at which the next begins: 0 after the last.
    pub(crate) async fn owed_from(&self, first: u64) -> Result<(Vec<OwedReceipt>, u64)> {
        let rest = format!(
            "FORCE INDEX (PRIMARY) WHERE message_id >= {first} ORDER BY message_id LIMIT {PAGE}"
        );
        let page = self.work.run(|conn| Box::pin(read(conn, &rest))).await?;
        let last = page.last().filter(|_| page.len() >= PAGE);
        let next = last.map_or(0, |last| last.id.max(first.saturating_add(1)));
        Ok((page, next))
    }

    /// The resend that `owed` shows has had its effect.
    pub(crate) async fn mark_revived(&self, owed: &OwedReceipt) -> Result<()> {
        let sql = format!(
            "UPDATE {} SET r.revived = GREATEST(r.revived, {})",
            listed([owed]),
            owed.resend
        );
        self.work.execute(sql).await.map(drop)
    }

    /// Turns those of the rows that are still ripe into messages, each once. Returns how many were.
    pub(crate) async fn queue_receipts(
        &self,
        rows: &[OwedReceipt],
        write: impl Fn(&OwedReceipt) -> Vec<u8> + Send,
    ) -> Result<usize> {
        let work = self.work.run(|conn| {
            Box::pin(async move {
                let sql = format!(
                    "BEGIN; SELECT message_id, group_id, receipt_id FROM mq_receipt FORCE INDEX (PRIMARY)
                    WHERE message_id IN ({}) FOR UPDATE SKIP LOCKED",
                    list(rows.iter().map(|row| row.id)),
                );
                let locked = fetch(conn, sql).await?;
                let locked = locked.iter().map(key).collect::<Result<HashSet<_>>>()?;
                // Read anew under the lock, since a resend may have revived a message meanwhile.
                let ids = list(rows.iter().map(|row| row.id));
                let mut ripe = read(conn, &format!("FORCE INDEX (PRIMARY) WHERE message_id IN ({ids})")).await?;
                ripe.retain(|row| row.is_ripe() && locked.contains(&row.key));

                let receipts: Vec<_> = ripe.iter().map(|row| (row.topic.clone(), write(row))).collect();
                self.post(conn, &receipts).await?;
                let (over, dead): (Vec<&OwedReceipt>, Vec<&OwedReceipt>) =
                    ripe.iter().partition(|row| matches!(row.status, None | Some(Status::Done)));
                let (over, dead) = (listed(over), listed(dead));
                let sql = format!("DELETE r FROM {over}; UPDATE {dead} SET r.told_dead = 1; COMMIT");
                execute(conn, sql).await.map(|_| ripe.len())
            })
        });
        work.await
    }
}
