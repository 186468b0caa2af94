//! A stream from the broker, with each frame repaired before lapin reads it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::{AsyncRead, AsyncWrite};
use lapin::protocol::constants::{FRAME_BODY, FRAME_HEADER, FRAME_METHOD};

use super::repair;
use super::returns::{ReturnFilter, Returns};

/// A frame's type, channel and length. One more byte follows its payload.
const HEAD_BYTES: usize = 7;
/// Bounds the memory that a frame can take. lapin refuses a larger one.
const LARGEST_FRAME: usize = 16 << 20;

pub(crate) struct Repaired<S> {
    inner: S,
    /// The start of a frame whose rest has not come.
    partial: Vec<u8>,
    /// How many more bytes belong to a frame that needs no repair.
    passing: usize,
    /// That frame belongs to a return, which lapin does not get.
    dropping: bool,
    filter: ReturnFilter,
    ready: io::Cursor<Vec<u8>>,
}

impl<S> Repaired<S> {
    pub(crate) fn new(inner: S) -> Self {
        let (partial, filter, ready) = Default::default();
        Self { inner, partial, passing: 0, dropping: false, filter, ready }
    }

    pub(super) fn returning_to(mut self, returns: Arc<Returns>) -> Self {
        self.filter.returns = returns;
        self
    }

    /// Takes bytes from the broker, once all that was ready has been read.
    fn accept(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes);
        self.ready.set_position(0);
        let (mut rest, out) = (&self.partial[..], self.ready.get_mut());
        out.clear();
        loop {
            let passed;
            (passed, rest) = rest.split_at(self.passing.min(rest.len()));
            if !self.dropping {
                out.extend_from_slice(passed);
            }
            self.passing -= passed.len();
            let Some(&[kind, high, low, length @ ..]) = rest.first_chunk::<HEAD_BYTES>() else {
                break;
            };
            let channel = u16::from_be_bytes([high, low]);
            let size = (u32::from_be_bytes(length) as usize).saturating_add(HEAD_BYTES + 1);
            if !matches!(kind, FRAME_METHOD | FRAME_HEADER) || size > LARGEST_FRAME {
                self.passing = size;
                self.dropping = kind == FRAME_BODY && self.filter.takes_body(channel);
                continue;
            }
            let Some(frame) = rest.split_off(..size) else { break };
            let returned = match kind {
                FRAME_METHOD => self.filter.takes_method(channel, &frame[HEAD_BYTES..]),
                _ => self.filter.takes_header(channel, &frame[HEAD_BYTES..]),
            };
            if !returned {
                copy_repaired(frame, out);
            }
        }
        self.partial.drain(..self.partial.len() - rest.len());
    }
}

fn copy_repaired(frame: &[u8], out: &mut Vec<u8>) {
    let (payload, end) = frame[HEAD_BYTES..].split_at(frame.len() - HEAD_BYTES - 1);
    let repair = if frame[0] == FRAME_METHOD { repair::method } else { repair::content_header };
    let start = out.len();
    out.extend_from_slice(&frame[..3]);
    if repair::with_length(out, |out| repair(payload, out)).is_some() {
        out.extend_from_slice(end);
    } else {
        out.truncate(start);
        out.extend_from_slice(frame);
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Repaired<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let count = io::Read::read(&mut self.ready, buffer)?;
            if count > 0 || buffer.is_empty() {
                return Poll::Ready(Ok(count));
            }
            match ready!(Pin::new(&mut self.inner).poll_read(cx, buffer))? {
                0 => return Poll::Ready(Ok(0)),
                count => self.accept(&buffer[..count]),
            }
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Repaired<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_close(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::AsyncReadExt;

    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&[kind, 0, 1], &(payload.len() as u32).to_be_bytes()[..], payload, &[206]].concat()
    }

    fn with_id(id: &[u8]) -> Vec<u8> {
        frame(FRAME_HEADER, &[&[0; 12][..], &[0, 0x80, id.len() as u8], id].concat())
    }

    #[tokio::test]
    async fn only_headers_change_and_returns_go_however_the_bytes_are_split() {
        // A body that looks like a header, a heartbeat, and a header that is cut short.
        let others = [frame(3, &with_id(b"\xff")), frame(8, b""), frame(FRAME_HEADER, b"?")];
        let stream = |id: &[u8]| [with_id(id), others.concat(), with_id(id)].concat();
        let method = frame(FRAME_METHOD, b"\0\x3c\0\x32\x01\x38\x08NO_ROUTE\x01x\x01k");
        let other_channel = [&[FRAME_BODY, 0, 2], &frame(0, b"kept")[3..]].concat();
        let (body, next) = (frame(FRAME_BODY, b"body"), frame(FRAME_METHOD, b"?"));
        let returned = [method, with_id(b"7"), body.clone(), other_channel.clone(), body];
        let sent = [returned.concat(), next.clone(), stream(b"\xff")].concat();
        let expected = [other_channel, next, stream(b"bytes:ff")].concat();
        for size in 1..=sent.len() {
            let (mut repaired, mut got) = (Repaired::new(&sent[..]), Vec::new());
            let mut buffer = vec![0; size];
            while let count @ 1.. = repaired.read(&mut buffer).await.unwrap() {
                got.extend_from_slice(&buffer[..count]);
            }
            assert_eq!(got, expected);
            let returns = repaired.filter.returns.take(1);
            assert!(matches!(&returns[..], [one] if one.message_id == Some("7".into())));
        }
    }
}
