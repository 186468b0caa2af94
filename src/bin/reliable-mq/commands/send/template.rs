//! Keys made from a payload's fields, such as `order:{id}`.

use std::collections::HashMap;
use std::str::FromStr;

use serde_json::value::RawValue;

#[derive(Clone)]
pub(super) struct Template {
    /// Each field, with the text before it.
    fields: Vec<(String, String)>,
    end: String,
}

impl FromStr for Template {
    type Err = &'static str;

    fn from_str(mut text: &str) -> Result<Self, Self::Err> {
        let mut fields = Vec::new();
        while let Some((before, rest)) = text.split_once('{') {
            let closed = rest.split_once('}').filter(|(path, _)| !path.is_empty());
            let (path, rest) = closed.ok_or("name a field between braces, as in order:{id}")?;
            fields.push((before.into(), path.into()));
            text = rest;
        }
        Ok(Self { fields, end: text.into() })
    }
}

impl Template {
    pub(super) fn is_constant(&self) -> bool {
        self.fields.is_empty()
    }

    pub(super) fn fill(&self, json: &str) -> Result<String, String> {
        let mut key = String::new();
        for (before, path) in &self.fields {
            let missing = || format!("the key needs a string or a number in the field {path:?}");
            key += before;
            key += &field(json, path).ok_or_else(missing)?;
        }
        Ok(key + &self.end)
    }
}

/// A number stays as it was written, because a long one would not survive as a float.
fn field(json: &str, path: &str) -> Option<String> {
    let value = path.split('.').try_fold(json, |json, name| {
        let object: HashMap<String, &RawValue> = serde_json::from_str(json).ok()?;
        object.get(name).map(|value| value.get())
    })?;
    match value.as_bytes().first()? {
        b'-' | b'0'..=b'9' => Some(value.into()),
        _ => serde_json::from_str(value).ok(),
    }
}
