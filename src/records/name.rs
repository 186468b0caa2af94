//! Names and keys as text, though plain SQL can store any bytes in them.
//!
//! One that cannot be shown as it is has `\xHH` for each bad byte, and a filter takes that text.

use std::fmt::Write;

/// A topic's or group's name. No valid one has a control character.
pub(crate) fn name(stored: &[u8]) -> String {
    let valid = str::from_utf8(stored).ok().filter(|name| !name.contains(char::is_control));
    valid.map_or_else(|| escape(stored), String::from)
}

/// A deduplication or ordering key.
pub(crate) fn key(stored: &[u8]) -> String {
    str::from_utf8(stored).map_or_else(|_| escape(stored), String::from)
}

/// All the bytes that `show` turns into `text`: its own, and perhaps those that it is an escape of.
pub(crate) fn stored(text: &str, show: fn(&[u8]) -> String) -> Vec<Vec<u8>> {
    let mut all = vec![text.as_bytes().to_vec(), unescape(text)];
    all.retain(|bytes| show(bytes) == text);
    all.dedup();
    all
}

fn escape(bytes: &[u8]) -> String {
    let hex = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| write!(text, "\\x{byte:02x}").unwrap_or_default());
    };
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c == '\\' || c.is_control() {
                true => hex(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes()),
                false => text.push(c),
            }
        }
        hex(&mut text, chunk.invalid());
    }
    text
}

fn unescape(text: &str) -> Vec<u8> {
    let mut parts = text.split("\\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(2).unwrap_or_default();
        bytes.extend(u8::from_str_radix(digits, 16));
        bytes.extend(rest.as_bytes());
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_are_found_again_by_their_text() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let pick = |_| *rng.choice(b"\\\\xxf5c0a\n\xff\xc3\xa9").unwrap();
            let bytes: Vec<u8> = (0..6).map(pick).collect();
            for show in [name, key] {
                assert!(stored(&show(&bytes), show).contains(&bytes), "{bytes:?}");
            }
        }
    }
}
