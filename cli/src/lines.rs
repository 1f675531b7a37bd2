//! Splits input into lines, byte for byte, in bounded memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, ensure};
use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Each read of stdin is a round trip to another thread.
const READ_BYTES: usize = 1024 * 1024;

pub struct Lines<R> {
    input: R,
    buffer: BytesMut,
    /// How much of the buffer is known to hold no line end.
    searched: usize,
    most_bytes: usize,
    /// How much of the input has been read, for a progress bar.
    pub read_bytes: Arc<AtomicU64>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(input: R, most_bytes: usize) -> Self {
        Self { input, buffer: BytesMut::new(), searched: 0, most_bytes, read_bytes: Arc::default() }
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
                self.buffer.len() <= self.most_bytes + 1,
                "it is longer than the limit of {} bytes",
                self.most_bytes
            );
            self.searched = self.buffer.len();
            self.buffer.reserve(READ_BYTES);
            let read = self.input.read_buf(&mut self.buffer).await.context("cannot read it")?;
            self.read_bytes.fetch_add(read as u64, Ordering::Relaxed);
            if read == 0 {
                self.searched = 0;
                return Ok(Some(self.buffer.split().freeze()).filter(|last| !last.is_empty()));
            }
        }
    }
}
