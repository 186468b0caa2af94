//! The purge's part in the RabbitMQ bridge's tables.
//!
//! It is in every build, because any process may purge what another forwards.

use std::collections::HashSet;

use sqlx::MySqlConnection;

use crate::records::Status;
use crate::store::sql::{execute, fetch_and_last, fetch_ids, id_table, list};
use crate::store::{GroupId, Result};

/// Returns the messages that must stay: one whose journey is open can still be resent, and one that
/// owes a receipt has yet to be looked at. Deletes what the bridge keeps for the others.
pub(crate) async fn release(
    conn: &mut MySqlConnection,
    GroupId(group): GroupId,
    status: Status,
    ids: Vec<u64>,
) -> Result<HashSet<u64>> {
    let in_use = "SELECT EXISTS (SELECT 1 FROM mq_journey) OR EXISTS (SELECT 1 FROM mq_receipt)
        OR EXISTS (SELECT 1 FROM mq_parcel)";
    if ids.is_empty() || fetch_and_last::<u8>(conn, in_use).await?.1 == 0 {
        return Ok(HashSet::new());
    }
    let done = status == Status::Done;
    let ours = format!(
        "FORCE INDEX (PRIMARY) WHERE message_id IN ({}) AND group_id = {group}
        AND EXISTS (SELECT 1 FROM mq_group WHERE id = {group} AND removed = 0)",
        list(&ids),
    );
    // Locked first, because another consumer's receipt can still make a consumed journey dead.
    let journeys = format!(
        "SELECT message_id FROM mq_journey FORCE INDEX (PRIMARY) WHERE message_id IN ({}) AND group_id = {group}",
        list(&ids)
    );
    let locked = fetch_ids(conn, format!("{journeys} FOR UPDATE SKIP LOCKED")).await?;
    let busy = &fetch_ids(conn, journeys).await? - &locked;
    let sql = format!(
        "SELECT message_id FROM mq_journey {ours} AND {done} AND state IN (0, 1, 3)
        UNION ALL SELECT message_id FROM mq_receipt {ours} AND (told_dead = 0 OR {done})"
    );
    let needed = &fetch_ids(conn, sql).await? | &busy;

    let free = id_table(ids.iter().filter(|id| !needed.contains(id))) + " STRAIGHT_JOIN";
    let by_id = "t FORCE INDEX (PRIMARY) ON t.message_id = j.id";
    let sql = format!(
        "DELETE t FROM {free} mq_journey {by_id} AND t.group_id = {group};
        DELETE t FROM {free} mq_receipt {by_id} AND t.group_id = {group};
        DELETE t FROM {free} mq_parcel {by_id}"
    );
    execute(conn, sql).await.map(|_| needed)
}
