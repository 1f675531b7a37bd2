//! The bytes that a connection has read, and the memory that they are read into.
//!
//! A large batch is never copied out of here, so its block lives as long as it does. Blocks are
//! then used again, by any connection: fresh memory costs a page fault for every 4 KiB.

use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};

/// Reads start small, so that an idle connection costs little, and grow while they come back full.
const MIN_READ_BYTES: usize = 512;

/// A block is room for one read of this size.
const MAX_READ_BYTES: usize = 512 * 1024;

/// As many as a broker's commit lets go of at once, and then some: 12 MiB.
const MAX_SPARE_BLOCKS: usize = 24;

static SPARE_BLOCKS: Mutex<Vec<BytesMut>> = Mutex::new(Vec::new());

/// A hold on a block. It is dropped after every other, and puts the block among the spare ones.
struct Block(BytesMut);

impl Drop for Block {
    fn drop(&mut self) {
        let mut spare = SPARE_BLOCKS.lock().unwrap();
        if spare.len() < MAX_SPARE_BLOCKS && self.0.try_reclaim(MAX_READ_BYTES) {
            spare.push(std::mem::take(&mut self.0));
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
    read_bytes: usize,
}

impl Inbound {
    pub fn new() -> Self {
        Self { bytes: BytesMut::new(), block: None, read_bytes: MIN_READ_BYTES }
    }

    /// Makes room for a read, and says how much there is.
    pub fn make_room(&mut self) -> usize {
        if self.bytes.capacity() - self.bytes.len() < self.read_bytes / 64 + MIN_READ_BYTES / 8 {
            if self.read_bytes == MAX_READ_BYTES && self.bytes.len() <= MAX_READ_BYTES / 2 {
                let spare = SPARE_BLOCKS.lock().unwrap().pop();
                let mut bytes = spare.unwrap_or_else(|| BytesMut::with_capacity(MAX_READ_BYTES));
                let block = Arc::new(Block(bytes.split()));
                bytes.extend_from_slice(&self.bytes);
                (self.bytes, self.block) = (bytes, Some(block));
            } else {
                self.bytes.reserve(self.read_bytes);
                self.block = None;
            }
        }
        self.bytes.capacity() - self.bytes.len()
    }

    pub fn note_read(&mut self, count: usize, room: usize) {
        if count == room && count >= self.read_bytes / 2 {
            self.read_bytes = MAX_READ_BYTES.min(self.read_bytes * 4);
        } else if count < self.read_bytes / 64 {
            self.read_bytes = MIN_READ_BYTES.max(self.read_bytes / 2);
        }
    }

    /// There is nothing to read for now, so a block that holds nothing can serve someone else.
    pub fn note_pause(&mut self) {
        if self.bytes.is_empty() && self.block.as_mut().and_then(Arc::get_mut).is_some() {
            (self.bytes, self.block) = (BytesMut::new(), None);
        }
    }

    /// Ties a batch that was split off these bytes to their block.
    pub fn lend(&self, batch: &mut Bytes) {
        if let Some(block) = self.block.clone() {
            *batch = Bytes::from_owner(Lent { batch: std::mem::take(batch), _block: block });
        }
    }
}
