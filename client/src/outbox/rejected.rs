//! The events that the broker refused. They stay where they were written, and the ledger lists
//! them.

use std::io;

use holdline_journal::{Cursor, Entry, Reader};
use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::error::{ErrorCode, ProtocolError};

use super::ledger::{Ledger, decode};

/// An event in an outbox that the broker refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RejectedEvent {
    /// Its topic.
    pub topic: String,
    /// Its key, if it has one.
    pub key: Option<String>,
    /// Its payload.
    pub payload: Vec<u8>,
    /// Why the broker refused it.
    pub reason: ProtocolError,
}

/// One stored batch, and those of its events that are rejected.
pub(super) struct Found {
    pub batch: Batch,
    pub slots: Vec<(Slot, ErrorCode)>,
    pub end_seq: u64,
}

/// Walks the batches that hold rejected events.
#[derive(Default)]
pub(super) struct Walk {
    cursor: Option<Cursor>,
    /// Some rejected event could not be read.
    pub has_met_damage: bool,
}

impl Walk {
    pub fn next(&mut self, reader: &Reader, ledger: &Ledger) -> io::Result<Option<Found>> {
        loop {
            let from = self.cursor.as_ref().map_or(0, Cursor::next_seq);
            let Some(next) = ledger.rejection_within(&(from..u64::MAX)) else { return Ok(None) };
            // A seek reads about as much as a full batch has events.
            self.cursor.take_if(|_| next.seqs.start > from + 8192);
            let stored = match self
                .cursor
                .get_or_insert_with(|| reader.cursor_at(next.seqs.start))
                .read()?
            {
                Some(Entry::Record(stored)) if stored.span > 0 => stored,
                Some(Entry::Lost(loss)) => {
                    self.has_met_damage |= ledger.rejection_within(&loss.seqs).is_some();
                    continue;
                }
                Some(Entry::Record(_)) => continue,
                None => return Ok(None),
            };
            let batch = Batch::parse(decode(&stored)?.1).map_err(io::Error::other)?;
            let with_code = |slot: Slot| {
                let seq = stored.seq + u64::from(slot.offset);
                Some((slot, ledger.rejection_within(&(seq..seq + 1))?.code))
            };
            let slots = Vec::from_iter(batch.slots().filter_map(with_code));
            if !slots.is_empty() {
                return Ok(Some(Found { batch, slots, end_seq: stored.end_seq() }));
            }
        }
    }
}

pub(super) fn list(
    reader: &Reader,
    ledger: &Ledger,
    most: usize,
) -> io::Result<Vec<RejectedEvent>> {
    let (mut walk, mut events) = (Walk::default(), Vec::new());
    while events.len() < most
        && let Some(Found { batch, slots, .. }) = walk.next(reader, ledger)?
    {
        events.extend(slots.iter().take(most - events.len()).map(|(slot, code)| RejectedEvent {
            topic: batch.topic(slot).as_str().to_owned(),
            key: batch.metadata(slot).key().map(str::to_owned),
            payload: batch.payload(slot).to_vec(),
            reason: (*code).into(),
        }));
    }
    Ok(events)
}
