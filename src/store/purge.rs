//! Deleting done and closed messages that are past their retention.

use std::collections::HashSet;
use std::time::Duration;

use sqlx::MySqlConnection;

use super::rows::BY_ID;
use super::sql::{execute, fetch, fetch_ids, get, list, text, with_json};
use super::take::take_finished;
use super::{
    GroupId, Kind, Lane, Position, Result, RowId, Store, Window, dedup, payloads, pins, scan,
};
use crate::time::Micros;

/// A lane with rows to delete.
#[derive(Debug)]
pub(crate) struct Purgeable {
    lane: Lane,
    from: Position,
    cutoff: Micros,
}

struct Finished {
    id: RowId,
    dedup_key: Option<Vec<u8>>,
    /// Its payload is stored apart.
    apart: bool,
}

impl Store {
    pub(crate) async fn purgeable(&self) -> Result<Vec<Purgeable>> {
        // Messages that ended before they had a group stay as long as any group keeps its own.
        let sql = "SELECT topic, id, retention_ms FROM mq_group
            UNION ALL SELECT topic, 0, MAX(retention_ms) FROM mq_group GROUP BY topic";
        let mut lanes = Vec::new();
        for row in self.work.run(|conn| Box::pin(fetch(conn, sql))).await? {
            let (topic, group) = (text(&row, 0)?.into(), GroupId(get(&row, 1)?));
            let retention = Duration::from_millis(get(&row, 2)?);
            lanes.extend(
                [Kind::Done, Kind::Closed].map(|kind| (Lane::new(&topic, group, kind), retention)),
            );
        }
        let mut purgeable = Vec::new();
        for lanes in lanes.chunks(2000) {
            let asked: Vec<&Lane> = lanes.iter().map(|(lane, _)| lane).collect();
            let found =
                self.work.run(|conn| Box::pin(scan::heads(conn, &asked, &[], "TRUE"))).await?;
            for ((lane, retention), first) in lanes.iter().zip(found.firsts) {
                let cutoff = found.now.minus(*retention);
                if let Some(first) = first.filter(|first| *first <= cutoff) {
                    purgeable.push(Purgeable {
                        lane: lane.clone(),
                        from: Position::at(first),
                        cutoff,
                    });
                }
            }
        }
        Ok(purgeable)
    }

    /// Deletes one batch in a transaction of its own. Returns what is left of the lane.
    pub(crate) async fn purge(
        &self,
        purgeable: Purgeable,
        rows: usize,
        bytes: usize,
    ) -> Result<Option<Purgeable>> {
        let Purgeable { lane, from, cutoff } = &purgeable;
        let window = Window { from: *from, rows, bytes, crowded: false };
        let more = self.work.run(|conn| Box::pin(purge(conn, lane, window, *cutoff)));
        Ok(more.await?.map(|from| Purgeable { from, ..purgeable }))
    }
}

async fn purge(
    conn: &mut MySqlConnection,
    lane: &Lane,
    window: Window,
    cutoff: Micros,
) -> Result<Option<Position>> {
    execute(conn, "BEGIN").await?;
    let (columns, purgeable) = ("dedup_key, apart IS NOT NULL", format!("lane_at <= {}", cutoff.0));
    let (found, progress) = take_finished(conn, lane, window, columns, &purgeable).await?;
    let mut rows = Vec::new();
    for row in &found {
        let apart = get::<u8>(row, 3)? == 1;
        rows.push(Finished { id: RowId::read(row)?, dedup_key: get(row, 2)?, apart });
    }

    let keys = rows.iter().filter_map(|row| row.dedup_key.as_deref());
    let (mut keys, busy) = dedup::lock(conn, &lane.topic, keys.collect()).await?;
    rows.retain(|row| !busy.contains(&row.id.id));
    let mut large: Vec<u64> = rows.iter().filter(|row| row.apart).map(|row| row.id.id).collect();
    let busy = payloads::lock(conn, &large).await?;
    rows.retain(|row| !busy.contains(&row.id.id));
    let pinned = pins::release(conn, lane, rows.iter().map(|row| row.id.id).collect()).await?;
    rows.retain(|row| !pinned.contains(&row.id.id));
    if !rows.is_empty() {
        // This form looks up each row by its key on both servers. `id IN` can wait for a sender.
        let sql = "DELETE m FROM JSON_TABLE(?, '$[*]' COLUMNS (
                id BIGINT UNSIGNED PATH '$[0]', copy INT UNSIGNED PATH '$[1]')) j
            STRAIGHT_JOIN mq_message m FORCE INDEX (PRIMARY) ON m.id = j.id AND m.copy = j.copy";
        let ids: Vec<_> = rows.iter().map(|row| (row.id.id, row.id.copy)).collect();
        with_json(conn, sql, ids).await?;
    }
    // A key and a payload go with the last copy of their message.
    let used =
        still_there(conn, keys.iter().map(|(id, _)| *id).chain(large.clone()).collect()).await?;
    keys.retain(|(id, _)| !used.contains(id));
    large.retain(|id| !used.contains(id));
    dedup::delete(conn, &lane.topic, keys).await?;
    payloads::delete(conn, &large).await?;
    execute(conn, "COMMIT").await?;
    Ok(progress.more)
}

/// A statement of its own, because inside a DELETE this read would take locks.
async fn still_there(conn: &mut MySqlConnection, ids: Vec<u64>) -> Result<HashSet<u64>> {
    if ids.is_empty() {
        return Ok(HashSet::new());
    }
    fetch_ids(conn, format!("SELECT id FROM {BY_ID} WHERE id IN ({})", list(ids))).await
}
