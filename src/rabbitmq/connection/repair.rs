//! Rewriting what RabbitMQ passes on and lapin cannot parse.
//!
//! lapin ends the connection at a short string that is not UTF-8, or at tables nested too deep. The
//! broker would deliver that message again for ever.

use std::borrow::Cow;

use lapin::types::{MAX_FIELD_NESTING, MAX_SHORT_STRING_LENGTH};
use sha2::{Digest, Sha256};

use self::Field::{Fixed, Short, Table};

/// The class and method ids of `basic.deliver`.
const DELIVER: [u8; 4] = [0, 60, 0, 60];
/// The ids, consumer tag, delivery tag and flags, exchange, and routing key.
const DELIVER_FIELDS: [Field; 5] = [Fixed(4), Short, Fixed(9), Short, Short];
/// In the order of their flags, from the highest bit.
const PROPERTIES: [Field; 14] = [
    Short,    // content type
    Short,    // content encoding
    Table,    // headers
    Fixed(1), // delivery mode
    Fixed(1), // priority
    Short,    // correlation id
    Short,    // reply to
    Short,    // expiration
    Short,    // message id
    Fixed(8), // timestamp
    Short,    // type
    Short,    // user id
    Short,    // app id
    Short,    // cluster id
];

#[derive(Clone, Copy)]
enum Field {
    Fixed(usize),
    Short,
    Table,
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn spell(bytes: &[u8]) -> String {
    format!("bytes:{}", hex(bytes))
}

/// Text as it is, and other bytes spelt out.
pub(crate) fn text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| spell(bytes).into(), Cow::Borrowed)
}

/// As [`text`], within a short string. A NUL counts as binary, since lapin could not resend it.
fn short_text(bytes: &[u8]) -> Cow<'_, str> {
    let text = if bytes.contains(&0) { spell(bytes).into() } else { text(bytes) };
    if text.len() <= MAX_SHORT_STRING_LENGTH {
        return text;
    }
    format!("bytes-sha256:{}", hex(&Sha256::digest(bytes))).into()
}

/// Appends a method frame's payload, repaired. `None` if it is no delivery, or is malformed.
pub(crate) fn method(payload: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut copier = Copier { rest: payload, out };
    payload.starts_with(&DELIVER).then(|| copier.fields(DELIVER_FIELDS))?
}

/// Appends a content header frame's payload, repaired. `None` if it is malformed.
pub(crate) fn content_header(payload: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // The class, the weight and the body's size come before the flags.
    let flags = u16::from_be_bytes(*payload.get(12..)?.first_chunk()?);
    let present = (0..).zip(PROPERTIES).filter(|(bit, _)| flags & (0x8000 >> bit) != 0);
    let fields = [Fixed(14)].into_iter().chain(present.map(|(_, field)| field));
    Copier { rest: payload, out }.fields(fields)
}

/// Appends what `write` appends, after its length in four bytes.
pub(crate) fn with_length(
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Option<()>,
) -> Option<()> {
    out.extend([0; 4]);
    let start = out.len();
    write(out)?;
    let length = u32::try_from(out.len() - start).ok()?;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Some(())
}

struct Copier<'a> {
    rest: &'a [u8],
    out: &'a mut Vec<u8>,
}

impl<'a> Copier<'a> {
    fn fields(&mut self, fields: impl IntoIterator<Item = Field>) -> Option<()> {
        fields.into_iter().try_for_each(|field| match field {
            Fixed(count) => self.fixed(count),
            Short => self.short(),
            Table => self.nested(true, 0),
        })
    }

    fn fixed(&mut self, count: usize) -> Option<()> {
        self.out.extend_from_slice(self.rest.split_off(..count)?);
        Some(())
    }

    fn short(&mut self) -> Option<()> {
        let length = usize::from(*self.rest.split_off_first()?);
        let text = short_text(self.rest.split_off(..length)?);
        self.out.push(u8::try_from(text.len()).ok()?);
        self.out.extend_from_slice(text.as_bytes());
        Some(())
    }

    fn take_long(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_be_bytes(*self.rest.split_off(..4)?.first_chunk()?);
        self.rest.split_off(..usize::try_from(length).ok()?)
    }

