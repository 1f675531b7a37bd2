//! The journal that holds an outbox, and its room.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use holdline_journal::storage::Storage;
use holdline_journal::{Journal, Reader, is_full, keep_reserve};
use holdline_protocol::control;

use super::OutboxStatus;
use super::ledger::{Ledger, MAGIC, Record};
use crate::Error;
use crate::publisher::Label;

const MIB: u64 = 1024 * 1024;

/// Opening an outbox reads about this much.
const SEGMENT_BYTES: u64 = 16 * MIB;

/// Given up if something else fills the disk, so that the outbox can still drain.
const RESERVE_BYTES: u64 = MIB;

/// The separate runs of rejected events. They are in each checkpoint; past this the outbox is full.
const MAX_REJECTIONS: usize = 1_000_000;

pub(crate) struct Store {
    pub(super) journal: Journal,
    pub(super) ledger: Ledger,
    /// When it was opened.
    pub found_damage: bool,
    max_bytes: u64,
    pub(super) segment_bytes: u64,
    /// The size of all but the newest segment.
    pub(super) older_bytes: u64,
    /// The first indexes of segments that this run has thinned down to their rejected events.
    pub(super) thinned: BTreeSet<u64>,
    /// Events were last found waiting for room.
    pub(super) lacks_room: bool,
    checkpoint_bytes: u64,
    has_reserve: bool,
}

impl Store {
    pub fn open(storage: Arc<dyn Storage>, max_bytes: u64) -> Result<Self, Error> {
        if max_bytes < MIB {
            return Err(Error::Setting("an outbox's limit must be at least 1 MiB"));
        }
        let open = || {
            let (journal, recovery) = Journal::open(storage)?;
            let (ledger, found_damage) = Ledger::rebuild(journal.reader(), &recovery)?;
            let mut store = Self {
                ledger,
                found_damage,
                older_bytes: journal.reader().bytes(),
                journal,
                max_bytes,
                segment_bytes: SEGMENT_BYTES.min(max_bytes / 16),
                thinned: BTreeSet::new(),
                lacks_room: false,
                checkpoint_bytes: 0,
                has_reserve: false,
            };
            store.append_checkpoint();
            Ok(store)
        };
        open().map_err(Error::Outbox)
    }

    pub(super) fn reader(&self) -> &Reader {
        self.journal.reader()
    }

    pub fn status(&self) -> OutboxStatus {
        self.ledger.status(self.older_bytes + self.journal.segment_bytes())
    }

    /// How much may be written now. It stops short of the limit and of a full disk, so that there
    /// is always room to note what the broker has confirmed.
    pub(super) fn room(&mut self) -> io::Result<u64> {
        if self.ledger.rejected.len() >= MAX_REJECTIONS {
            return Ok(0);
        }
        let own = (self.max_bytes - self.segment_bytes).saturating_sub(self.status().bytes);
        let (storage, reserve) =
            (self.journal.reader().storage(), RESERVE_BYTES.min(self.segment_bytes));
        let Some(free) = storage.free_bytes() else { return Ok(own) };
        let spare = free.saturating_sub(2 * reserve);
        self.has_reserve =
            spare > 0 && (self.has_reserve || keep_reserve(storage, reserve as usize)?);
        Ok(own.min(spare))
    }

    /// Returns the `seq` of its first event.
    pub(super) fn append_batch(&mut self, label: Label, count: u32, batch: &[u8]) -> u64 {
        self.append(
            Record::Batch { label, events_before: self.ledger.written_events },
            count,
            batch,
        )
    }

    pub(super) fn append(&mut self, record: Record, span: u32, batch: &[u8]) -> u64 {
        let mut encoded = Vec::new();
        control::encode(&record, &mut encoded);
        self.ledger.apply(record, span);
        self.journal.append(span, &[&encoded, batch])
    }

    /// False if the disk is full; the records then stay pending.
    pub(super) fn commit(&mut self) -> io::Result<bool> {
        match self.journal.commit() {
            Err(error) if is_full(&error) => Ok(false),
            committed => committed.map(|()| true),
        }
    }

    pub(super) fn is_segment_full(&self) -> bool {
        self.journal.segment_bytes()
            >= self.checkpoint_bytes + self.segment_bytes.max(4 * self.checkpoint_bytes)
    }

    pub(super) fn roll(&mut self) -> io::Result<()> {
        self.older_bytes += self.journal.segment_bytes();
        self.journal.roll()?;
        self.append_checkpoint();
        self.journal.commit()
    }

    pub(super) fn discard_rejected(&mut self) -> io::Result<u64> {
        let count = self.status().rejected;
        self.append(Record::Cleared { before: u64::MAX }, 0, &[]);
        self.journal.commit()?;
        self.tidy()?;
        Ok(count)
    }

    pub(super) fn close(self) -> io::Result<()> {
        self.journal.close()
    }

    fn append_checkpoint(&mut self) {
        self.append(Record::Checkpoint(MAGIC, self.ledger.clone()), 0, &[]);
        self.checkpoint_bytes = self.journal.pending_bytes() as u64;
    }
}
