//! A JSON formatter that refuses to nest deeper than serde_json reads.

use std::io::{self, Write};

use serde_json::ser::Formatter;

/// serde_json's parser fails at the next level.
const MOST_LEVELS: u8 = 127;

/// Writes compact JSON, and counts the arrays and objects that are open.
#[derive(Default)]
pub(super) struct DepthLimit(u8);

impl DepthLimit {
    fn open(&mut self, writer: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        if self.0 == MOST_LEVELS {
            return Err(io::Error::other(format!(
                "it nests more than {MOST_LEVELS} arrays and objects, which no handler could decode"
            )));
        }
        self.0 += 1;
        writer.write_all(bracket)
    }

    fn close(&mut self, writer: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.0 = self.0.saturating_sub(1);
        writer.write_all(bracket)
    }
}

impl Formatter for DepthLimit {
    fn begin_array<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.open(writer, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.close(writer, b"]")
    }

    fn begin_object<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.open(writer, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.close(writer, b"}")
    }
}
