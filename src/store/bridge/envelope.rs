//! Dead letters that come from the broker.

use sqlx::MySqlConnection;

use super::TopicGroup;
use crate::records::Status;
use crate::store::rows::BY_ID;
use crate::store::sql::{execute, get};
use crate::store::{OrderingKey, Result, Store, Transition, failures};

/// Within the smallest packet limit that start-up accepts.
const PART_BYTES: usize = 512 << 10;

impl Store {
    /// Makes a message that this transaction has sent a dead letter of the group.
    ///
    /// `overflow` is a body too large to be its payload, or else empty.
    pub(crate) async fn keep_dead_letter(
        &self,
        conn: &mut MySqlConnection,
        topic_group: &TopicGroup,
        id: u64,
        reason: &str,
        properties: &[u8],
        overflow: &[u8],
    ) -> Result<()> {
        let sql = format!(
            "UPDATE {BY_ID} SET {dead}, group_id = {group} WHERE id = {id} AND copy = 0",
            dead = failures::because(Transition::end(Status::Dead, OrderingKey::Keep), reason),
            group = topic_group.id(conn).await?.0,
        );
        execute(conn, sql).await?;
        for (part, bytes) in
            (0u32..).zip([properties].into_iter().chain(overflow.chunks(PART_BYTES)))
        {
            let insert =
                sqlx::query("INSERT INTO mq_parcel (message_id, part, bytes) VALUES (?, ?, ?)");
            insert.bind(id).bind(part).bind(bytes).execute(&mut *conn).await?;
        }
        Ok(())
    }

    /// The properties and the overflow that [`keep_dead_letter`](Self::keep_dead_letter) stored.
    pub(crate) async fn envelope(&self, id: u64) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        let sql = format!("SELECT bytes FROM mq_parcel WHERE message_id = {id} ORDER BY part");
        let rows = self.query(sql).await?;
        let parts = rows.iter().map(|row| get(row, 0)).collect::<Result<Vec<&[u8]>>>()?;
        Ok(parts.split_first().map(|(properties, body)| (properties.to_vec(), body.concat())))
    }
}
