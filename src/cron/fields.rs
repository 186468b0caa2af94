//! The fields of a cron expression, as text.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) least: u32,
    pub(super) most: u32,
    /// The names of its values, from the least.
    names: &'static [&'static str],
}

const fn numeric(name: &'static str, least: u32, most: u32) -> Field {
    Field { name, least, most, names: &[] }
}

pub(super) const DAY: Field = numeric("day of the month", 1, 31);
pub(super) const WEEKDAY: Field =
    Field { names: &["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"], ..numeric("weekday", 0, 6) };
const MONTH: Field = Field {
    names: &["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"],
    ..numeric("month", 1, 12)
};
const ALL: [Field; 7] = [
    numeric("second", 0, 59),
    numeric("minute", 0, 59),
    numeric("hour", 0, 23),
    DAY,
    MONTH,
    WEEKDAY,
    numeric("year", 1970, 5000),
];

impl Field {
    /// Reads a number or a name.
    pub(super) fn value(&self, text: &str) -> Option<u32> {
        let named =
            (self.least..).zip(self.names).find(|(_, name)| name.eq_ignore_ascii_case(text));
        let value = named.map(|(value, _)| value).or_else(|| text.parse().ok())?;
        (self.least..=self.most).contains(&value).then_some(value)
    }

    /// Writes a value, by its name if it has one.
    pub(super) fn text(&self, value: u32) -> String {
        let name = value.checked_sub(self.least).and_then(|index| self.names.get(index as usize));
        name.map_or_else(|| value.to_string(), |name| (*name).into())
    }
}

/// Each field with its text. Empty unless there are five to seven.
pub(super) fn split(expression: &str) -> Vec<(Field, &str)> {
    let texts: Vec<&str> = expression.split_whitespace().collect();
    let fields: &[Field] = match texts.len() {
        5 => &ALL[1..],
        6 | 7 => &ALL,
        _ => &[],
    };
    fields.iter().copied().zip(texts).collect()
}

/// The expression with each entry of each field's list replaced, where `change` gives a replacement.
pub(super) fn rewrite(expression: &str, change: impl Fn(Field, &str) -> Option<String>) -> String {
    let field = |(field, text): (Field, &str)| {
        let entries = text.split(',').map(|entry| change(field, entry).unwrap_or(entry.into()));
        entries.collect::<Vec<_>>().join(",")
    };
    split(expression).into_iter().map(field).collect::<Vec<_>>().join(" ")
}

/// Splits an entry of the weekday field into its days and their step or place, as `2-6` and `#1`.
pub(super) fn days_and_suffix(entry: &str) -> (&str, &str) {
    entry.split_at(entry.find(['/', '#', 'L', 'l']).unwrap_or(entry.len()))
}

/// Whether any weekday is given by its number.
pub(super) fn numbers_weekdays(expression: &str) -> bool {
    let weekdays = split(expression).into_iter().filter(|(field, _)| *field == WEEKDAY);
    let mut entries = weekdays.flat_map(|(_, text)| text.split(','));
    entries.any(|entry| days_and_suffix(entry).0.contains(|c: char| c.is_ascii_digit()))
}
