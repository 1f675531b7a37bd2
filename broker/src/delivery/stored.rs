//! A committed batch, and the pieces in which subscribers take the log.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use holdline_protocol::batch::{Batch, Directory, Slot};
use holdline_protocol::position::Gap;

use super::router::Routing;
use crate::limits::BATCH_OVERHEAD_BYTES;
use crate::log::record::Stamp;

/// A committed batch.
pub struct Stored {
    pub(super) first_seq: u64,
    pub(super) stamp: Stamp,
    pub(super) batch: Batch,
    pub(super) routing: Routing,
    /// Made by the first subscriber that wants only a part.
    directory: OnceLock<Box<Directory>>,
}

impl Stored {
    pub fn new(first_seq: u64, stamp: Stamp, batch: Batch, routing: Routing) -> Self {
        Self { first_seq, stamp, batch, routing, directory: OnceLock::new() }
    }

    pub(super) fn end_seq(&self) -> u64 {
        self.first_seq + u64::from(self.batch.span())
    }

    /// The events of the topic with this index, in no order.
    pub(super) fn slots_of(&self, topic: u32) -> impl Iterator<Item = Slot> {
        let make = || Box::new(Directory::of(&self.batch));
        let (whole, listed) = match self.has_many_topics() {
            true => (None, Some(self.directory.get_or_init(make).slots_of(&self.batch, topic))),
            false => (Some(self.batch.slots()), None),
        };
        whole.into_iter().flatten().chain(listed.into_iter().flatten())
    }

    /// About the most memory that it holds.
    pub(super) fn cost(&self) -> usize {
        let directory = if self.has_many_topics() { Directory::bytes_for(&self.batch) } else { 0 };
        self.batch.memory_bytes() + self.routing.bytes() + directory + BATCH_OVERHEAD_BYTES
    }

    fn has_many_topics(&self) -> bool {
        self.batch.topics().len() > 1
    }
}

/// The next piece of the log.
#[derive(Clone)]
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
