//! The stretches of a lane that brief claims cover, which a pass jumps over or adds to.

use sqlx::mysql::MySqlRow;

use super::brief::Owner;
use super::sql::{get, list, literal};
use super::{Lane, Position, Result, Row, RowId};
use crate::time::Micros;

/// A stretch also hides what has come into it since, so a slow handler must not keep it avoided.
pub(super) const YOUNG: &str = "claimed_at > UTC_TIMESTAMP(6) - INTERVAL 200000 MICROSECOND";
/// The server tests each row against every stretch that a pass avoids.
const MOST_AVOIDED: usize = 64;

/// The brief claims on one lane.
#[derive(Debug, Default)]
pub(super) struct Stretches(Vec<Stretch>);

#[derive(Debug)]
struct Stretch {
    owner: u64,
    slot: u32,
    first: Position,
    last: Position,
}

impl Stretches {
    pub(super) const WIDTH: usize = 6;

    pub(super) fn select(lane: &Lane) -> String {
        let (topic, lane) = (literal(&*lane.topic), lane.number());
        format!(
            "SELECT owner, slot, first_at, first_id, last_at, last_id FROM mq_claim
            WHERE topic = {topic} AND lane = {lane}"
        )
    }

    pub(super) fn read(rows: &[MySqlRow]) -> Result<Self> {
        let read = |row: &MySqlRow| {
            Ok(Stretch {
                owner: get(row, 0)?,
                slot: get(row, 1)?,
                first: Position::read(row, 2, 3)?,
                last: Position::read(row, 4, 5)?,
            })
        };
        rows.iter().map(read).collect::<Result<_>>().map(Self)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Conditions that let a pass from `from` jump over them. What it misses, the scan finds later.
    /// Also returns where the first of them begins.
    pub(super) fn avoided(&self, from: Position) -> (String, Option<Micros>) {
        let ahead = self.0.iter().filter(|stretch| stretch.last >= from).take(MOST_AVOIDED);
        let first = ahead.clone().map(|stretch| stretch.first.at).min();
        let outside = ahead.map(|Stretch { first, last, .. }| {
            let ((a, a_id), (z, z_id)) = ((first.at.0, first.id), (last.at.0, last.id));
            format!(
                " AND (lane_at < {a} OR (lane_at = {a} AND id < {a_id}) OR lane_at > {z} OR (lane_at = {z} AND id > {z_id}))"
            )
        });
        (outside.collect(), first)
    }

    /// A statement that claims these locked rows, which are in the lane's order, if `guard` holds.
    pub(super) fn claim(&self, lane: &Lane, rows: &[Row], owner: Owner, guard: &str) -> String {
        // Keys are used again, so that an old snapshot cannot make the table grow.
        let is_used = |slot: &u32| {
            self.0.iter().any(|each| (each.owner, each.slot) == (owner.instance, *slot))
        };
        let slot = (0..).find(|slot| !is_used(slot)).unwrap_or_default();
        let position = |row: Option<&Row>| {
            row.map_or("0, 0".into(), |row| format!("{}, {}", row.execute_at.0, row.id.id))
        };
        let mut ids: Vec<RowId> = rows.iter().map(|row| row.id).collect();
        ids.sort_unstable();
        let runs = ids.chunk_by(|a, b| a.copy == b.copy && b.id - a.id == 1);
        format!(
            "INSERT INTO mq_claim (topic, lane, slot, token, owner, group_id, unwritten,
                first_at, first_id, last_at, last_id, least_id, most_id, ids)
            SELECT {topic}, {lane}, {slot}, {token}, {owner}, {group}, {count}, {first}, {last}, {least}, {most}, '[{runs}]'
            FROM DUAL WHERE {guard}",
            count = rows.len(),
            topic = literal(&*lane.topic),
            lane = lane.number(),
            token = owner.token,
            owner = owner.instance,
            group = owner.group.0,
            first = position(rows.first()),
            last = position(rows.last()),
            least = ids.iter().map(|row| row.id).min().unwrap_or(0),
            most = ids.iter().map(|row| row.id).max().unwrap_or(0),
            runs = list(runs.map(|run| format!("[{},{},{}]", run[0].copy, run[0].id, run.len()))),
        )
    }
}
