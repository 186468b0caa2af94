//! Columns that several admin statements select, and reading them.

use sqlx::mysql::MySqlRow;

use crate::chunks::fitting;
use crate::records::name as shown;
use crate::store::sql::{Hex, get, list, literal};
use crate::store::{Lane, Result, RowId, rows};

/// The payloads that one transaction rewrites.
pub(super) const BATCH_BYTES: usize = 8 << 20;

/// A topic's or group's name, as a filter takes it.
pub(super) fn name(row: &MySqlRow, column: &str) -> Result<String> {
    Ok(optional_name(row, column)?.unwrap_or_default())
}

pub(super) fn optional_name(row: &MySqlRow, column: &str) -> Result<Option<String>> {
    Ok(get::<Option<&[u8]>>(row, column)?.map(shown::name))
}

pub(super) fn optional_key(row: &MySqlRow, column: &str) -> Result<Option<String>> {
    Ok(get::<Option<&[u8]>>(row, column)?.map(shown::key))
}

/// A condition that `column` has the name that is shown as `text`.
pub(super) fn is_name(column: &str, text: &str) -> String {
    is_among(column, &shown::stored(text, shown::name))
}

pub(super) fn is_key(column: &str, text: &str) -> String {
    is_among(column, &shown::stored(text, shown::key))
}

fn is_among(column: &str, values: &[Vec<u8>]) -> String {
    match values {
        [] => "FALSE".into(),
        [value] => format!("{column} = {}", literal(value)),
        _ => format!("{column} IN ({})", list(values.iter().map(literal))),
    }
}

/// A condition for the rows of one of the catalog's lanes.
pub(super) fn in_lane(lane: &Lane) -> String {
    format!("{} AND {}", is_name("topic", &lane.topic), lane.condition())
}

/// A table `j` of the catalog's lanes: `n` is the place among them, and `topic` is in hexadecimal.
pub(super) fn lane_table(lanes: &[Lane]) -> String {
    let rows = lanes.iter().enumerate().flat_map(|(index, lane)| {
        let topics = shown::stored(&lane.topic, shown::name).into_iter();
        topics.map(move |topic| {
            format!(r#"[{index},"{}",{},{}]"#, Hex(topic), lane.state, lane.group.0)
        })
    });
    format!(
        "JSON_TABLE('[{}]', '$[*]' COLUMNS (n INT UNSIGNED PATH '$[0]',
            topic VARBINARY(256) PATH '$[1]', lane_state TINYINT UNSIGNED PATH '$[2]', grp INT UNSIGNED PATH '$[3]')) j",
        list(rows)
    )
}

/// Joins a row `m` to its lane in [`lane_table`].
pub(super) const IN_LISTED_LANE: &str =
    "m.topic = UNHEX(j.topic) AND m.state = j.lane_state AND m.group_id = j.grp";

/// From rows of `id, copy, size`, as many as fit in one transaction.
pub(super) fn first_batch(found: &[MySqlRow]) -> Result<Vec<RowId>> {
    let sizes = found.iter().map(|row| get::<u32>(row, "size").map(|size| size as usize));
    let fit = fitting(sizes.collect::<Result<Vec<_>>>()?, BATCH_BYTES);
    rows::ids(&found[..fit])
}
