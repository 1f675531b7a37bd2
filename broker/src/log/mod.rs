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
mod replicated;
mod retained;
pub mod sessions;
mod sink;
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
use tracing::{error, warn};

pub use self::epochs::Epochs;
use self::record::Record;
pub use self::retained::{Retained, Usage};
pub use self::sink::Sink;
pub use self::state::State;

/// How stale the logged time may be when a record is written.
const CLOCK_STEP: Duration = Duration::from_millis(100);

/// The journal and the state, kept in step.
///
/// The state runs ahead of the disk by the pending group. That is safe because nothing learnt from
/// it leaves the broker before the group is synced, and a failed sync stops the broker.
/// A cluster's leader that is deposed meanwhile drops its state, and loads it again.
pub struct Log {
    pub sink: Sink,
    state: State,
    wall_clock: fn() -> SystemTime,
    /// A moment, and what the steady clock said then.
    clock_base: (Instant, u64),
    /// What it said when this run began.
    started_at: u64,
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
        let mut log = Self::new(Sink::Journal(journal), state, wall_clock);
        log.append_snapshot();
        log.commit_alone()?;
        log.begin_epoch(recovery.surviving_seq);
        log.commit_alone().map(|()| log)
    }

    fn new(sink: Sink, state: State, wall_clock: fn() -> SystemTime) -> Self {
        Self {
            sink,
            wall_clock,
            clock_base: (Instant::now(), state.steady),
            started_at: state.steady,
            state,
            after_sync: Vec::new(),
            encoded: Vec::new(),
            snapshot_bytes: 0,
        }
    }

    /// A single broker's journal, and a snapshot of its state.
    pub fn into_journal(self) -> (Journal, Vec<u8>) {
        let snapshot = self.snapshot();
        let Sink::Journal(journal) = self.sink else { panic!("the log is a cluster's") };
        (journal, snapshot)
    }

    /// Makes the pending group durable. `false` means that a cluster's leader was deposed before it
    /// knew of that, and that this log must be dropped.
    pub async fn commit(&mut self) -> io::Result<bool> {
        match &mut self.sink {
            Sink::Journal(journal) => journal.commit().map(|()| true),
            Sink::Replica(replica) => Ok(replica.commit(!self.after_sync.is_empty()).await),
        }
    }

    /// Gives a cluster's log back, for the next shift.
    pub fn close(mut self) -> io::Result<Option<Self>> {
        if let Sink::Replica(_) = self.sink {
            return Ok(Some(self));
        }
        self.note_time(Duration::ZERO);
        let Sink::Journal(journal) = self.sink else { return Ok(None) };
        journal.close().map(|()| None)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// The `seq` that the next event gets.
    pub fn head(&self) -> u64 {
        self.sink.next_seq()
    }

    /// The system's clock, in milliseconds since 1970.
    pub fn wall(&self) -> u64 {
        unix_millis((self.wall_clock)())
    }

    /// The clock of [`State::steady`].
    pub fn steady(&self) -> u64 {
        self.clock_base.1 + self.clock_base.0.elapsed().as_millis() as u64
    }

    /// What that said when this run began.
    pub fn started_at(&self) -> u64 {
        self.started_at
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

    /// Subscribers can now see all that is committed.
    pub fn release_replies(&mut self) {
        if let Sink::Replica(replica) = &self.sink {
            replica.note_shown();
        }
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
        let records = self.sink.segment_bytes().saturating_sub(self.snapshot_bytes);
        records >= segment_bytes.max(4 * self.snapshot_bytes)
    }

    /// Starts a new segment. Its snapshot must be committed before anything else is appended.
    pub fn roll(&mut self) -> io::Result<()> {
        self.sink.roll()?;
        self.append_snapshot();
        Ok(())
    }

    fn commit_alone(&mut self) -> io::Result<()> {
        if let Sink::Journal(journal) = &mut self.sink { journal.commit() } else { Ok(()) }
    }

    /// All below `first_seq` is accounted for.
    fn begin_epoch(&mut self, first_seq: u64) {
        let (wall, state) = (self.wall(), &self.state);
        let downtime = if state.wall == 0 { 0 } else { wall.saturating_sub(state.wall) };
        let (epoch, steady) = (state.epochs.make_next(wall), state.steady + downtime);
        (self.clock_base, self.started_at) = ((Instant::now(), steady), steady);
        self.write(Record::Started { epoch, first_seq, downtime }, None);
        self.write(Record::Clock { steady, wall }, None);
    }

    fn write(&mut self, record: Record, listed: Option<(&Batch, Listing)>) -> u64 {
        self.encoded.clear();
        control::encode(&record, &mut self.encoded);
        let batch = listed.as_ref().map(|(batch, _)| *batch);
        let seq = self.sink.append(&self.encoded, listed);
        self.state.apply(seq, record, batch);
        seq
    }

    fn snapshot(&self) -> Vec<u8> {
        let mut encoded = Vec::new();
        control::encode(&(Record::Snapshot, &self.state), &mut encoded);
        encoded
    }

    fn append_snapshot(&mut self) {
        let encoded = self.snapshot();
        self.sink.append(&encoded, None);
        self.snapshot_bytes = encoded.len() as u64;
    }
}
