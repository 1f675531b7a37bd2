//! Which segments exist, and how far they are committed.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::cursor::Cursor;
use crate::format::{Place, Point};
use crate::storage::Storage;

/// The distance between landmarks, and so about the most that a seek reads in vain.
const LANDMARK_BYTES: u64 = 256 * 1024;

/// One file of the journal, named `INDEX-SEQ-SALT.log` after its first group. The name alone
/// places it in the log, so opening a journal reads no segment but the last.
#[derive(Debug)]
pub struct Segment {
    pub(crate) start: Point,
    salt: u64,
    /// Readers stay below this, so they see only what is synced.
    committed_bytes: AtomicU64,
    /// Groups that a seek can start from, learnt while writing or reading.
    landmarks: Mutex<Vec<(Point, u64)>>,
}

impl Segment {
    pub(crate) fn new(start: Point) -> Self {
        Self::with_salt(start, getrandom::u64().expect("the system supplies random bytes"), 0)
    }

    fn with_salt(start: Point, salt: u64, bytes: u64) -> Self {
        Self { start, salt, committed_bytes: bytes.into(), landmarks: Mutex::new(vec![(start, 0)]) }
    }

    /// `None` for a file that is not a segment.
    pub(crate) fn from_file(name: &str, bytes: u64) -> Option<Self> {
        let (index, rest) = name.strip_suffix(".log")?.split_once('-')?;
        let (seq, salt) = rest.split_once('-')?;
        let start = Point { index: index.parse().ok()?, seq: seq.parse().ok()? };
        let segment = Self::with_salt(start, u64::from_str_radix(salt, 16).ok()?, bytes);
        (segment.name() == name).then_some(segment)
    }

    /// The file's name.
    pub fn name(&self) -> String {
        format!("{:014}-{:016}-{:016x}.log", self.start.index, self.start.seq, self.salt)
    }

    /// The lowest `seq` that it may hold.
    pub fn first_seq(&self) -> u64 {
        self.start.seq
    }

    /// Its committed length.
    pub fn bytes(&self) -> u64 {
        self.committed_bytes.load(Ordering::Acquire)
    }

    pub(crate) fn set_bytes(&self, bytes: u64) {
        self.committed_bytes.store(bytes, Ordering::Release);
    }

    pub(crate) fn place(&self, offset: u64) -> Place {
        Place { salt: self.salt, offset }
    }

    pub(crate) fn note_group(&self, start: Point, offset: u64) {
        let mut landmarks = self.landmarks.lock().unwrap();
        if landmarks.last().is_some_and(|(_, last)| offset >= last + LANDMARK_BYTES) {
            landmarks.push((start, offset));
        }
    }

    /// The last known group that begins at or before `seq`, with its offset.
    pub(crate) fn landmark_for(&self, seq: u64) -> (Point, u64) {
        let landmarks = self.landmarks.lock().unwrap();
        landmarks[landmarks.partition_point(|(start, _)| start.seq <= seq).saturating_sub(1)]
    }
}

#[derive(Debug)]
pub(crate) struct Catalog {
    /// Oldest first.
    pub segments: Vec<Arc<Segment>>,
    /// Changes under the same lock as the last segment's length.
    pub end: Point,
}

/// Reads what a [`Journal`](crate::Journal) has committed, from any thread. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Reader {
    pub(crate) storage: Arc<dyn Storage>,
    catalog: Arc<Mutex<Catalog>>,
}

impl Reader {
    pub(crate) fn new(storage: Arc<dyn Storage>, catalog: Catalog) -> Self {
        Self { storage, catalog: Arc::new(Mutex::new(catalog)) }
    }

    pub(crate) fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock().unwrap()
    }

    /// The segments, oldest first.
    pub fn segments(&self) -> Vec<Arc<Segment>> {
        self.catalog().segments.clone()
    }

    /// Whether reads wait for a device.
    pub fn is_blocking(&self) -> bool {
        self.storage.is_blocking()
    }

    /// A cursor over the records that take `seq` or any later one.
    pub fn cursor_at(&self, seq: u64) -> Cursor {
        let catalog = self.catalog();
        let holders = catalog.segments.partition_point(|segment| segment.start.seq <= seq);
        let segment = holders.checked_sub(1).map(|last| catalog.segments[last].clone());
        Cursor::at_seq(self.clone(), segment, seq)
    }

    /// A cursor over every record from the start of `segment`, those that take no `seq` included.
    pub fn cursor_from(&self, segment: Arc<Segment>) -> Cursor {
        Cursor::at_segment(self.clone(), segment)
    }

    /// Deletes a segment that is no longer being written. Cursors inside it read on to its end.
    pub fn remove(&self, segment: &Arc<Segment>) -> io::Result<()> {
        self.catalog().segments.retain(|other| !Arc::ptr_eq(other, segment));
        match self.storage.remove(&segment.name()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => self.storage.sync(),
        }
    }
}
