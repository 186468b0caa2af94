//! Counting the messages in lanes.

use std::time::Duration;

use super::columns::in_lane;
use crate::records::{Count, Status};
use crate::store::failures::CALLBACK_GIVEN_UP;
use crate::store::sql::{NOW_MICROS, get, join, micros};
use crate::store::{GroupId, Kind, Lane, Result, Store};
use crate::time::Micros;

/// The index entries, and the whole rows, that one call reads. The lanes share them.
const ENTRIES: usize = 200_000;
const ROWS: usize = 10_000;

#[derive(Debug)]
pub(crate) struct LaneStats {
    pub(crate) lane: Lane,
    /// All of the lane, unless it is sorted by due time.
    pub(crate) due: Count,
    pub(crate) not_due: Count,
    /// Dead letters whose callback was given up, among the latest that were counted.
    pub(crate) given_up: Count,
    /// Its first rows by group and status. Where the index cannot tell those, all that were counted.
    pub(crate) head: Vec<Share>,
}

#[derive(Debug)]
pub(crate) struct Share {
    pub(crate) group: GroupId,
    pub(crate) status: Status,
    pub(crate) rows: u64,
    /// The age of the oldest of them that is unfinished and due.
    pub(crate) oldest: Option<Duration>,
}

impl Store {
    pub(crate) async fn lane_stats(&self, lanes: Vec<Lane>) -> Result<Vec<LaneStats>> {
        let share = |total: usize| total / lanes.len().max(1);
        let (cap, window) = (share(ENTRIES).clamp(1000, 100_000), share(ROWS).clamp(100, 2000));
        let count = |value| Count { value, capped: value == cap as u64 };
        let mut all = Vec::new();
        for lanes in lanes.chunks(100) {
            let mut stats = Vec::from_iter(lanes.iter().map(|lane| LaneStats {
                lane: lane.clone(),
                due: Count::default(),
                not_due: Count::default(),
                given_up: Count::default(),
                head: Vec::new(),
            }));
            let sizes = lanes.iter().enumerate().map(|(index, lane)| size(index, lane, cap));
            for row in self.query(join(sizes, " UNION ALL ")).await? {
                if let Some(stats) = stats.get_mut(get::<u64>(&row, 0)? as usize) {
                    (stats.due, stats.not_due) = (count(get(&row, 1)?), count(get(&row, 2)?));
                    stats.given_up = Count { value: get(&row, 3)?, ..stats.due };
                }
            }
            let heads = lanes.iter().enumerate().map(|(index, lane)| match lane.kind {
                Kind::Dead | Kind::Callback => head(index, lane, 0),
                Kind::Unsorted | Kind::Running | Kind::Handover => head(index, lane, cap),
                _ => head(index, lane, window),
            });
            for row in self.query(join(heads, " UNION ALL ")).await? {
                let Some(stats) = stats.get_mut(get::<u64>(&row, 0)? as usize) else { continue };
                let (now, since) =
                    (Micros(get(&row, 4)?), get::<Option<i64>>(&row, 5)?.map(Micros));
                stats.head.push(Share {
                    group: GroupId(get(&row, 1)?),
                    status: Status::from_column(get(&row, 2)?),
                    rows: get(&row, 3)?,
                    oldest: since.filter(|since| *since <= now).map(|since| now.since(since)),
                });
            }
            all.append(&mut stats);
        }
        Ok(all)
    }
}

fn entries(lane: &Lane) -> String {
    format!("FROM mq_message FORCE INDEX (by_lane) WHERE {}", in_lane(lane))
}

fn size(index: usize, lane: &Lane, cap: usize) -> String {
    let count = |condition: &str| {
        format!("(SELECT COUNT(*) FROM (SELECT 1 {} AND {condition} LIMIT {cap}) c)", entries(lane))
    };
    match lane.kind {
        Kind::New | Kind::Ready | Kind::Suspect => {
            let [due, not_due] = ["<=", ">"].map(|is| count(&format!("lane_at {is} {NOW_MICROS}")));
            format!("SELECT {index}, {due}, {not_due}, 0")
        }
        Kind::Dead => format!(
            "SELECT {index}, COUNT(*), 0, COUNT(IF(given_up, 1, NULL)) FROM (
                SELECT {CALLBACK_GIVEN_UP} AS given_up {} ORDER BY lane_at DESC, id DESC LIMIT {cap}) c",
            entries(lane)
        ),
        _ => format!("SELECT {index}, {}, 0, 0", count("TRUE")),
    }
}

fn head(index: usize, lane: &Lane, rows: usize) -> String {
    format!(
        "SELECT {index}, group_id, status, COUNT(*), {NOW_MICROS}, MIN(IF(status < 2, since, NULL))
        FROM (SELECT status, group_id, {since} AS since {entries} ORDER BY lane_at, id LIMIT {rows}) head
        GROUP BY group_id, status",
        since = micros("IF(retry_count > 0, created_at, GREATEST(created_at, execute_at))"),
        entries = entries(lane),
    )
}
