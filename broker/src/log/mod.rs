//! The records, and the state that follows from them.

mod epochs;
mod publishers;
pub mod record;
mod replay;
mod state;
mod timeline;

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use holdline_journal::Journal;
use holdline_journal::storage::Storage;
use holdline_protocol::batch::Batch;
use holdline_protocol::control;
use holdline_protocol::position::unix_millis;
use tracing::{error, info, warn};

pub use self::epochs::Epochs;
use self::record::Record;
pub use self::state::State;

/// The journal and the state, kept in step.
///
/// The state runs ahead of the disk by the pending group. That is safe because nothing learnt from
/// it leaves the broker before the group is synced, and a failed sync stops the broker.
pub struct Log {
    pub journal: Journal,
    state: State,
    encoded: Vec<u8>,
    snapshot_bytes: u64,
}

pub fn now_millis() -> u64 {
    unix_millis(SystemTime::now())
}

impl Log {
    /// Recovers the log, and begins a new epoch in it.
    pub fn open(storage: Arc<dyn Storage>) -> io::Result<Self> {
        let (journal, recovery) = Journal::open(storage)?;
        if recovery.torn_bytes > 0 {
            warn!(bytes = recovery.torn_bytes, "cut an unfinished write from the end of the log");
        }
        if recovery.lost_end {
            error!("the end of the log is missing or damaged; subscribers will be told of the gap");
        }
        let state = replay::rebuild_state(journal.reader())?;
        let mut log = Self { journal, state, encoded: Vec::new(), snapshot_bytes: 0 };
        let epoch = log.state.epochs.make_next(now_millis());
        log.append_snapshot();
        log.append(Record::Started { epoch, first_seq: recovery.surviving_seq }, None);
        log.journal.commit()?;
        info!(next_seq = log.journal.next_seq(), "opened the log");
        Ok(log)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Adds a record to the pending group and applies it. Returns the batch's first `seq`.
    pub fn append(&mut self, record: Record, batch: Option<&Batch>) -> u64 {
        let (span, attachment) = batch.map_or((0, &[][..]), |batch| (batch.span(), batch.bytes()));
        self.encoded.clear();
        control::encode(&record, &mut self.encoded);
        let seq = self.journal.append(span, &[&self.encoded, attachment]);
        self.state.apply(seq, record, attachment);
        seq
    }

    /// What the segment being written holds beyond its snapshot.
    pub fn bytes_since_snapshot(&self) -> u64 {
        self.journal.segment_bytes() - self.snapshot_bytes
    }

    /// Starts a new segment, which opens with a snapshot.
    pub fn roll(&mut self) -> io::Result<()> {
        self.journal.roll()?;
        self.append_snapshot();
        self.journal.commit()
    }

    fn append_snapshot(&mut self) {
        let mut encoded = Vec::new();
        control::encode(&(Record::Snapshot, &self.state), &mut encoded);
        self.journal.append(0, &[&encoded]);
        self.snapshot_bytes = encoded.len() as u64;
    }
}
