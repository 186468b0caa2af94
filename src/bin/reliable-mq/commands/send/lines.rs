//! Reading JSON Lines, one line in memory at a time.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;
use serde_json::error::Category;

use super::decodable::Decodable;
use crate::problem::{Exit, Problem, Result};

/// Room for a byte order mark and a line ending, beside the longest payload.
const MARGIN_BYTES: usize = 8;
/// How much is quoted on each side of a mistake.
const NEAR_CHARS: usize = 15;

pub(super) struct Line {
    /// Counts from 1, and counts blank lines, as an editor does.
    pub(super) number: u64,
    pub(super) json: String,
}

pub(super) struct Lines {
    reader: Box<dyn BufRead + Send>,
    max_bytes: usize,
    number: u64,
    count: u64,
}

pub(super) fn bad_line(number: u64, what: impl std::fmt::Display) -> Problem {
    Exit::BadInput.because(format!("line {number}: {what}"))
}

impl Lines {
    /// UTF-16 with a byte order mark, which PowerShell writes, becomes UTF-8.
    pub(super) fn new(source: impl Read + Send + 'static, max_bytes: usize) -> Self {
        // Makes the end final. A terminal would wait for more input after it.
        let source = source.chain(std::io::empty());
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(source);
        Self {
            reader: Box::new(BufReader::with_capacity(1 << 16, decoded)),
            max_bytes,
            number: 0,
            count: 0,
        }
    }

    /// How many lines [`read`](Self::read) has returned.
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    /// The next line that is not blank, without its ending.
    pub(super) fn read(&mut self) -> Result<Option<Line>> {
        loop {
            self.number += 1;
            let (number, limit) = (self.number, self.max_bytes + MARGIN_BYTES);
            let mut bytes = Vec::new();
            match self.reader.by_ref().take(limit as u64).read_until(b'\n', &mut bytes) {
                Ok(0) => return Ok(None),
                Ok(read) if read < limit => {}
                Ok(_) => {
                    let most = self.max_bytes;
                    return Err(bad_line(number, format!("a payload has at most {most} bytes")));
                }
                Err(error) => return Err(bad_line(number, format!("cannot read it: {error}"))),
            }
            let text = std::str::from_utf8(&bytes).map_err(|error| {
                let byte = error.valid_up_to() + 1;
                bad_line(number, format!("byte {byte} is not UTF-8: save the file as UTF-8"))
            })?;
            // Files that were joined have a byte order mark in the middle too.
            let json = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            if !json.trim().is_empty() {
                check(json).map_err(|what| bad_line(number, what))?;
                self.count += 1;
                return Ok(Some(Line { number, json: json.to_owned() }));
            }
        }
    }
}

fn check(json: &str) -> std::result::Result<(), String> {
    let Err(error) = serde_json::from_str::<Decodable>(json) else { return Ok(()) };
    let cause = error.to_string();
    let cause = cause.split(" at line ").next().unwrap_or_default();
    let column = json.char_indices().take_while(|(at, _)| *at < error.column()).count();
    let advice = if json.contains('\0') {
        ": save the file as UTF-8"
    } else if json.contains('\r') {
        ": end each line with LF or CRLF, not CR alone"
    } else if error.classify() == Category::Eof || cause == "trailing characters" {
        ": put one whole value on each line, as `jq -c` does"
    } else {
        ""
    };
    let near: String =
        json.chars().skip(column.saturating_sub(NEAR_CHARS)).take(NEAR_CHARS * 2).collect();
    // The grammar allows more than a handler can read, such as 1e999.
    let well_formed = serde_json::from_str::<IgnoredAny>(json).is_ok();
    let verdict = if well_formed { "no handler could decode it" } else { "not JSON" };
    Err(format!("{verdict} at column {column}, near `{near}` ({cause}){advice}"))
}
