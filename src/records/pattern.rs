//! Error patterns: an error's text with `#` for values that vary, such as numbers and ids.

/// The most of an error that is compared, which is all that a handler's failure keeps.
pub(crate) const ERROR_BYTES: usize = 2000;
pub(crate) const WILDCARD: &str = "#";

/// An error, cut at its values. Fixed text stands before, between and after them.
#[derive(Debug)]
pub(crate) struct Parts<'a> {
    pub(crate) fixed: Vec<&'a str>,
    pub(crate) values: Vec<&'a str>,
}

pub(crate) fn split(error: &str) -> Parts<'_> {
    let error = &error[..error.floor_char_boundary(ERROR_BYTES)];
    let mut parts = Parts { fixed: Vec::new(), values: Vec::new() };
    let (bytes, mut start, mut at) = (error.as_bytes(), 0, 0);
    while at < bytes.len() {
        let begins_word = at == 0 || !bytes[at - 1].is_ascii_alphanumeric();
        // Values are ASCII, so each cut lies between characters.
        match value_length(&bytes[at..], begins_word) {
            Some(length) => {
                parts.fixed.push(&error[start..at]);
                parts.values.push(&error[at..at + length]);
                at += length;
                start = at;
            }
            None => at += 1,
        }
    }
    parts.fixed.push(&error[start..]);
    parts
}

/// Whether `pattern` is `error`, with `#` in place of any of its values.
pub(crate) fn matches(pattern: &str, error: &str) -> bool {
    let Parts { fixed, values } = split(error);
    let rest = values.iter().zip(&fixed).try_fold(pattern, |rest, (value, before)| {
        let rest = rest.strip_prefix(before)?;
        rest.strip_prefix(WILDCARD).or_else(|| rest.strip_prefix(value))
    });
    rest.as_ref() == fixed.last()
}

/// The length of the value that `text` begins with.
fn value_length(text: &[u8], begins_word: bool) -> Option<usize> {
    let word = || uuid(text).or_else(|| email(text)).or_else(|| token(text));
    let value = begins_word.then(word).flatten().or_else(|| number(text));
    value.or(text.starts_with(WILDCARD.as_bytes()).then_some(WILDCARD.len()))
}

fn run(text: &[u8], belongs: impl Fn(&u8) -> bool) -> usize {
    text.iter().take_while(|byte| belongs(byte)).count()
}

fn uuid(text: &[u8]) -> Option<usize> {
    uuid::Uuid::try_parse_ascii(text.get(..36)?).ok().map(|_| 36)
}

fn email(text: &[u8]) -> Option<usize> {
    let belongs = |byte: &u8| byte.is_ascii_alphanumeric() || b"._+-".contains(byte);
    // Addresses have at most this much before the `@`, and the bound keeps the search linear.
    let local = run(&text[..text.len().min(64)], belongs);
    let domain = text[local..].strip_prefix(b"@").filter(|_| local > 0)?;
    let last = domain[..run(domain, belongs)].iter().rposition(u8::is_ascii_alphanumeric)?;
    Some(local + last + 2)
}

/// A hash or a random id, as against a word that has a number in it, such as `Http503Error`.
fn token(text: &[u8]) -> Option<usize> {
    let word = &text[..run(text, u8::is_ascii_alphanumeric)];
    let numbers = word.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let is_token = match (word.len(), numbers.count()) {
        (..8, _) => false,
        (_, 2..) | (16.., 1) => true,
        _ => word.iter().all(u8::is_ascii_hexdigit),
    };
    is_token.then_some(word.len())
}

/// With its separators, so that a time, an address or a decimal is one value.
fn number(text: &[u8]) -> Option<usize> {
    let mut length = run(text, u8::is_ascii_digit);
    while let [b'.' | b':' | b'-' | b'T', b'0'..=b'9', ..] = text[length..]
        && length > 0
    {
        length += 1 + run(&text[length + 1..], u8::is_ascii_digit);
    }
    (length > 0).then_some(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_ids_are_values() {
        for (error, pattern) in [
            ("timeout after 300000ms", "timeout after #ms"),
            ("order #42 of 語7", "order ## of 語#"),
            ("no 67e55044-10b1-426f-9247-bb680e5fe0c8.", "no #."),
            ("ch_3MtwBwLkdIwHu7ix28a3tqPa: Http402Error", "ch_#: Http#Error"),
            ("at 2030-01-31T14:00:00.5Z from 10.0.0.7:443", "at #Z from #"),
            ("trace deadbeef declined for a.b+c@example.com.", "trace # declined for #."),
        ] {
            assert_eq!(split(error).fixed.join(WILDCARD), pattern);
        }
    }

    #[test]
    fn a_pattern_matches_whole_values_only() {
        for (pattern, expected) in [
            ("order #: HTTP #", true),
            ("order #: HTTP 503", true),
            ("order #: HTTP 50", false),
            ("order #: HTTP 5031", false),
            ("order #: HTTP 402", false),
            ("order #", false),
            ("#", false),
        ] {
            assert_eq!(matches(pattern, "order 7: HTTP 503"), expected, "{pattern}");
        }
    }

    #[test]
    fn any_error_matches_itself_and_its_pattern() {
        let mut rng = fastrand::Rng::with_seed(8);
        let alphabet: Vec<char> = "01af zT#@.-:語".chars().collect();
        for _ in 0..5000 {
            let error: String = (0..40).map(|_| rng.choice(&alphabet).unwrap()).collect();
            assert!(matches(&error, &error), "{error}");
            assert!(matches(&split(&error).fixed.join(WILDCARD), &error), "{error}");
        }
    }
}
