//! The memory that a subscription holds while its client is not reading.

use holdline_protocol::error::ErrorCode;

use super::{Piece, Source, Subscription};
use crate::limits::{BATCH_OVERHEAD_BYTES, FETCH_BYTES, LEAN_FETCH_BYTES};

impl Subscription {
    /// How much a front end should queue for one write.
    pub fn portion_bytes(&self) -> usize {
        if self.tab.payer.is_short() { LEAN_FETCH_BYTES } else { FETCH_BYTES }
    }

    /// Counts what it holds. A front end calls this before each wait, and says whether that wait is
    /// for the next delivery. If not, and memory is short, it lets go of what it can read again.
    pub fn settle_memory(&mut self, is_reading: bool) -> Result<(), ErrorCode> {
        let is_plain = |piece: &Piece| matches!(piece, Piece::Batch(_));
        if is_reading {
            self.tab.note_progress();
        } else if self.tab.payer.is_short()
            && self.retained.is_empty()
            && !self.pieces.is_empty()
            && self.pieces.iter().all(is_plain)
        {
            (self.fetched, self.source) = (self.position().seq + 1, Source::Tail);
            self.pieces = Default::default();
        }
        let batches = self.pieces.iter().filter_map(|piece| match piece {
            Piece::Batch(stored) | Piece::Retained(stored) => Some(stored.batch.bytes()),
            _ => None,
        });
        let reading = if matches!(self.source, Source::Reading(_) | Source::ReadingRetained(_))
            && !is_reading
        {
            FETCH_BYTES
        } else {
            0
        };
        let own = self.filters.memory_bytes
            + self.retained.capacity() * size_of::<u64>()
            + self.pieces.len() * BATCH_OVERHEAD_BYTES
            + reading;
        self.tab.hold_shared(own, batches)
    }
}
