//! The bytes that a connection has yet to write.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};

/// A smaller piece is copied. Sharing it would pin a whole read buffer for as long as it lives,
/// and on the way out would cost a slot in the vectored write.
pub(crate) const SHARE_FROM_BYTES: usize = 16 * 1024;

/// A queue of bytes, as a [`Buf`] to write from.
///
/// tokio-util's `Encoder` would copy every batch into one buffer; this shares the large ones, so a
/// batch for a hundred subscribers is in memory once.
#[derive(Debug, Default)]
pub struct Outbound {
    chunks: VecDeque<Bytes>,
    /// How much of the first is written, and how much of them all is not.
    written: usize,
    chunk_bytes: usize,
    /// Follows the chunks.
    open: BytesMut,
    /// The size of its allocation, and the most of that used since the queue was last empty.
    allocated: usize,
    used: usize,
}

impl Outbound {
    /// Queues what `write` appends.
    #[inline]
    pub fn write(&mut self, write: impl FnOnce(&mut BytesMut)) {
        write(&mut self.open);
        self.allocated = self.allocated.max(self.open.capacity());
        self.used = self.used.max(self.open.len());
    }

    /// Queues `part`, which lies within `whole`.
    #[inline]
    pub fn attach(&mut self, part: &[u8], whole: &Bytes) {
        if part.len() < SHARE_FROM_BYTES {
            return self.write(|open| open.extend_from_slice(part));
        }
        self.chunk_bytes += self.open.len() + part.len();
        self.chunks.extend((!self.open.is_empty()).then(|| self.open.split().freeze()));
        self.chunks.push_back(whole.slice_ref(part));
    }

    /// Queues all of `other`, none of which has been written.
    pub fn append(&mut self, other: Self) {
        for chunk in other.chunks.into_iter().chain([other.open.freeze()]) {
            self.attach(&chunk, &chunk);
        }
    }

    /// The size of its own buffer, and the pieces that it may share with others.
    pub(crate) fn memory(&self) -> (usize, impl Iterator<Item = &Bytes>) {
        (self.allocated, self.chunks.iter())
    }

    /// With all written, lets go of a buffer that an earlier burst has left far too large.
    pub(crate) fn shrink(&mut self) {
        if self.allocated > SHARE_FROM_BYTES.max(16 * std::mem::take(&mut self.used)) {
            (self.open, self.allocated) = (BytesMut::new(), 0);
        }
    }
}

impl Buf for Outbound {
    fn remaining(&self) -> usize {
        self.chunk_bytes + self.open.len()
    }

    fn chunk(&self) -> &[u8] {
        self.chunks.front().map_or(&self.open, |chunk| &chunk[self.written..])
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let first = self.chunks.front().map(|chunk| &chunk[self.written..]);
        let chunks = first.into_iter().chain(self.chunks.iter().skip(1).map(|chunk| &chunk[..]));
        let open = Some(&self.open[..]).filter(|open| !open.is_empty());
        let mut filled = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks.chain(open)) {
            *slice = IoSlice::new(chunk);
            filled += 1;
        }
        filled
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(chunk) = self.chunks.front() {
            let step = count.min(chunk.len() - self.written);
            self.written += step;
            self.chunk_bytes -= step;
            count -= step;
            if self.written < chunk.len() {
                return;
            }
            self.written = 0;
            self.chunks.pop_front();
        }
        self.open.advance(count);
    }
}
