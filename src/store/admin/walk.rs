//! Going through the messages that match a filter, newest first, a bounded step at a time.

use super::Catalog;
use super::columns::error_pattern;
use crate::records::{Cursor, Filter};
use crate::store::sql::{datetime, get, join, list, literal};
use crate::store::{Lane, Result, RowId, Store};
use crate::time::Micros;

/// The most index entries that one step reads, unless it is asked for more matches than that allows.
const STEP_ROWS: usize = 20_000;
/// Each lane gives a whole stride, so this bounds the memory when many are deep.
const ROWS_PER_STATEMENT: usize = 100_000;
const LANES_PER_STATEMENT: usize = 200;

#[derive(Debug)]
pub(crate) struct Walk {
    /// `None` goes by id, since the filter names nothing that the index has.
    lanes: Option<Vec<Lane>>,
    id: Option<u64>,
    /// The whole filter, for a row of `mq_message`.
    pub(super) condition: String,
    pub(crate) cursor: Option<Cursor>,
    pub(crate) finished: bool,
    /// Grows while matches are rare.
    stride: usize,
}

impl Store {
    pub(crate) async fn walk(&self, filter: &Filter, cursor: Option<Cursor>) -> Result<Walk> {
        let catalog = self.catalog().await?;
        let indexed = filter.topic.is_some() || filter.group.is_some() || filter.status.is_some();
        let lanes = match indexed && filter.id.is_none() {
            true => Some(self.occupied(catalog.lanes(filter)).await?),
            false => None,
        };
        let condition = condition(&catalog, filter);
        Ok(Walk { lanes, id: filter.id, condition, cursor, finished: false, stride: 0 })
    }

    /// Returns up to `wanted` more matches, and perhaps none.
    pub(crate) async fn step(&self, walk: &mut Walk, wanted: usize) -> Result<Vec<RowId>> {
        let sources = walk.lanes.as_ref().map_or(1, Vec::len).max(1);
        walk.stride = walk.stride.min(STEP_ROWS / sources).max(wanted + 1);
        let (stride, condition) = (walk.stride, &walk.condition);
        let Cursor { at, id, copy } =
            walk.cursor.unwrap_or(Cursor { at: i64::MAX, id: u64::MAX, copy: u32::MAX });
        let before = format!("(id < {id} OR (id = {id} AND copy < {copy}))");

        let statements = match &walk.lanes {
            None => vec![format!(
                "SELECT id, copy, 0, {condition} FROM mq_message FORCE INDEX (PRIMARY)
                WHERE {before} AND {only} ORDER BY id DESC, copy DESC LIMIT {stride}",
                only = walk.id.map_or("TRUE".into(), |id| format!("id = {id}")),
            )],
            Some(lanes) => {
                // The index ends in `copy` too, but naming it would make MySQL sort the whole lane.
                let newest = |lane: &Lane| {
                    format!(
                        "(SELECT id, copy, lane_at, {condition} FROM mq_message FORCE INDEX (by_lane)
                        WHERE topic = {topic} AND lane = {number} AND (lane_at < {at} OR (lane_at = {at} AND {before}))
                        ORDER BY lane_at DESC, id DESC LIMIT {stride})",
                        topic = literal(&*lane.topic),
                        number = lane.number(),
                    )
                };
                let at_once = (ROWS_PER_STATEMENT / stride).clamp(1, LANES_PER_STATEMENT);
                let union = |lanes: &[Lane]| join(lanes.iter().map(newest), " UNION ALL ");
                lanes.chunks(at_once).map(union).collect()
            }
        };
        let mut seen = Vec::new();
        for sql in statements {
            for row in self.query(sql).await? {
                let RowId { id, copy } = RowId::read(&row)?;
                seen.push((
                    Cursor { at: get(&row, 2)?, id, copy },
                    get::<Option<u8>>(&row, 3)? == Some(1),
                ));
            }
            seen.sort_unstable_by_key(|(place, _)| std::cmp::Reverse(*place));
            seen.truncate(stride);
        }

        walk.finished = seen.len() < stride;
        let mut matches = Vec::new();
        for (place, is_match) in seen {
            if is_match && matches.len() == wanted {
                walk.finished = false;
                break;
            }
            walk.cursor = Some(place);
            matches.extend(is_match.then_some(RowId { id: place.id, copy: place.copy }));
        }
        if matches.len() < wanted {
            walk.stride *= 4;
        }
        Ok(matches)
    }
}

fn condition(catalog: &Catalog, filter: &Filter) -> String {
    let time = |time| datetime(Micros::from_system(time).unwrap_or_default());
    let in_group = |name: &String| {
        let groups = catalog.topics.values().flat_map(|entry| &entry.groups);
        let ids = groups.filter(|group| group.name == *name).map(|group| i64::from(group.id.0));
        // An empty list is not SQL.
        let ids = list(ids.chain([-1]));
        format!(
            "(group_id IN ({ids}) OR (group_id = 0 AND topic IN
                (SELECT g.topic FROM mq_group g WHERE g.name = {} AND g.removed = 0)))",
            literal(name)
        )
    };
    let parts = [
        Some("TRUE".to_owned()),
        filter.topic.as_ref().map(|topic| format!("topic = {}", literal(topic))),
        filter.status.map(|status| format!("status = {}", status as u8)),
        filter.group.as_ref().map(in_group),
        filter.ordering_key.as_ref().map(|key| format!("ordering_key = {}", literal(key))),
        filter.since.map(|since| format!("created_at >= '{}'", time(since))),
        filter.until.map(|until| format!("created_at < '{}'", time(until))),
        filter.holds_key.then(|| "holds_key = 1".to_owned()),
        filter.error.as_ref().map(|error| format!("{} = {}", error_pattern(), literal(error))),
    ];
    format!("({})", join(parts.into_iter().flatten(), " AND "))
}
