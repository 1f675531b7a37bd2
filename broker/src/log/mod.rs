//! The records, and the state that follows from them.

mod dead_letters;
mod epochs;
pub mod horizon;
mod idempotency;
pub mod listing;
pub mod names;
mod owners;
mod publishers;
pub mod record;
pub mod replay;
mod retained;
pub mod sessions;
mod state;
mod timeline;
pub mod topic_keys;
pub mod workers;

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdline_journal::storage::Storage;
use holdline_journal::{Journal, Listing};
use holdline_protocol::batch::Batch;
use holdline_protocol::control;
use holdline_protocol::position::unix_millis;
use tokio::time::Instant;
use tracing::{error, info, warn};

pub use self::epochs::Epochs;
use self::record::Record;
pub use self::retained::{Retained, Usage};
pub use self::state::State;

/// How stale the logged time may be when a record is written.
const CLOCK_STEP: Duration = Duration::from_millis(100);

/// The journal and the state, kept in step.
///
/// The state runs ahead of the disk by the pending group. That is safe because nothing learnt from
/// it leaves the broker before the group is synced, and a failed sync stops the broker.
pub struct Log {
    pub journal: Journal,
    state: State,
    wall_clock: fn() -> SystemTime,
    /// A moment, and what the steady clock said then.
    started: (Instant, u64),
    after_sync: Vec<Box<dyn FnOnce() + Send>>,
    encoded: Vec<u8>,
    snapshot_bytes: u64,
}

impl Log {
    /// Recovers the log, and begins a new epoch in it.
    pub fn open(storage: Arc<dyn Storage>, wall_clock: fn() -> SystemTime) -> io::Result<Self> {
        let (journal, recovery) = Journal::open(storage)?;
        if recovery.torn_bytes > 0 {
            warn!(bytes = recovery.torn_bytes, "cut an unfinished write from the end of the log");
        }
        if recovery.lost_seal {
            warn!("the seal is missing or damaged; writing a new one");
        }
        if recovery.lost_end {
            error!("the end of the log is missing or damaged; subscribers will be told of the gap");
        }
        let (mut state, lost_state) = replay::rebuild_state(journal.reader())?;
        state.is_retention_suspended |= lost_state || recovery.lost_end;
        let wall = unix_millis(wall_clock());
        let downtime = if state.wall == 0 { 0 } else { wall.saturating_sub(state.wall) };
        let (epoch, steady) = (state.epochs.make_next(wall), state.steady + downtime);
        let mut log = Self {
            journal,
            state,
            wall_clock,
            started: (Instant::now(), steady),
            after_sync: Vec::new(),
            encoded: Vec::new(),
            snapshot_bytes: 0,
        };
        log.append_snapshot();
        log.journal.commit()?;
        log.write(Record::Started { epoch, first_seq: recovery.surviving_seq, downtime }, None);
        log.write(Record::Clock { steady, wall }, None);
        log.journal.commit()?;
        info!(next_seq = log.head(), "opened the log");
        Ok(log)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// The `seq` that the next event gets.
    pub fn head(&self) -> u64 {
        self.journal.next_seq()
    }

    /// The system's clock, in milliseconds since 1970.
    pub fn wall(&self) -> u64 {
        unix_millis((self.wall_clock)())
    }

    /// The clock of [`State::steady`].
    pub fn steady(&self) -> u64 {
        self.started.1 + self.started.0.elapsed().as_millis() as u64
    }

    /// What that said when this run began.
    pub fn started_at(&self) -> u64 {
        self.started.1
    }

    /// About how long ago `seq` was stored, in milliseconds, if it has been.
    pub fn age_of(&self, seq: u64) -> Option<u64> {
        let time = self.state.timeline.time_of(seq).filter(|_| seq < self.head())?;
        Some(self.steady().saturating_sub(time))
    }

    /// Logs the time, if it is more than `step` since that was done.
    pub fn note_time(&mut self, step: Duration) {
        let steady = self.steady();
        if steady.saturating_sub(self.state.steady) >= step.as_millis() as u64 {
            self.write(Record::Clock { steady, wall: self.wall() }, None);
        }
    }

    /// Adds a record to the pending group and applies it. Returns the batch's first `seq`.
    pub fn append(&mut self, record: Record, batch: Option<(&Batch, Listing)>) -> u64 {
        self.note_time(CLOCK_STEP);
        self.write(record, batch)
    }

    pub fn change(&mut self, name: names::NameId, change: names::Change) {
        self.append(Record::Name(name, change), None);
    }

    /// Holds back `reply` until all that has been appended is durable.
    pub fn after_sync(&mut self, reply: impl FnOnce() + Send + 'static) {
        self.after_sync.push(Box::new(reply));
    }

    pub fn release_replies(&mut self) {
        self.after_sync.drain(..).for_each(|reply| reply());
    }

    /// The subscriptions that records have changed since the last call.
    pub fn take_changed_names(&mut self) -> Vec<names::NameId> {
        self.state.names.take_changed()
    }

    /// The window is a setting, not a record, so a start may remember a little more than it needs.
    pub fn forget_idempotency_keys(&mut self, window: Duration, most: usize) {
        let oldest =
            self.steady().saturating_sub((window.saturating_add(CLOCK_STEP)).as_millis() as u64);
        self.state.idempotency.forget(oldest, most);
    }

    /// Whether the segment being written is due to end. Snapshots take at most a fifth of the log.
    pub fn is_segment_full(&self, segment_bytes: u64) -> bool {
        let records = self.journal.segment_bytes().saturating_sub(self.snapshot_bytes);
        records >= segment_bytes.max(4 * self.snapshot_bytes)
    }

    /// Starts a new segment. Its snapshot must be committed before anything else is appended.
    pub fn roll(&mut self) -> io::Result<()> {
        self.journal.roll()?;
        self.append_snapshot();
        Ok(())
    }

    fn write(&mut self, record: Record, batch: Option<(&Batch, Listing)>) -> u64 {
        let (batch, listing) = batch.unzip();
        let (span, attachment) = batch.map_or((0, &[][..]), |batch| (batch.span(), batch.bytes()));
        self.encoded.clear();
        control::encode(&record, &mut self.encoded);
        let listing = listing.map(|listing| listing::complete(listing, &self.encoded));
        let seq = self.journal.append_listed(span, &[&self.encoded, attachment], listing);
        self.state.apply(seq, record, batch);
        seq
    }

    fn append_snapshot(&mut self) {
        let mut encoded = Vec::new();
        control::encode(&(Record::Snapshot, &self.state), &mut encoded);
        self.journal.append(0, &[&encoded]);
        self.snapshot_bytes = encoded.len() as u64;
    }
}
