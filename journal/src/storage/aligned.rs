//! Memory that direct I/O accepts.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use memmap2::MmapMut;

use super::recycled::Recycled;

/// The alignment that direct I/O needs on every common device.
pub const BLOCK_BYTES: usize = 4096;

const HUGE_PAGE_BYTES: usize = 2 * 1024 * 1024;

/// A growable buffer whose first byte lies on a block boundary.
pub struct AlignedBuffer {
    memory: Box<dyn DerefMut<Target = [u8]> + Send>,
    /// The slack before the contents, which is how safe code gets an alignment.
    start: usize,
    end: usize,
}

impl AlignedBuffer {
    /// `length` zeros.
    pub fn zeroed(length: usize) -> Self {
        Self::within(Box::new(vec![0; length + BLOCK_BYTES]), length)
    }

    /// `bytes`, and zeros up to a multiple of `block`.
    pub fn padded(bytes: &[u8], block: usize) -> Self {
        let mut blocks = Self::zeroed(bytes.len().next_multiple_of(block));
        blocks[..bytes.len()].copy_from_slice(bytes);
        blocks
    }

    /// `length` bytes that may hold anything, in memory that is used again.
    pub(super) fn for_reading(length: usize) -> Self {
        Self::within(Box::new(Recycled::at_least(length + BLOCK_BYTES)), length)
    }

    /// Appends `more`.
    pub fn extend(&mut self, more: &[u8]) {
        self.grow(more.len()).copy_from_slice(more);
    }

    /// Cuts the buffer, or fills it with zeros, to `length`.
    pub fn resize(&mut self, length: usize) {
        self.grow(length.saturating_sub(self.len())).fill(0);
        self.end = self.start + length;
    }

    /// The contents, without a copy.
    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn within(memory: Box<dyn DerefMut<Target = [u8]> + Send>, length: usize) -> Self {
        let start = memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        Self { memory, start, end: start + length }
    }

    /// The new part, which may hold anything.
    fn grow(&mut self, more: usize) -> &mut [u8] {
        let length = self.len();
        if self.memory.len() - self.end < more {
            let mut larger = Self::within(lasting_memory((length + more).max(2 * length)), length);
            larger.copy_from_slice(self);
            *self = larger;
        }
        self.end += more;
        &mut self[length..]
    }
}

/// A buffer that has grown large is written again and again. In huge pages, each write is a few
/// pieces to the device instead of a thousand, which makes a flood a fifth faster.
fn lasting_memory(bytes: usize) -> Box<dyn DerefMut<Target = [u8]> + Send> {
    if bytes < HUGE_PAGE_BYTES {
        return Box::new(vec![0; bytes + BLOCK_BYTES]);
    }
    let pages =
        MmapMut::map_anon(bytes.next_multiple_of(HUGE_PAGE_BYTES)).expect("there is memory");
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Box::new(pages)
}

impl Default for AlignedBuffer {
    fn default() -> Self {
        Self { memory: Box::new(Vec::new()), start: 0, end: 0 }
    }
}

impl fmt::Debug for AlignedBuffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AlignedBuffer").field("length", &self.len()).finish()
    }
}

impl Deref for AlignedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..self.end]
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..self.end]
    }
}

impl AsRef<[u8]> for AlignedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
