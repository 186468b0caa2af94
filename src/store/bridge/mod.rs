//! The statements behind the RabbitMQ bridge.

mod envelope;
mod feed;
mod forwarded;
mod outcomes;
mod owed;
mod receipts;
mod received;
mod resend;
mod status;

pub(crate) use feed::{ActiveFeed, FeedRow, FeedWrites};
pub(crate) use forwarded::{ForwardPlan, Forwarded, State};
pub(crate) use outcomes::{IncomingReceipt, JourneyId};
pub(crate) use owed::{OwedReceipt, ReceiptRequest};
pub(crate) use received::Received;

use sqlx::MySqlConnection;

use super::sql::{execute, fetch, list, literal, text};
use super::{GroupId, Store, groups};
use crate::chunks::split;
use crate::store::Result;

/// One group of one topic, by name, because a group that is removed and made anew has a new id.
#[derive(Clone, Debug)]
pub(crate) struct TopicGroup {
    pub(crate) topic: String,
    pub(crate) group: String,
}

impl TopicGroup {
    /// [`GroupId::NONE`] if the group has been removed, or is not registered.
    async fn id(&self, conn: &mut MySqlConnection) -> Result<GroupId> {
        let groups = groups::of_topic(conn, &self.topic).await?;
        let ours = groups.iter().find(|group| group.name == self.group);
        Ok(ours.map_or(GroupId::NONE, |group| group.id))
    }
}

impl Store {
    /// The name by which others know this database. Its own name would not do: two servers can each
    /// have an `app`, and one that is made anew hands out its ids again.
    ///
    /// Ask each time, because the tables can be replaced under a running process.
    pub(crate) async fn origin(&self) -> Result<String> {
        const READ: &str = "SELECT name FROM mq_origin WHERE id = 1";
        let work = self.work.insist(|conn| {
            Box::pin(async move {
                let mut rows = fetch(conn, READ).await?;
                if rows.is_empty() {
                    let sql = format!(
                        "INSERT IGNORE INTO mq_origin (id, name) VALUES (1, CONCAT(DATABASE(), '-{:016x}')); {READ}",
                        uuid::Uuid::new_v4().as_u64_pair().1,
                    );
                    rows = fetch(conn, sql).await?;
                }
                text(rows.first().ok_or(sqlx::Error::RowNotFound)?, 0)
            })
        });
        work.await
    }

    /// Runs statements that each end in a semicolon, in as few packets as they fit in.
    async fn execute_all(&self, conn: &mut MySqlConnection, statements: Vec<String>) -> Result<()> {
        for part in
            split(&statements, String::len, self.server.batch_bytes(), |count| count.min(100))
        {
            execute(conn, statements[part].concat() + "DO 0").await?;
        }
        Ok(())
    }

    /// Sends each payload to its topic, inside one of our own transactions.
    pub(crate) async fn post(
        &self,
        conn: &mut MySqlConnection,
        messages: &[(String, Vec<u8>)],
    ) -> Result<()> {
        let size = |(_, payload): &(String, Vec<u8>)| 2 * payload.len() + 300;
        for part in split(messages, size, self.server.batch_bytes(), |count| count) {
            let row =
                |(topic, payload): &(_, _)| format!("({}, {})", literal(topic), literal(payload));
            let rows = list(messages[part].iter().map(row));
            execute(conn, format!("INSERT INTO mq_message (topic, payload) VALUES {rows}")).await?;
        }
        Ok(())
    }
}
