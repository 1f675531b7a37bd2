//! A committed batch, and the pieces in which subscribers take the log.

use std::ops::Range;
use std::sync::Arc;

use holdline_protocol::batch::Batch;
use holdline_protocol::position::Gap;

use super::router::Routing;
use crate::limits::BATCH_OVERHEAD_BYTES;
use crate::log::record::Stamp;

/// A committed batch.
pub struct Stored {
    pub(super) first_seq: u64,
    pub(super) stamp: Stamp,
    pub(super) batch: Batch,
    /// Which filters matched it when it was committed. Batches from disk have none.
    pub(super) routing: Option<Routing>,
}

impl Stored {
    pub fn new(first_seq: u64, stamp: Stamp, batch: Batch) -> Self {
        Self { first_seq, stamp, batch, routing: None }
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
    /// Retained events that are already chosen for this subscriber.
    Retained(Arc<Stored>),
    Missing(Gap),
    /// `seq`s that are passed over, after their gap.
    Skipped(Range<u64>),
    /// The count of events left out of the batch before.
    Expired {
        events: u32,
        seqs: Range<u64>,
    },
}

impl Piece {
    pub fn first_seq(&self) -> u64 {
        match self {
            Self::Batch(stored) | Self::Retained(stored) => stored.first_seq,
            Self::Missing(gap) => gap.first,
            Self::Skipped(seqs) | Self::Expired { seqs, .. } => seqs.start,
        }
    }
}
