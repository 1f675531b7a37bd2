//! A committed batch, and the pieces in which subscribers take the log.

use std::ops::Range;
use std::sync::Arc;

use holdline_protocol::batch::Batch;

use super::router::Routing;
use crate::limits::BATCH_OVERHEAD_BYTES;

/// A committed batch.
pub struct Stored {
    pub(super) first_seq: u64,
    pub(super) stored_at: u64,
    pub(super) possible_repeat: bool,
    pub(super) batch: Batch,
    /// Which filters matched it when it was committed. Batches from disk have none.
    pub(super) routing: Option<Routing>,
}

impl Stored {
    pub fn new(first_seq: u64, stored_at: u64, possible_repeat: bool, batch: Batch) -> Self {
        Self { first_seq, stored_at, possible_repeat, batch, routing: None }
    }

    pub(super) fn end_seq(&self) -> u64 {
        self.first_seq + u64::from(self.batch.span())
    }

    /// About the memory that it holds.
    pub(super) fn cost(&self) -> usize {
        let routing = self.routing.as_ref().map_or(0, Routing::bytes);
        self.batch.memory_bytes() + routing + BATCH_OVERHEAD_BYTES
    }
}

/// The next piece of the log.
pub(super) enum Piece {
    Batch(Arc<Stored>),
    /// `seq`s that were removed or are damaged.
    Missing(Range<u64>),
}
