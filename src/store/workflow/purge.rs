//! Deleting a run's steps and signals in the transaction that purges its message and frees its key.

use sqlx::MySqlConnection;

use super::RUNS;
use crate::chunks::fitting;
use crate::store::sql::{NOW, execute, fetch, get, id_table, list, literal};
use crate::store::{GroupId, Result};

const MOST_STEPS: usize = 50_000;
/// How long a signal waits for a run that is never started.
const UNCLAIMED_DAYS: u32 = 30;

/// Deletes what is stored for the runs among these locked messages. Returns those that have to stay for
/// now, because the transaction is large enough.
pub(crate) async fn release(
    conn: &mut MySqlConnection,
    topic: &str,
    group: GroupId,
    ids: Vec<u64>,
) -> Result<Vec<u64>> {
    let Some(workflow) = topic.strip_prefix(RUNS).filter(|_| !ids.is_empty()) else {
        return Ok(Vec::new());
    };
    let (workflow, topic) = (literal(workflow), literal(topic));
    let sql = format!(
        "SELECT j.id, (SELECT COUNT(*) FROM mq_step s WHERE s.run_id = j.id)
                + (SELECT COUNT(*) FROM mq_fan_out f WHERE f.run_id = j.id) AS steps,
            (SELECT d.dedup_key FROM mq_message m FORCE INDEX (PRIMARY) STRAIGHT_JOIN mq_dedup d
                ON d.topic = m.topic AND d.dedup_key = m.dedup_key AND d.message_id = m.id
            WHERE m.id = j.id LIMIT 1) AS run_key
        FROM {ids} WHERE EXISTS (SELECT 1 FROM mq_group g WHERE g.id = {group} AND g.name = {name})",
        ids = id_table(ids),
        group = group.0,
        name = literal(crate::DEFAULT_GROUP),
    );
    let mut runs: Vec<(u64, u64, Option<Vec<u8>>)> = Vec::new();
    for row in fetch(conn, sql).await? {
        runs.push((get(&row, "id")?, get(&row, "steps")?, get(&row, "run_key")?));
    }
    let kept = runs.split_off(fitting(runs.iter().map(|run| run.1 as usize), MOST_STEPS));

    let unclaimed = format!(
        "SELECT run_key FROM mq_signal s FORCE INDEX (by_age)
        WHERE workflow = {workflow} AND created_at < {NOW} - INTERVAL {UNCLAIMED_DAYS} DAY
        AND NOT EXISTS (SELECT 1 FROM mq_dedup d WHERE d.topic = {topic} AND d.dedup_key = s.run_key)
        LIMIT 500"
    );
    let ours = list(runs.iter().flat_map(|run| &run.2).map(literal).chain(["NULL".into()]));
    let mut keys = Vec::new();
    for row in fetch(conn, unclaimed).await? {
        keys.push(literal(get::<&[u8]>(&row, "run_key")?));
    }
    let ids = id_table(runs.iter().map(|run| run.0));
    let sql = format!(
        "DELETE s FROM {ids} STRAIGHT_JOIN mq_step s FORCE INDEX (PRIMARY) ON s.run_id = j.id;
        DELETE f FROM {ids} STRAIGHT_JOIN mq_fan_out f FORCE INDEX (PRIMARY) ON f.run_id = j.id;
        DELETE s FROM (mq_signal s FORCE INDEX (PRIMARY)) WHERE workflow = {workflow} AND run_key IN ({ours});
        DELETE s FROM (mq_signal s FORCE INDEX (PRIMARY)) WHERE workflow = {workflow} AND run_key IN ({old})
            AND created_at < {NOW} - INTERVAL {UNCLAIMED_DAYS} DAY",
        old = list(keys.into_iter().chain(["NULL".into()])),
    );
    execute(conn, sql).await?;
    Ok(kept.into_iter().map(|run| run.0).collect())
}
