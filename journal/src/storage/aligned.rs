//! Memory that direct I/O accepts.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;

/// The alignment that direct I/O needs on every common device.
pub const BLOCK_BYTES: usize = 4096;

/// A growable buffer whose first byte lies on a block boundary.
#[derive(Debug, Default)]
pub struct AlignedBuffer {
    /// Begins with `start` bytes of slack, which is how safe code gets an alignment.
    bytes: Vec<u8>,
    start: usize,
}

impl AlignedBuffer {
    /// `length` zeros.
    pub fn zeroed(length: usize) -> Self {
        let mut bytes = vec![0; length + BLOCK_BYTES];
        let start = slack(&bytes);
        bytes.truncate(start + length);
        Self { bytes, start }
    }

    /// Appends `more`.
    pub fn extend(&mut self, more: &[u8]) {
        self.reserve(more.len());
        self.bytes.extend_from_slice(more);
    }

    /// Cuts the buffer, or fills it with zeros, to `length`.
    pub fn resize(&mut self, length: usize) {
        self.reserve(length.saturating_sub(self.len()));
        self.bytes.resize(self.start + length, 0);
    }

    /// The contents, without a copy.
    pub fn into_bytes(self) -> Bytes {
        Bytes::from(self.bytes).slice(self.start..)
    }

    fn reserve(&mut self, more: usize) {
        if self.bytes.capacity() - self.bytes.len() < more {
            let mut bytes =
                Vec::with_capacity((self.len() + more).max(2 * self.len()) + BLOCK_BYTES);
            let start = slack(&bytes);
            bytes.resize(start, 0);
            bytes.extend_from_slice(self);
            *self = Self { bytes, start };
        }
    }
}

fn slack(bytes: &[u8]) -> usize {
    bytes.as_ptr().addr().wrapping_neg() % BLOCK_BYTES
}

impl Deref for AlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}
