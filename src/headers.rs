//! A message's headers, and reading them from the JSON that any client may have stored.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

/// Marks a message that holds the place of one that could not be stored, and gives the reason. It
/// reaches no handler: it is dead when its turn comes, which holds up its ordering key.
pub(crate) const STAND_IN: &str = "mq-stand-in";

/// A message's headers, by name.
pub type Headers = BTreeMap<String, String>;

/// Reads the column `headers`. A value that is not a string becomes its JSON, digit for digit, and
/// `null` counts as not set.
pub(crate) fn parse(column: Option<&str>) -> serde_json::Result<Headers> {
    let json = column.unwrap_or_default().trim();
    // PHP and Lua write an empty map as an empty array.
    if json.is_empty() || serde_json::from_str::<[(); 0]>(json).is_ok() {
        return Ok(Headers::new());
    }
    let values: Option<BTreeMap<String, Option<&RawValue>>> = serde_json::from_str(json)?;
    let text = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
    let set = values.into_iter().flatten();
    Ok(set.filter_map(|(name, value)| Some((name, text(value?.get())))).collect())
}
