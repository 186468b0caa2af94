//! Asking, in one statement, when each of many lanes next has work.

use std::time::{Duration, Instant};

use sqlx::MySqlConnection;
use sqlx::mysql::MySqlRow;

use super::lane::{FINISHED, ONE_ROW, STOP_AT_END, claimable};
use super::sql::{NOW_MICROS, fetch, get, join, with_json};
use super::{Lane, Position, Result, Store};
use crate::time::Micros;

/// The first entry of each lane, in the order asked, and the database's time.
#[derive(Debug)]
pub(crate) struct Firsts {
    pub(crate) now: Micros,
    pub(crate) took: Duration,
    pub(crate) firsts: Vec<Option<Micros>>,
}

impl Store {
    /// Misses nothing, but walks over dead index entries that InnoDB has not purged yet.
    ///
    /// After the lanes comes a time for each of `topics` that has anything unfinished.
    pub(crate) async fn scan_heads(&self, lanes: &[&Lane], topics: &[&str]) -> Result<Firsts> {
        let claimable = claimable(self.instance);
        self.work.run(|conn| Box::pin(heads(conn, lanes, topics, &claimable))).await
    }

    /// Cheap however many dead entries there are, but blind to what lies before each floor.
    pub(crate) async fn scan_from(&self, lanes: &[(&Lane, Micros)]) -> Result<Firsts> {
        let claimable = claimable(self.instance);
        let probes = lanes.iter().enumerate().map(|(index, (lane, floor))| {
            format!(
                "SELECT {index}, {NOW_MICROS}, (SELECT {STOP_AT_END} lane_at + {ONE_ROW} {entries}
                AND {claimable} ORDER BY lane_at, id LIMIT 1)",
                entries = lane.entries(Position::at(*floor)),
            )
        });
        let sql = join(probes, " UNION ALL ");
        let count = lanes.len();
        self.work.run(|conn| Box::pin(read(count, fetch(conn, sql)))).await
    }
}

/// The first entry of each lane that meets `condition`.
pub(super) async fn heads(
    conn: &mut MySqlConnection,
    lanes: &[&Lane],
    topics: &[&str],
    condition: &str,
) -> Result<Firsts> {
    // Ordering by the whole prefix of the index keeps the subquery from sorting. MariaDB sorts all
    // the same if the lane is computed from two outer tables.
    let sql = format!(
        "SELECT j.n - 1, {NOW_MICROS}, IF(j.lane IS NOT NULL, (
            SELECT lane_at + {ONE_ROW} FROM mq_message m FORCE INDEX (by_lane)
            WHERE m.topic = j.topic AND m.lane = j.lane AND {condition}
            ORDER BY m.topic, m.lane, m.lane_at LIMIT 1), (
            SELECT IF(lane < {FINISHED}, lane_at + {ONE_ROW}, NULL) FROM mq_message m FORCE INDEX (by_lane)
            WHERE m.topic = j.topic ORDER BY m.topic, m.lane LIMIT 1))
        FROM JSON_TABLE(?, '$[*]' COLUMNS (
            n FOR ORDINALITY, topic VARBINARY(512) PATH '$[0]', lane INT UNSIGNED PATH '$[1][0]')) j"
    );
    let lanes = lanes.iter().map(|lane| (&*lane.topic, vec![lane.number()]));
    let asked: Vec<_> = lanes.chain(topics.iter().map(|topic| (*topic, Vec::new()))).collect();
    read(asked.len(), with_json(conn, sql, asked)).await
}

async fn read(
    count: usize,
    statement: impl Future<Output = Result<Vec<MySqlRow>>>,
) -> Result<Firsts> {
    let began = Instant::now();
    let rows = statement.await?;
    let mut found =
        Firsts { took: began.elapsed(), now: Micros::default(), firsts: vec![None; count] };
    for row in &rows {
        found.now = Micros(get(row, 1)?);
        if let Some(first) = found.firsts.get_mut(get::<u64>(row, 0)? as usize) {
            *first = get::<Option<i64>>(row, 2)?.map(Micros);
        }
    }
    Ok(found)
}