    /// A table, whose values are `named`, or an array.
    fn nested(&mut self, named: bool, depth: usize) -> Option<()> {
        let rest = self.take_long()?;
        with_length(self.out, |out| {
            let mut inner = Copier { rest, out };
            while !inner.rest.is_empty() {
                if named {
                    inner.short()?;
                }
                inner.value(depth + 1)?;
            }
            Some(())
        })
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        let kind = match *self.rest.split_off_first()? {
            // A byte array has the same layout, and lapin does not look inside it.
            b'F' | b'A' if depth >= MAX_FIELD_NESTING => b'x',
            kind => kind,
        };
        self.out.push(kind);
        match kind {
            b'V' => Some(()),
            b't' | b'b' | b'B' => self.fixed(1),
            b's' | b'U' | b'u' => self.fixed(2),
            b'I' | b'i' | b'f' => self.fixed(4),
            b'D' => self.fixed(5),
            b'L' | b'l' | b'd' | b'T' => self.fixed(8),
            b'S' | b'x' => {
                let length = u32::from_be_bytes(*self.rest.first_chunk()?);
                self.fixed(usize::try_from(length).ok()?.checked_add(4)?)
            }
            b'F' | b'A' => self.nested(kind == b'F', depth),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use lapin::BasicProperties;
    use lapin::protocol::basic::parse_properties;
    use lapin::types::{AMQPValue as V, DecimalValue, FieldTable};

    use super::*;
    use crate::rabbitmq::outbound::wire::encode;

    /// The payload of a content header with every property and every kind of value.
    fn everything() -> Vec<u8> {
        let values = vec![
            V::Boolean(true),
            V::ShortShortInt(1),
            V::ShortShortUInt(1),
            V::ShortInt(1),
            V::ShortUInt(1),
            V::LongInt(1),
            V::LongUInt(1),
            V::LongLongInt(1),
            V::Float(1.0),
            V::Double(1.0),
            V::DecimalValue(DecimalValue { scale: 1, value: 1 }),
            V::LongString("long".into()),
            V::Timestamp(1),
            V::ByteArray(vec![0xff].into()),
            V::Void,
        ];
        let (mut inner, mut headers) = (FieldTable::default(), FieldTable::default());
        inner.insert("values".into(), V::FieldArray(values.into()));
        headers.insert("inner".into(), V::FieldTable(inner));
        let properties = BasicProperties::default()
            .with_content_type("a".into())
            .with_content_encoding("b".into())
            .with_headers(headers)
            .with_delivery_mode(2)
            .with_priority(200)
            .with_correlation_id("c".into())
            .with_reply_to("d".into())
            .with_expiration("e".into())
            .with_message_id("é".into())
            .with_timestamp(u64::MAX)
            .with_type("f".into())
            .with_user_id("g".into())
            .with_app_id("h".into())
            .with_cluster_id("i".into());
        [vec![0; 12], encode(&properties).unwrap()].concat()
    }

    #[test]
    fn what_lapin_can_parse_is_unchanged() {
        let mut out = Vec::new();
        content_header(&everything(), &mut out).unwrap();
        assert_eq!(out, everything());
    }

    #[test]
    fn nesting_is_cut_only_where_lapin_would_refuse_it() {
        let long = |bytes: Vec<u8>| [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat();
        let mut value = vec![b'V'];
        for depth in 1..100 {
            value = [vec![b'A'], long(value)].concat();
            let headers = long([&b"\x01n"[..], &value].concat());
            let (payload, mut out) = ([vec![0; 12], vec![0x20, 0], headers].concat(), Vec::new());
            content_header(&payload, &mut out).unwrap();
            parse_properties(&out[12..]).unwrap();
            assert_eq!(out == payload, parse_properties(&payload[12..]).is_ok(), "{depth}");
        }
    }

    #[test]
    fn lapin_can_parse_whatever_is_repaired() {
        let (mut rng, mut repaired) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..5_000 {
            let (mut payload, mut out) = (everything(), Vec::new());
            for _ in 0..rng.usize(1..4) {
                let place = rng.usize(12..payload.len());
                payload[place] = rng.u8(..);
            }
            if content_header(&payload, &mut out).is_some() {
                parse_properties(&out[12..]).unwrap();
                repaired += usize::from(parse_properties(&payload[12..]).is_err());
            }
        }
        assert!(repaired > 100, "{repaired}");
    }
}
