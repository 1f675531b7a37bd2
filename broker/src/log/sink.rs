//! Where records go: to a single broker's own journal, or to a cluster.

use std::io;
use std::sync::Arc;

use futures_util::future::{self, Either};
use holdline_journal::{Journal, Listing, Reader, Segment};
use holdline_protocol::batch::Batch;

use super::listing::complete;
use crate::cluster::{DamageWatch, Group, Replica};

pub enum Sink {
    Journal(Journal),
    Replica(Replica),
}

impl Sink {
    /// Whether records may be added here.
    pub fn leads(&self) -> bool {
        match self {
            Self::Journal(_) => true,
            Self::Replica(replica) => replica.leads(),
        }
    }

    pub fn reader(&self) -> &Reader {
        match self {
            Self::Journal(journal) => journal.reader(),
            Self::Replica(replica) => replica.reader(),
        }
    }

    pub fn replica(&self) -> Option<&Replica> {
        if let Self::Replica(replica) = self { Some(replica) } else { None }
    }

    /// In a cluster, damage is mended instead of passed over.
    pub fn damage(&self) -> Option<Arc<DamageWatch>> {
        self.replica().map(Replica::damage)
    }

    /// Those that the state has reached.
    pub fn segments(&self) -> Vec<Arc<Segment>> {
        match self {
            Self::Journal(journal) => journal.reader().segments(),
            Self::Replica(replica) => replica.segments(),
        }
    }

    pub fn next_seq(&self) -> u64 {
        match self {
            Self::Journal(journal) => journal.next_seq(),
            Self::Replica(replica) => replica.next_seq(),
        }
    }

    pub fn pending_bytes(&self) -> usize {
        match self {
            Self::Journal(journal) => journal.pending_bytes(),
            Self::Replica(replica) => replica.pending_bytes(),
        }
    }

    pub fn segment_bytes(&self) -> u64 {
        match self {
            Self::Journal(journal) => journal.segment_bytes(),
            Self::Replica(replica) => replica.progress().segment_bytes,
        }
    }

    pub fn written_bytes(&self) -> u64 {
        match self {
            Self::Journal(journal) => journal.written_bytes(),
            Self::Replica(replica) => replica.progress().written_bytes,
        }
    }

    /// Returns the record's first `seq`.
    pub(super) fn append(&mut self, control: &[u8], batch: Option<(&Batch, Listing)>) -> u64 {
        let (batch, listing) = batch.unzip();
        match self {
            Self::Journal(journal) => {
                let (span, attachment) =
                    batch.map_or((0, &[][..]), |one| (one.span(), one.bytes()));
                let listing = listing.map(|listing| complete(listing, control));
                journal.append_listed(span, &[control, attachment], listing)
            }
            Self::Replica(replica) => replica.append(control, batch),
        }
    }

    pub(super) fn roll(&mut self) -> io::Result<()> {
        match self {
            Self::Journal(journal) => return journal.roll(),
            Self::Replica(replica) => replica.roll(),
        }
        Ok(())
    }

    /// Vouches for the last commit. In a cluster, the store does that.
    pub fn seal(&mut self) -> io::Result<()> {
        match self {
            Self::Journal(journal) if !journal.is_sealed() => journal.seal(),
            _ => Ok(()),
        }
    }

    /// Whether `segment` and those before it may be rewritten now.
    pub fn release(
        &self,
        segment: &Segment,
        needs_room: bool,
    ) -> impl Future<Output = bool> + use<> {
        match self {
            Self::Journal(_) => Either::Left(future::ready(true)),
            Self::Replica(replica) => Either::Right(replica.release(segment, needs_room)),
        }
    }

    /// The next groups that another node has had committed. Cancel safe.
    pub async fn next_committed(&mut self) -> io::Result<Vec<Group>> {
        match self {
            Self::Journal(_) => future::pending().await,
            Self::Replica(replica) => replica.next_committed().await,
        }
    }
}
