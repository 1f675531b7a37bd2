//! Splits input into lines, byte for byte, in bounded memory.

use anyhow::{Context, ensure};
use bytes::{Bytes, BytesMut};
use holdline_client::MAX_PAYLOAD_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Each read of stdin is a round trip to another thread.
const READ_BYTES: usize = 1024 * 1024;

pub struct Lines<R> {
    input: R,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no line end.
    searched: usize,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: BytesMut::new(), searched: 0 }
    }

    /// The next line without its `\n` or `\r\n`. The last one needs neither.
    pub async fn next(&mut self) -> anyhow::Result<Option<Bytes>> {
        loop {
            if let Some(found) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
                let end = std::mem::take(&mut self.searched) + found;
                let mut line = self.buffer.split_to(end + 1);
                line.truncate(end - usize::from(line.ends_with(b"\r\n")));
                return Ok(Some(line.freeze()));
            }
            ensure!(
                self.buffer.len() <= MAX_PAYLOAD_BYTES + 1,
                "it is longer than the limit of {MAX_PAYLOAD_BYTES} bytes"
            );
            self.searched = self.buffer.len();
            self.buffer.reserve(READ_BYTES);
            if self.input.read_buf(&mut self.buffer).await.context("cannot read it")? == 0 {
                self.searched = 0;
                return Ok(Some(self.buffer.split().freeze()).filter(|last| !last.is_empty()));
            }
        }
    }
}
