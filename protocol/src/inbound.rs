//! The bytes that a connection has read, and the memory that they are read into.
//!
//! A large batch is never copied out of here, so its block lives as long as it does. Blocks are
//! then used again, by any connection: fresh memory costs a page fault for every 4 KiB.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};

/// Reads start small, so that an idle connection costs little, and grow while they come back full.
const MIN_READ_BYTES: usize = 512;

/// An idle connection may keep a buffer of this size.
const SMALL_BUFFER_BYTES: usize = 8 * 1024;

/// A block is room for one read of this size.
const MAX_READ_BYTES: usize = 512 * 1024;

/// As many as a broker's commit lets go of at once, and then some: 12 MiB.
const MAX_SPARE_BLOCKS: usize = 24;

/// One small batch keeps its whole block, so a broker uses no more than this: 128 MiB, which is
/// more than its tail and its intake hold in full ones. Past that, connections make small reads.
const MAX_RATIONED_BLOCKS: usize = 256;

static RATIONED_BLOCKS: AtomicUsize = AtomicUsize::new(0);
static SPARE_BLOCKS: Mutex<Vec<BytesMut>> = Mutex::new(Vec::new());

/// A hold on a block. It is dropped after every other, and puts the block among the spare ones.
struct Block {
    hold: BytesMut,
    is_rationed: bool,
}

impl Drop for Block {
    fn drop(&mut self) {
        RATIONED_BLOCKS.fetch_sub(self.is_rationed.into(), Ordering::Relaxed);
        let mut spare = SPARE_BLOCKS.lock().unwrap();
        if spare.len() < MAX_SPARE_BLOCKS && self.hold.try_reclaim(MAX_READ_BYTES) {
            spare.push(std::mem::take(&mut self.hold));
        }
    }
}

/// A batch in a block. Fields are dropped in order.
struct Lent {
    batch: Bytes,
    _block: Arc<Block>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.batch
    }
}

pub(crate) struct Inbound {
    pub bytes: BytesMut,
    /// Where they lie, once reads have grown to whole blocks.
    block: Option<Arc<Block>>,
    /// Otherwise, how much has been read into the allocation that they lie in.
    pub own_bytes: usize,
    read_bytes: usize,
    pub is_rationed: bool,
}

impl Inbound {
    pub fn new(is_rationed: bool) -> Self {
        Self {
            bytes: BytesMut::new(),
            block: None,
            own_bytes: 0,
            read_bytes: MIN_READ_BYTES,
            is_rationed,
        }
    }

    /// Makes room for a read, and says how much there is.
    pub fn make_room(&mut self) -> usize {
        if self.bytes.capacity() - self.bytes.len() < self.read_bytes / 64 + MIN_READ_BYTES / 8 {
            let is_rationed = self.is_rationed;
            if is_rationed && RATIONED_BLOCKS.load(Ordering::Relaxed) >= MAX_RATIONED_BLOCKS {
                self.read_bytes = self.read_bytes.min(MAX_READ_BYTES / 4);
            }
            if self.read_bytes == MAX_READ_BYTES && self.bytes.len() <= MAX_READ_BYTES / 2 {
                let spare = SPARE_BLOCKS.lock().unwrap().pop();
                let mut bytes = spare.unwrap_or_else(|| BytesMut::with_capacity(MAX_READ_BYTES));
                RATIONED_BLOCKS.fetch_add(is_rationed.into(), Ordering::Relaxed);
                let block = Arc::new(Block { hold: bytes.split(), is_rationed });
                bytes.extend_from_slice(&self.bytes);
                (self.bytes, self.block, self.own_bytes) = (bytes, Some(block), 0);
            } else {
                // A large allocation that was used again would look smaller than it is.
                if self.own_bytes > SMALL_BUFFER_BYTES {
                    let kept = self.bytes.len();
                    let mut bytes = BytesMut::with_capacity(kept + kept.max(self.read_bytes));
                    bytes.extend_from_slice(&self.bytes);
                    self.bytes = bytes;
                }
                self.bytes.reserve(self.read_bytes);
                (self.block, self.own_bytes) = (None, self.bytes.len());
            }
        }
        self.bytes.capacity() - self.bytes.len()
    }

    pub fn note_read(&mut self, count: usize, room: usize) {
        self.own_bytes += if self.block.is_none() { count } else { 0 };
        if count == room && count >= self.read_bytes / 2 {
            self.read_bytes = MAX_READ_BYTES.min(self.read_bytes * 4);
        } else if count < self.read_bytes / 64 {
            self.read_bytes = MIN_READ_BYTES.max(self.read_bytes / 2);
        }
    }

    /// There is nothing to read for now, so memory that holds nothing can serve someone else.
    pub fn note_pause(&mut self) {
        // The rest of a block that is lent out would go to waste.
        if self.block.as_mut().is_none_or(|block| Arc::get_mut(block).is_some()) {
            self.rest();
        }
    }

    /// Lets go of its memory, unless part of a frame is there.
    pub fn rest(&mut self) {
        if self.bytes.is_empty()
            && (self.block.is_some() || self.own_bytes + self.bytes.capacity() > SMALL_BUFFER_BYTES)
        {
            (self.bytes, self.block, self.own_bytes) = (BytesMut::new(), None, 0);
        }
    }

    /// Ties a batch that was split off these bytes to their block, or copies one that would keep
    /// far more memory than its size.
    pub fn lend(&mut self, batch: &mut Bytes) {
        if let Some(block) = self.block.clone() {
            *batch = Bytes::from_owner(Lent { batch: std::mem::take(batch), _block: block });
        } else if batch.len() < (self.own_bytes + self.bytes.capacity()) / 4 {
            *batch = Bytes::copy_from_slice(batch);
        } else {
            // The allocation is the batch's from now on.
            (self.bytes, self.own_bytes) = (self.bytes[..].into(), self.bytes.len());
        }
    }
}
