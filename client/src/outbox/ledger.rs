//! An outbox's records, and the state that follows from them. The order of variants and fields is
//! the disk format.
//!
//! ```text
//! record = control [batch]      the journal gives each event of a batch a seq of the outbox's own
//! ```

use std::io;
use std::ops::Range;

use bytes::Bytes;
use holdline_journal::{Entry, Reader, Recovery};
use holdline_protocol::control;
use holdline_protocol::error::ErrorCode;
use serde::{Deserialize, Serialize};

use super::OutboxStatus;
use crate::publisher::Label;

const MAX_DECODED_BYTES: usize = 1 << 28;

/// Tells an outbox from a broker's log, which has the same kind of files.
pub(super) const MAGIC: [u8; 4] = *b"OUTB";

#[derive(Serialize, Deserialize)]
pub(super) enum Record {
    /// The whole state. One opens each segment.
    Checkpoint([u8; 4], Ledger),
    /// `events_before` makes the count exact although `seq`s skip.
    Batch { label: Label, events_before: u64 },
    /// The broker has answered for all before this place.
    Settled { through: Mark, rejected: Vec<Rejection>, found_damage: bool },
    /// The rejected events below this `seq` have been retried or discarded.
    Cleared { before: u64 },
}

/// A place between two batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub seq: u64,
    pub events: u64,
}

/// Neighbouring events that the broker refused for one reason.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Rejection {
    pub seqs: Range<u64>,
    pub code: ErrorCode,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Ledger {
    pub written_events: u64,
    pub settled: Mark,
    /// In order.
    pub rejected: Vec<Rejection>,
    rejected_events: u64,
    pub is_damaged: bool,
}

pub(super) fn decode(stored: &holdline_journal::Record) -> io::Result<(Record, Bytes)> {
    match control::decode::<Record, MAX_DECODED_BYTES>(&stored.bytes) {
        Ok((Record::Checkpoint(magic, _), _)) if magic != MAGIC => None,
        Ok((record, length)) => Some((record, stored.bytes.slice(length..))),
        Err(_) => None,
    }
    .ok_or_else(|| {
        io::Error::other("the directory holds something else, or a later release wrote it")
    })
}

impl Ledger {
    /// Also says whether it met damage.
    pub fn rebuild(reader: &Reader, recovery: &Recovery) -> io::Result<(Self, bool)> {
        let (checkpoint, mut cursor) = reader.newest_snapshot(|first| match decode(first)?.0 {
            Record::Checkpoint(_, ledger) => Ok(Some(ledger)),
            _ => Ok(None),
        })?;
        let mut ledger = checkpoint.unwrap_or_default();
        let mut has_met_loss = false;
        while let Some(entry) = cursor.read()? {
            let Entry::Record(stored) = entry else {
                has_met_loss = true;
                continue;
            };
            match decode(&stored)?.0 {
                // The lost record may have listed refusals. A resend hears them again.
                Record::Settled { .. } if has_met_loss => {}
                record => ledger.apply(record, stored.span),
            }
        }
        let found_damage = has_met_loss || recovery.lost_end;
        ledger.is_damaged |= found_damage;
        Ok((ledger, found_damage))
    }

    pub fn apply(&mut self, record: Record, span: u32) {
        match record {
            Record::Checkpoint(..) => {}
            Record::Batch { events_before, .. } => {
                self.written_events = events_before + u64::from(span)
            }
            Record::Settled { through, rejected, found_damage } => {
                (self.settled, self.written_events) =
                    (through, self.written_events.max(through.events));
                self.is_damaged |= found_damage;
                for new in rejected {
                    self.rejected_events += new.seqs.end - new.seqs.start;
                    match self.rejected.last_mut() {
                        Some(last) if (last.seqs.end, last.code) == (new.seqs.start, new.code) => {
                            last.seqs.end = new.seqs.end
                        }
                        _ => self.rejected.push(new),
                    }
                }
            }
            Record::Cleared { before } => {
                let gone = self.rejected.partition_point(|one| one.seqs.end <= before);
                self.rejected_events -= self
                    .rejected
                    .drain(..gone)
                    .map(|one| one.seqs.end - one.seqs.start)
                    .sum::<u64>();
                if let Some(first) =
                    self.rejected.first_mut().filter(|first| first.seqs.start < before)
                {
                    self.rejected_events -=
                        before - std::mem::replace(&mut first.seqs.start, before);
                }
                if before == u64::MAX {
                    self.is_damaged = false;
                }
            }
        }
    }

    /// The first rejection that reaches into `seqs`.
    pub fn rejection_within(&self, seqs: &Range<u64>) -> Option<&Rejection> {
        let next =
            self.rejected.get(self.rejected.partition_point(|one| one.seqs.end <= seqs.start))?;
        (next.seqs.start < seqs.end).then_some(next)
    }

    pub fn status(&self, bytes: u64) -> OutboxStatus {
        let events = self.written_events.saturating_sub(self.settled.events);
        OutboxStatus { events, rejected: self.rejected_events, is_damaged: self.is_damaged, bytes }
    }
}
