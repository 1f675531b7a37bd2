//! One file of the journal.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::format::{GroupHeader, Place, Point};

/// The distance between landmarks, and so about the most that a seek reads in vain.
const LANDMARK_BYTES: u64 = 256 * 1024;

/// One file of the journal, named `INDEX-SEQ-SALT.log` after its first group. The name alone
/// places it in the log, so opening a journal reads no segment but the last.
///
/// One that replaces others is `INDEX-SEQ-SALT-END.log`, where `END` is the index after theirs.
#[derive(Debug)]
pub struct Segment {
    pub(crate) start: Point,
    pub(crate) replaces_until: Option<u64>,
    salt: u64,
    /// Readers stay below this, so they see only what is synced.
    committed_bytes: AtomicU64,
    /// Groups that a seek can start from, learnt while writing or reading.
    landmarks: Mutex<Vec<(Point, u64)>>,
    /// Zero if it has no index.
    index_bytes: AtomicU64,
    is_index_tried: AtomicBool,
    is_replaced: AtomicBool,
    is_damaged: AtomicBool,
}

impl Segment {
    pub(crate) fn new(start: Point, replaces_until: Option<u64>) -> Self {
        Self {
            start,
            replaces_until,
            salt: getrandom::u64().expect("the system supplies random bytes"),
            committed_bytes: 0.into(),
            landmarks: Mutex::new(vec![(start, 0)]),
            index_bytes: 0.into(),
            is_index_tried: false.into(),
            is_replaced: false.into(),
            is_damaged: false.into(),
        }
    }

    /// `None` for a file that is not a segment.
    pub(crate) fn from_file(name: &str, bytes: u64) -> Option<Self> {
        let mut parts = name.strip_suffix(".log")?.split('-');
        let start = Point { index: parts.next()?.parse().ok()?, seq: parts.next()?.parse().ok()? };
        let salt = u64::from_str_radix(parts.next()?, 16).ok()?;
        let replaces_until = parts.next().map(str::parse).transpose().ok()?;
        let segment =
            Self { salt, committed_bytes: bytes.into(), ..Self::new(start, replaces_until) };
        (segment.name() == name).then_some(segment)
    }

    /// The file's name.
    pub fn name(&self) -> String {
        let end = self.replaces_until.map(|end| format!("-{end}")).unwrap_or_default();
        format!("{:014}-{:016}-{:016x}{end}.log", self.start.index, self.start.seq, self.salt)
    }

    /// The index of its first group.
    pub fn first_index(&self) -> u64 {
        self.start.index
    }

    /// Whether [`Reader::rewrite`](crate::Reader::rewrite) made it.
    pub fn is_rewritten(&self) -> bool {
        self.replaces_until.is_some()
    }

    /// Whether it is mostly padding, judged by its groups up to those of the `next` segment.
    pub fn is_padded(&self, next: &Self) -> bool {
        let groups = next.start.index - self.start.index;
        !self.is_rewritten()
            && self.bytes() < groups.saturating_mul(2 * crate::storage::BLOCK_BYTES as u64)
    }

    /// Only in a rewritten one do several groups share an index.
    pub(crate) fn may_hold(
        &self,
        GroupHeader { start, end, .. }: &GroupHeader,
        offset: u64,
    ) -> bool {
        let has_own_index =
            start.index < end.index && (offset == 0 || start.index > self.start.index);
        start.index >= self.start.index && (has_own_index || self.is_rewritten())
    }

    pub(crate) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Ordering::SeqCst)
    }

    pub(crate) fn note_replaced(&self) {
        self.is_replaced.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
    }

    pub(crate) fn note_damage(&self) {
        self.is_damaged.store(true, Ordering::Relaxed);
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

    /// Its length, and that of its index.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.bytes() + self.index_bytes()
    }

    pub(crate) fn index_name(&self) -> String {
        self.name() + crate::index::ENDING
    }

    pub(crate) fn index_bytes(&self) -> u64 {
        self.index_bytes.load(Ordering::Acquire)
    }

    pub(crate) fn set_index_bytes(&self, bytes: u64) {
        self.index_bytes.store(bytes, Ordering::Release);
        self.is_index_tried.store(false, Ordering::Relaxed);
    }

    /// Whether it has no index, and this is the first call to find so since it last had one.
    pub(crate) fn take_lack_of_index(&self) -> bool {
        self.index_bytes() == 0 && !self.is_index_tried.swap(true, Ordering::Relaxed)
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

    pub(crate) fn cut_to(&self, bytes: u64) {
        self.landmarks.lock().unwrap().retain(|(_, offset)| *offset < bytes);
        self.set_bytes(bytes);
        self.set_index_bytes(0);
    }

    /// The offset of the last known group whose index is below `index`.
    pub(crate) fn landmark_before(&self, index: u64) -> u64 {
        let landmarks = self.landmarks.lock().unwrap();
        landmarks.iter().rfind(|(start, _)| start.index < index).map_or(0, |(_, offset)| *offset)
    }

    /// The last known group that begins at or before `seq`, with its offset.
    pub(crate) fn landmark_for(&self, seq: u64) -> (Point, u64) {
        let landmarks = self.landmarks.lock().unwrap();
        landmarks[landmarks.partition_point(|(start, _)| start.seq <= seq).saturating_sub(1)]
    }
}
